"""Which calls a process that is short of processor time refuses."""

import asyncio
import gc
import socket
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from ggufleet import AsyncClient, OverloadedError
from ggufleet.rpc.policy import Policy
from ggufleet_coordinator.api import saturation
from ggufleet_coordinator.requests.context import RequestContext

SLOW_TOKENIZER = """
import time
from ggufleet_coordinator.api import saturation
from ggufleet_coordinator.text.tokenizer import Tokenizer
saturation._LATE_SECONDS, saturation._PATIENCE_SECONDS, saturation._BUSY_SHARE = 0.2, 0.1, 0
def encode(*_, **__):
    until = time.thread_time() + 0.001
    while time.thread_time() < until:
        pass
    return [1]
Tokenizer.encode = encode
"""


class Process:
    """A Saturation whose probes and processor time are the test's. It has no other clock."""

    def __init__(self, monkeypatch):
        self.used = 0.0
        monkeypatch.setattr(saturation, "time", SimpleNamespace(thread_time=lambda: self.used))
        monkeypatch.setattr(saturation, "asyncio", SimpleNamespace(sleep=self._sleep))
        self.saturation = saturation.Saturation()
        self.rest, self.share = 0.0, 1.0
        self._probe = None

    async def _sleep(self, seconds):
        self.work(seconds)

    def work(self, seconds):
        self.used += seconds * self.share

    def probe(self):
        self._probe = asyncio.Future()
        return self._probe

    async def answer_probe(self):
        self._probe.set_result(None)
        await asyncio.sleep(0)

    async def fall_behind(self):
        self.work(2.5)
        await self.answer_probe()
        self.work(0.3)

    def hold(self, caller, streams, **policy):
        call = RequestContext(caller, "", policy=Policy(**policy), streams=self.saturation.streams)
        call.hold_streams(streams)
        return call

    def refuses(self, caller="flood", **policy):
        try:
            self.saturation.admit(RequestContext(caller, "", policy=Policy(**policy)))
        except OverloadedError as error:
            return error.retry_seconds > 0
        return False


@asynccontextmanager
async def busy(monkeypatch):
    process = Process(monkeypatch)
    watching = asyncio.create_task(process.saturation.watch(process.probe, lambda: process.rest))
    await asyncio.sleep(0)
    yield process
    watching.cancel()


def test_only_late_calls_of_a_lasting_flood_are_refused(monkeypatch):
    async def main():
        async with busy(monkeypatch) as process:
            process.work(1.5)
            assert not any(process.refuses() for _ in range(100))  # a burst
            await process.answer_probe()
            process.work(0.9)
            assert process.refuses()
            assert not process.refuses("modest")
            process.work(0.2)
            assert not process.refuses()  # However long the queue is, some calls are served.
            await process.answer_probe()
            assert not process.refuses()  # It has not waited long.
            process.work(0.3)
            assert process.refuses()

    asyncio.run(main())


@pytest.mark.parametrize(("in_time", "refused"), [(1, True), (8, True), (20, False), (99, False)])
def test_patience_comes_back_by_degrees(monkeypatch, in_time, refused):
    async def main():
        async with busy(monkeypatch) as process:
            await process.fall_behind()
            for _ in range(1 + in_time):
                await process.answer_probe()
            process.work(1.5)
            assert process.refuses() == refused
            process.work(1)
            assert process.refuses()

    asyncio.run(main())


@pytest.mark.parametrize(("share", "refused"), [(0.35, False), (1.0, True)])
@pytest.mark.parametrize("wait", ["probe", "rest"])
def test_a_wait_counts_only_as_far_as_the_loop_works(monkeypatch, wait, share, refused):
    async def main():
        async with busy(monkeypatch) as process:
            process.rest, process.share = 0.6 * (wait == "rest"), share
            for _ in range(30):
                process.work(0.6 * (wait == "probe"))
                await process.answer_probe()
            process.work(0.6)
            assert process.refuses() == refused

    asyncio.run(main())


def test_a_process_that_other_threads_and_a_busy_machine_hold_up_refuses_nothing(monkeypatch):
    for name, value in ("_LATE_SECONDS", 0.03), ("_PATIENCE_SECONDS", 0), ("_BUSY_SHARE", -1):
        monkeypatch.setattr(saturation, name, value)

    def spin():
        until = time.thread_time() + 0.06
        while time.thread_time() < until:
            pass

    async def main():
        watched, admitted = saturation.Saturation(), asyncio.Future()

        async def probe():
            time.sleep(0.06)
            await asyncio.to_thread(spin)
            admitted.set_result(watched.admit(RequestContext("flood", "")))
            watching.cancel()

        watching = asyncio.create_task(watched.watch(probe, lambda: 0))
        await asyncio.wait([watching])
        assert admitted.done(), watching.exception()

    gc.disable()  # A full collection would be the loop's own work.
    try:
        asyncio.run(main())
    finally:
        gc.enable()


def test_a_few_calls_of_many_choices_outweigh_more_calls_of_one(monkeypatch):
    async def main():
        async with busy(monkeypatch) as process:
            call = process.hold("flood", 128)
            await process.fall_behind()
            assert not any(process.refuses("chat") for _ in range(10))
            assert process.refuses()
            call.close()
            assert not process.saturation.streams

    asyncio.run(main())


@pytest.mark.parametrize(("streams", "refused"), [(290, "light"), (310, "heavy")])
def test_a_share_goes_by_weight(monkeypatch, streams, refused):
    async def main():
        async with busy(monkeypatch) as process:
            process.hold("light", 100, weight=0.5)
            process.hold("heavy", streams, weight=1.5)
            await process.fall_behind()
            assert process.refuses("light", weight=0.5) == (refused == "light")
            assert process.refuses("heavy", weight=1.5) == (refused == "heavy")

    asyncio.run(main())


def test_late_batch_work_has_no_share(monkeypatch):
    async def main():
        async with busy(monkeypatch) as process:
            process.hold("flood", 100)
            assert not process.refuses("night", priority="batch")
            await process.fall_behind()
            assert process.refuses("night", priority="batch")
            assert not process.refuses("chat")

    asyncio.run(main())


def test_a_queue_that_grpc_hides_is_noticed_and_no_proxy_is_asked(launch, monkeypatch):
    proxy = launch.enter_context(socket.create_server(("127.0.0.1", 0)))
    proxy.setblocking(False)
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
    coordinator = launch.coordinator(launch.mock(), prelude=SLOW_TOKENIZER, processes=1)
    served, refusals = [], []

    async def flood(client):
        while not refusals:
            try:
                served.append(await client.tokenize("x"))
            except OverloadedError as error:
                refusals.append(error)

    async def main():
        async with AsyncClient(coordinator.address) as client, asyncio.timeout(60):
            await asyncio.gather(*(flood(client) for _ in range(400)))

    asyncio.run(main())
    with pytest.raises(BlockingIOError):
        proxy.accept()
    assert served
    assert "short of processor time" in str(refusals[0])
    assert 1 <= refusals[0].retry_seconds <= 2
    assert coordinator.metric("refusals_total", reason="overloaded") == len(refusals)
