"""What only a gRPC caller sees: errors' metadata, and the tokenizing methods."""

import grpc
import pytest

from ggufleet import RequestError, UnknownModelError, UnknownSessionError
from ggufleet.v1 import inference_pb2 as pb
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from tests.coordinator.mock_worker import CONTEXT
from tests.tiny import IM_END


@pytest.fixture
def stub(coordinator):
    with grpc.insecure_channel(coordinator.address) as channel:
        yield InferenceServiceStub(channel)


def test_errors_reach_the_client_as_data(client):
    for call, kind, code, field in (
        (lambda: client.generate("x", top_k=-1), RequestError, "invalid_request", "top_k"),
        (lambda: client.generate([1, -1]), RequestError, "invalid_request", "tokens.ids[1]"),
        (lambda: client.chat("z" * CONTEXT), RequestError, "context_length_exceeded", None),
        (lambda: client.chat("x", model="other"), UnknownModelError, "model_not_found", "model"),
        (lambda: client.sessions.get("absent"), UnknownSessionError, "session_not_found", None),
    ):
        with pytest.raises(kind) as failure:
            call()
        error = failure.value
        assert (type(error), error.code, error.field) == (kind, code, field)
        assert str(error) == (f"{field} {error.reason}" if field else error.reason)


def test_a_chats_tokens_are_its_prompt_and_spell_it(stub, worker):
    worker.say(IM_END)
    chat = pb.ChatRequest(messages=[pb.Message(role="user", content="hello")])
    stub.Chat(chat)
    ids = stub.TokenizeChat(pb.TokenizeChatRequest(chat=chat)).token_ids
    assert ids == worker.sequences[-1].start.tokens
    plain, spelled = (
        stub.Detokenize(pb.DetokenizeRequest(token_ids=ids, spell_control=spell)).text
        for spell in (False, True)
    )
    assert plain == "user\nhello\nassistant\n"
    assert spelled == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
