"""Decides when workers' proposals are drawn from, so that a full event loop still takes calls."""

import asyncio
import time

from ggufleet.proposals import join_proposals
from ggufleet.v1.worker_pb2 import AttachResponse
from ggufleet_coordinator.workers.link import Link

_LOOK_SECONDS = 0.002
_IDLE_SHARE = 0.5
"""A loop that works for less than this share of a look has no other work waiting."""

_MOST_WAIT_PER_ROUND = 3.0
"""So proposals get a quarter of the loop however busy it is with the rest."""


class Intake:
    """Draws for workers in rounds. After a round of several, the loop's other work goes first.

    gRPC hands over one new call in the time that it takes to read an event from every worker. Were
    each event drawn from as it is read, a full loop would begin streams more slowly than it ends
    them, until few were left, and their small events would keep it just as full. Here it is the
    proposals that wait, which the run-ahead bounds. The longer they do, the more share a commit.
    """

    def __init__(self) -> None:
        self._due: dict[Inbox, None] = {}
        self._last: Inbox | None = None
        self._rounds: asyncio.Task[None] | None = None
        self._round_over = asyncio.Event()

    async def await_round(self) -> None:
        """Wait for as long as a proposal that came now would."""
        if self._rounds:
            await self._round_over.wait()

    def add(self, inbox: "Inbox") -> None:
        if inbox is self._last and not self._rounds:
            inbox.drain()  # A worker that is busy alone does not wait even one turn.
            return
        self._last, self._due[inbox] = inbox, None
        self._rounds = self._rounds or asyncio.create_task(self._run())

    async def _run(self) -> None:
        while inboxes := list(self._due):
            seconds = 0.0
            for inbox in inboxes:
                began = time.thread_time()
                del self._due[inbox]
                inbox.drain()
                seconds += time.thread_time() - began
                await asyncio.sleep(0)
            if len(inboxes) > 1:
                await _await_idle(_MOST_WAIT_PER_ROUND * seconds)
            self._round_over.set()
            self._round_over.clear()
        self._rounds = None


class Inbox:
    """Passes one worker's events to its Link in order. Proposals wait for the Intake."""

    def __init__(self, link: Link, intake: Intake) -> None:
        self._link, self._intake = link, intake
        self._events: list[AttachResponse] = []
        self._error: Exception | None = None

    def put(self, event: AttachResponse) -> None:
        """Raises what the Link did, for this event or an earlier one."""
        self._events.append(event)
        if len(self._events) > 1 or event.HasField("proposals"):
            self._intake.add(self)
        else:
            self.drain()
        self._raise_error()

    def finish(self) -> None:
        """Pass on the last events of a stream that has ended, and raise as `put` does."""
        self.drain()
        self._raise_error()

    def drain(self) -> None:
        """Pass on all that waits. After an error, nothing more of the worker's is trusted."""
        events, self._events = self._events, []
        if self._error:
            return
        try:
            for event in join_proposals(events):
                self._link.handle_event(event)
        except Exception as error:
            self._error = error

    def _raise_error(self) -> None:
        if self._error:
            raise self._error


async def _await_idle(most_seconds: float) -> None:
    until = time.monotonic() + most_seconds
    while (began := time.monotonic()) + _LOOK_SECONDS < until:
        used = time.thread_time()
        await asyncio.sleep(_LOOK_SECONDS)
        if time.thread_time() - used < _IDLE_SHARE * (time.monotonic() - began):
            return
