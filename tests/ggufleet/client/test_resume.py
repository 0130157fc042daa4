"""A stream goes on at another coordinator, from the last token that its client received."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from ggufleet import AsyncClient, Client, OverloadedError, RequestError, UnavailableError
from ggufleet.client.options import chat_request
from ggufleet.client.resuming import ResumeCursor
from ggufleet.client.streams import join_pieces
from ggufleet.rpc.status import REQUEST_ID, RETRY_AFTER, error_of
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.inference_pb2_grpc import (
    InferenceServiceServicer,
    InferenceServiceStub,
    add_InferenceServiceServicer_to_server,
)
from tests.coordinator.processes import eventually, free_port
from tests.ggufleet.client.fleets import THOUGHT_AND_CALLS, WEATHER
from tests.tiny import IM_END


def read(server, request, until=None):
    """The pieces of a stream, all of them or as many as hold `until` tokens."""
    pieces = []
    with grpc.insecure_channel(server.address) as channel:
        try:
            for response in InferenceServiceStub(channel).StreamChat(request, timeout=60):
                pieces.append(response.reply)
                if until and sum(len(piece.token_ids) for piece in pieces) >= until:
                    break
        except grpc.RpcError as failure:
            raise error_of(failure, server.address) from None
    return pieces


def resumed(request, pieces):
    bookmark = ResumeCursor(request)
    for piece in pieces:
        bookmark.news(piece)
    bookmark.rewind()
    return request


def joined(pieces):
    """Each choice, without what depends on when and where it was made."""
    choices = sorted({piece.choice for piece in pieces})
    replies = [join_pieces(c, [piece for piece in pieces if piece.choice == c]) for c in choices]
    for reply in replies:
        reply.opening.ClearField("cached_tokens")
        for field in ("cached_tokens", "first_token_seconds", "total_seconds", "request_id"):
            reply.finish.ClearField(field)
        reply.finish.drafted_tokens = reply.finish.accepted_tokens = 0
    return replies


def ask(**options):
    return chat_request(api.StreamChatRequest, "Is it raining anywhere at all?", options)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (("a€😀 ENé END never".encode(),), {"stop": " END"}),
        (THOUGHT_AND_CALLS, {"tools": [WEATHER]}),
        (THOUGHT_AND_CALLS, {"tools": [WEATHER], "tool_choice": "required"}),
        ((b'{"city": "Oslo"}', IM_END), {"json_schema": WEATHER["parameters"]}),
    ],
    ids=["characters and stops", "reasoning and calls", "required calls", "a schema"],
)
def test_a_break_after_any_token_changes_nothing(coordinator, worker, script, options):
    if options.get("tool_choice"):
        script = script[0].partition(b"\n\n")[2], IM_END
    tokens = [token for part in script for token in (part if isinstance(part, bytes) else [part])]
    worker.say(*tokens)
    [whole] = joined(read(coordinator, ask(seed=1, **options)))
    masks = worker.sequences[-1].masks
    for cut in range(1, len(whole.token_ids), 1 + len(tokens) // 12):
        worker.say(*tokens[:cut])
        before = read(coordinator, ask(seed=1, **options), until=cut)
        worker.say(*tokens[cut:])
        after = read(coordinator, resumed(ask(**options), before))
        assert joined(before + after) == [whole]
        assert worker.sequences[-1].start.reply_length == cut
        assert worker.sequences[-1].masks == masks[cut:]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "ignore_eos": True},
        {"n": 3, "stop": ["e", "t "], "top_logprobs": 2, "prompt_logprobs": 1},
        {"frequency_penalty": 2, "presence_penalty": 1, "repetition_penalty": 2, "logprobs": True},
        {"regex": "[a-zé€]{80}"},
        {"tools": [WEATHER], "tool_choice": WEATHER},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_real_model_goes_on_as_it_would_have(real, options):
    pieces = read(real, ask(max_tokens=60, **options))
    for cut in {1, len(pieces) // 2 + 1, len(pieces) - 1} - {0}:
        rest = read(real, resumed(ask(max_tokens=60, **options), pieces[:cut]))
        assert joined(pieces[:cut] + rest) == joined(pieces)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda r: r.options.ClearField("seed"), "seed is not set"),
        (lambda r: r.resume.choices.add(), "has 2 entries"),
        (lambda r: r.resume.choices[0].token_ids.append(-1), r"token_ids\[2\] is -1"),
        (lambda r: r.resume.choices[0].token_ids.append(IM_END), "reaches the reply's end"),
        (lambda r: r.resume.choices[0].token_ids.extend(b"a" * 9), "reaches the reply's end"),
    ],
)
def test_a_resume_that_cannot_be_true_is_refused(coordinator, worker, change, words):
    worker.say(b"ab")
    request = resumed(ask(max_tokens=5), read(coordinator, ask(max_tokens=5), until=2))
    change(request)
    with pytest.raises(RequestError, match=words):
        read(coordinator, request)


@pytest.mark.parametrize("one_name", [False, True])
def test_calls_outlive_their_coordinator(launch, coordinator, worker, one_name):
    """The first mock falls silent, so that every call is under way when its coordinator dies."""
    silent = launch.mock(vocabulary=worker.hello.vocabulary)
    doomed = launch.coordinator(silent)
    addresses = [doomed.address, f"127.0.0.1:{free_port()}", coordinator.address]
    if one_name:  # which gRPC resolves to several addresses
        addresses = "ipv4:" + ",".join(addresses)
    silent.say(b"caf\xc3")
    worker.say(b"caf\xc3\xa9!", IM_END, after=len(coordinator.client.tokenize("x")))

    async def calls():
        async with AsyncClient(addresses) as client, asyncio.TaskGroup() as group:
            whole = group.create_task(client.generate("x"))
            stream = client.stream_generate("x", request_id="mine")
            pieces = aiter(stream)
            text = (await anext(pieces)).text
            await asyncio.to_thread(eventually, lambda: len(silent.sequences) == 3)
            doomed.process.kill()
            text += "".join([piece.text async for piece in pieces])
        return text, await stream.result(), whole.result()

    with Client(addresses) as client:
        stream = client.stream_generate("x")
        pieces = iter(stream)
        first = next(pieces)
        text, streamed, whole = asyncio.run(calls())
        blocking_text, blocking = "".join(each.text for each in [first, *pieces]), stream.result()
    assert text == blocking_text == streamed.text == blocking.text == whole.text == "café!"
    assert streamed.token_ids == blocking.token_ids == whole.token_ids
    assert (streamed.finish.request_id, streamed.finish.completion_tokens) == ("mine", 7)
    assert {s.start.noise_key for s in silent.sequences if s.start.request_id == "mine"} == {
        s.start.noise_key for s in worker.sequences if s.start.request_id == "mine"
    }


def test_one_address_is_tried_until_it_is_back_but_never_with_another_file(launch):
    mock, other = launch.mock(), launch.mock(fingerprint="another file")
    port = free_port()
    first = launch.coordinator(mock, port=port)
    stranger = launch.coordinator(other)
    mock.say(b"ab")
    patient = Client(first.address, reconnect_seconds=60)
    hasty = Client([first.address, stranger.address], reconnect_seconds=0)
    with patient, hasty:
        going, stuck = (iter(each.stream_generate("x")) for each in (patient, hasty))
        text = next(going).text
        next(stuck)
        first.process.kill()
        first.process.wait()
        with pytest.raises(UnavailableError, match="a different file"):
            list(stuck)
        assert other.sequences == []
        mock.say(b"abcd", IM_END, after=1)
        launch.coordinator(mock, port=port)
        assert text + "".join(piece.text for piece in going) == "abcd"


def test_overload_is_waited_out_by_a_stream_that_has_begun_and_by_no_other():
    """Its coordinator says that it cannot go on, as a front end with no dispatcher does."""
    busy, gone = grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE
    script = [("", busy), ("a", gone), ("", busy), ("", busy), ("b", None)]

    class Scripted(InferenceServiceServicer):
        def StreamGenerate(self, request, context):
            text, code = script.pop(0)
            if text:
                finish = None if code else api.Finish(reason=api.FINISH_REASON_LENGTH)
                reply = api.Reply(text=text, token_ids=text.encode(), finish=finish)
                yield api.StreamGenerateResponse(reply=reply)
            if code:
                context.set_trailing_metadata([(REQUEST_ID, "x"), (RETRY_AFTER, "1000")])
                context.abort(code, "not now")

    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        add_InferenceServiceServicer_to_server(Scripted(), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            with Client([address, address], reconnect_seconds=60) as client:
                with pytest.raises(OverloadedError):
                    client.stream_generate("x").result()
                assert client.stream_generate("x").result().text == "ab"
        finally:
            server.stop(0).wait()
