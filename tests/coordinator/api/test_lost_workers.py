"""Each HTTP route gives the same answer when its worker is lost, and frees it when a client is."""

import json
import math

import grpc
import pytest

from ggufleet.v1.inference_pb2 import StreamGenerateRequest
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet.v1.worker_pb2 import AttachResponse, Scores
from ggufleet_coordinator.requests.resume import origin_of
from tests.coordinator.api.wire import (
    CHAT,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    read_events,
    send,
)
from tests.coordinator.conftest import Launcher
from tests.coordinator.mock_worker import DIE, vocabulary
from tests.coordinator.processes import eventually
from tests.coordinator.tool_calls.templates import HERMES
from tests.ggufleet.client.fleets import THOUGHT_AND_CALLS, WEATHER

BODIES = {
    CHAT: {"messages": HELLO, "tools": [{"type": "function", "function": WEATHER}]},
    RESPONSES: {"input": "Hello", "tools": [{"type": "function", **WEATHER}], "store": False},
    MESSAGES: {"messages": HELLO, "tools": [{"name": "weather"}]},
}
REPLY = [*THOUGHT_AND_CALLS[0], THOUGHT_AND_CALLS[1]]


@pytest.fixture(scope="module")
def fleet():
    with Launcher() as launcher:
        worker = launcher.mock(vocabulary=vocabulary(chat_template=HERMES))
        yield worker, launcher.coordinator(worker)


def deltas(path, stream):
    """The reasoning and the arguments of a stream, joined."""
    if path == RESPONSES:
        return "".join(event.get("delta", "") for event in stream)
    if path == MESSAGES:
        parts = [event.get("delta", {}) for event in stream]
        return "".join(part.get("thinking", "") + part.get("partial_json", "") for part in parts)
    parts = [event["choices"][0]["delta"] for event in stream]
    return "".join(
        part.get("reasoning_content", "")
        + "".join(call["function"]["arguments"] for call in part.get("tool_calls", ()))
        for part in parts
    )


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("within", [b"mm.", b"slo"], ids=["reasoning", "call"])
def test_a_stream_outlives_its_worker(fleet, path, within):
    worker, coordinator = fleet
    cut = THOUGHT_AND_CALLS[0].index(within)
    worker.scripts += [REPLY[:cut], REPLY[cut:]]
    due = coordinator.metric("generation_tokens_total") + cut
    with send(coordinator, path, BODIES[path] | {"stream": True}) as connection:
        eventually(lambda: coordinator.metric("generation_tokens_total") == due)
        worker.tell(DIE)
        stream = read_events(connection)
    assert worker.sequences[-1].start.reply_length == cut
    assert deltas(path, stream) == 'Hmm.{"city": "Oslo"}{"city": "Lima"}'


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_sequence(fleet, path, stream):
    worker, coordinator = fleet
    worker.sequences.clear()
    worker.say(b"abc")
    with send(coordinator, path, BODIES[path] | {"stream": stream}):
        eventually(lambda: worker.sequences)
    eventually(lambda: worker.sequences[0].released)
    assert coordinator.in_flight() == 0


def test_the_scoring_of_choices_goes_on_where_a_lost_worker_left_it(fleet):
    worker, coordinator = fleet
    worker.sequences.clear()
    worker.scripts += [[ord("a")], [], [], [], []]
    body = {"prompt": "x", "guided_choice": ["a", "bc"], "choice_probabilities": True}

    def score(index, position, logprob):
        scores = Scores(id=worker.sequences[index].start.id, position=position, logprobs=[logprob])
        worker.tell(AttachResponse(scores=scores))

    with send(coordinator, COMPLETIONS, body) as connection:
        eventually(lambda: len(worker.sequences) == 3)
        score(2, 1, math.log(0.5))
        worker.tell(DIE)
        eventually(lambda: len(worker.sequences) == 5)
        assert [each.start.score_from for each in worker.sequences[1:]] == [1, 1, 1, 2]
        score(3, 1, math.log(0.3))
        score(4, 2, math.log(0.2))
        [choice] = json.load(connection.getresponse())["choices"]
    assert choice["choice_probabilities"] == pytest.approx({"a": 0.75, "bc": 0.25})


def test_choices_are_scored_for_a_stream_that_resumes_with_all_its_tokens(fleet):
    worker, coordinator = fleet
    worker.sequences.clear()
    worker.scripts.append([])
    choices = {"texts": ["ab"], "probabilities": True}
    request = StreamGenerateRequest(
        tokens={"ids": [1]},
        options={"seed": 1, "max_tokens": 1, "format": {"choices": choices}},
        resume={"origin": origin_of("one file", [1]), "choices": [{"token_ids": [ord("a")]}]},
    )
    with grpc.insecure_channel(coordinator.address) as channel:
        responses = InferenceServiceStub(channel).StreamGenerate(request)
        eventually(lambda: worker.sequences or responses.done())
        scores = Scores(id=worker.sequences[0].start.id, position=1, logprobs=[-1, -1])
        worker.tell(AttachResponse(scores=scores))
        [last] = responses
    assert [each.probability for each in last.reply.choice_probabilities] == [1]
