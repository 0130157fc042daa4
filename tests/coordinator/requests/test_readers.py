"""Clients that cancel, leave, fall behind or stall."""

import asyncio
from contextlib import contextmanager

import grpc
import pytest

from ggufleet.v1.inference_pb2 import StreamGenerateRequest
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet_coordinator.requests.generation import MAX_BACKLOG
from tests.coordinator.mock_worker import CONTEXT
from tests.coordinator.processes import eventually
from tests.tiny import IM_END

ENDLESS = b"a" * CONTEXT


@contextmanager
def cancelling(coordinator, worker):
    """The block's one request is counted as cancelled, and its worker is told."""

    def count():
        return coordinator.metric("request_success_total", finished_reason="cancelled")

    before = count()
    yield
    eventually(lambda: worker.sequences and worker.sequences[-1].released)
    assert count() == before + 1


@contextmanager
def unread_stream(coordinator):
    """Its window is so small that the coordinator's writes soon block."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64)]
    with grpc.insecure_channel(coordinator.address, options) as channel:
        yield InferenceServiceStub(channel).StreamGenerate(StreamGenerateRequest(text="x"))


def test_an_async_caller_cancels_by_calling_cancel(coordinator, worker):
    async def leave():
        async with grpc.aio.insecure_channel(coordinator.address) as channel:
            call = InferenceServiceStub(channel).StreamGenerate(StreamGenerateRequest(text="x"))
            async for _ in call:
                break
            assert coordinator.in_flight() == 1
            with cancelling(coordinator, worker):
                call.cancel()

    worker.say(b"a")
    asyncio.run(leave())


def test_cancels_around_the_last_token_each_end_one_request(coordinator, worker, client):
    before = coordinator.metric("request_success_total")
    for length in (1, 2, 3, 5, 8) * 6:
        worker.say(b"a" * length, IM_END)
        next(iter(client.stream_generate("x")))
    eventually(lambda: all(each.released for each in worker.sequences))
    assert coordinator.metric("request_success_total") == before + 30


@pytest.mark.parametrize(
    ("wrong", "steps"),
    [((), 1), (range(240, 520), 1), ((), 7)],
    ids=["right guesses", "wrong guesses", "joined steps"],
)
def test_a_stalled_reader_is_paused_and_catches_up_in_one_message(
    coordinator, worker, client, wrong, steps
):
    worker.steps_per_event = steps

    def stands_still_while_another_runs():
        before = worker.sequences[0].committed
        assert client.stream_generate("x").result().text == "b" * 50
        return worker.sequences[0].committed == before

    worker.say(b"a" * 600, IM_END, wrong=wrong)
    with unread_stream(coordinator) as call:
        eventually(lambda: worker.sequences)
        worker.say(b"b" * 50, IM_END)
        eventually(stands_still_while_another_runs)
        assert worker.sequences[0].committed < 2 * MAX_BACKLOG
        pieces = [response.reply for response in call]
    assert "".join(piece.text for piece in pieces) == "a" * 600
    assert max(len(piece.token_ids) for piece in pieces) >= MAX_BACKLOG


def test_a_cancel_reaches_a_blocked_write(coordinator, worker):
    worker.say(ENDLESS)
    with cancelling(coordinator, worker), unread_stream(coordinator) as call:
        eventually(lambda: worker.sequences and len(worker.sequences[0].tokens) > MAX_BACKLOG)
        call.cancel()


def test_a_reader_that_stays_stalled_loses_its_place(launch):
    worker = launch.mock()
    worker.say(ENDLESS)
    coordinator = launch.coordinator(worker, stall_seconds=0.2)
    with unread_stream(coordinator) as call:
        eventually(lambda: worker.sequences and worker.sequences[0].released)
        assert coordinator.in_flight() == 0
        with pytest.raises(grpc.RpcError):
            list(call)
    assert call.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert "unread for 0.2 s" in call.details()
