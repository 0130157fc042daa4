"""Decides when a worker that is stopping, or has left DNS, is needed no longer."""

import asyncio

from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.pools import Pool

_CHECK_SECONDS = 0.05

_RESUME_SECONDS = 5.0
"""The last worker of a replaced file is kept for this long after its last sequence. A client that
has lost its connection or its coordinator looks as long for another, and only that file will do."""


class Departure:
    """The end of one link, which gets no new requests once this has begun."""

    def __init__(self, pool: Pool, link: Link) -> None:
        self.stopping = False
        """Whether the worker is stopping. If not, it keeps its sequences even if it has an heir."""
        self._pool, self._link = pool, link
        self._begun = asyncio.Event()

    def begin(self, *, stopping: bool) -> None:
        self.stopping |= stopping
        self._begun.set()

    async def wait(self) -> None:
        """It counts checks and not seconds, so that a stall of this process costs no stream."""
        await self._begun.wait()
        pool, link, idle_checks = self._pool, self._link, 0
        while True:
            if pool.has_heir(link):
                if self.stopping or not link.load:
                    return
            elif self._is_busy():
                idle_checks = 0
            elif pool.replaced and idle_checks * _CHECK_SECONDS < _RESUME_SECONDS:
                idle_checks += 1
            else:
                return
            await asyncio.sleep(_CHECK_SECONDS)

    def _is_busy(self) -> bool:
        """Other coordinators' streams count too, since any of them may be resumed here."""
        pool, link = self._pool, self._link
        anyones = self.stopping and link.status.running + link.status.waiting
        resuming = pool.replaced and pool.waiting_callers
        return bool(link.load or anyones or resuming) or pool.depends_on(link)
