"""When workers' events reach their links. The clocks are the test's."""

import asyncio
from types import SimpleNamespace

import pytest

from ggufleet.v1.worker_pb2 import AttachResponse, Proposals, Status
from ggufleet_coordinator.workers import intake
from ggufleet_coordinator.workers.cursor import ProtocolError
from ggufleet_coordinator.workers.intake import Inbox, Intake

EVENT_SECONDS = 0.01
LIE = 99
HEARTBEAT = AttachResponse(status=Status(running=1))


def step(*ids, **fields):
    columns = {"epochs": [0] * len(ids), "positions": ids, "records": bytes(ids)}
    return AttachResponse(proposals=Proposals(ids=ids, **columns, **fields))


class Loop:
    """Two workers' inboxes, on a loop whose other work takes `share` of any wait."""

    def __init__(self, monkeypatch, share=1.0):
        self.now = self.used = 0.0
        self.share, self.handled, self.intake = share, [], Intake()
        self.first, self.second = Inbox(self, self.intake), Inbox(self, self.intake)
        clocks = SimpleNamespace(monotonic=lambda: self.now, thread_time=lambda: self.used)
        monkeypatch.setattr(intake, "time", clocks)
        tasks = SimpleNamespace(sleep=self._sleep, create_task=asyncio.create_task)
        monkeypatch.setattr(intake, "asyncio", tasks)

    async def _sleep(self, seconds):
        self.now += seconds
        self.used += seconds * self.share
        await asyncio.sleep(0)

    def handle_event(self, event):
        if LIE in event.proposals.ids:
            raise ProtocolError("a lie")
        self.handled.append(event)
        self.now += EVENT_SECONDS
        self.used += EVENT_SECONDS


@pytest.mark.parametrize(("share", "waited"), [(0.9, 6 * EVENT_SECONDS), (0.3, 0.002)])
def test_other_work_goes_first_while_there_is_any_but_not_for_ever(monkeypatch, share, waited):
    async def main():
        loop = Loop(monkeypatch, share)
        loop.first.put(step(1))
        loop.second.put(step(2))
        while len(loop.handled) < 2:
            await asyncio.sleep(0)
        began = loop.now
        for id in 3, 4:
            loop.first.put(step(id))
        await loop.intake.await_round()
        assert loop.handled == [step(1), step(2), step(3, 4)]
        assert loop.now - EVENT_SECONDS - began == pytest.approx(waited, rel=0.05)

    asyncio.run(main())


def test_a_worker_that_is_busy_alone_never_waits(monkeypatch):
    async def main():
        loop = Loop(monkeypatch)
        loop.first.put(step(1))
        await loop.intake.await_round()
        loop.second.put(HEARTBEAT)
        loop.first.put(step(2))
        assert loop.handled == [step(1), HEARTBEAT, step(2)]
        assert loop.now == pytest.approx(3 * EVENT_SECONDS)

    asyncio.run(main())


def test_events_keep_their_order_and_all_that_they_say(monkeypatch):
    async def main():
        loop = Loop(monkeypatch)
        later = HEARTBEAT, step(3, totals=[1]), step(4, totals=[2], alternatives={0: b"a"})
        for event in step(1, cached_tokens={1: 7}), step(2, cached_tokens={2: 8}), *later:
            loop.first.put(event)
        assert not loop.handled
        await loop.intake.await_round()
        assert loop.handled == [
            step(1, 2, cached_tokens={1: 7, 2: 8}),
            HEARTBEAT,
            step(3, 4, totals=[1, 2], alternatives={1: b"a"}),
        ]

    asyncio.run(main())


def test_a_lie_ends_only_its_own_workers_events(monkeypatch):
    async def main():
        loop = Loop(monkeypatch)
        loop.first.put(step(LIE))
        loop.second.put(step(1))
        await loop.intake.await_round()
        with pytest.raises(ProtocolError, match="a lie"):
            loop.first.put(HEARTBEAT)
        assert loop.handled == [step(1)]

    asyncio.run(main())


def test_a_lie_in_a_streams_last_event_is_still_reported(monkeypatch):
    async def main():
        loop = Loop(monkeypatch)
        loop.first.put(step(LIE))
        with pytest.raises(ProtocolError, match="a lie"):
            loop.first.finish()
        await loop.intake.await_round()

    asyncio.run(main())
