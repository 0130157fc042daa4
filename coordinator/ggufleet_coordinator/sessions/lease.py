"""Has a session's turns wait for one another, on whichever coordinators they are.

A lease only saves wasted work. What keeps turns from interleaving is that the store takes a turn
only after the one that it answers, so a coordinator that freezes past its lease does no harm.

A session does not expire while a turn holds its lease or waits for it.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator

from ggufleet.rpc.status import OverloadedError, SessionBusyError, UnavailableError
from ggufleet_coordinator.sessions.records import WRITE_SECONDS, Record, Records

LEASE_SECONDS = 5.0
WAIT_SECONDS = 7.0
"""A turn waits longer than a lease lasts, so that a dead coordinator's lease fails nobody."""
_RENEW_SECONDS = 1.0
_KEEP_SECONDS = WRITE_SECONDS + _RENEW_SECONDS
"""A session in use is kept this far ahead, so that it outlasts a store's pause as its turn does."""
_POLL_SECONDS = 0.05


class Lease:
    def __init__(self) -> None:
        self.wanted_until = math.inf
        """After this monotonic time the lease is no longer renewed."""


class Leases:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._keepers: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def hold(self, record: Record, holder: str) -> AsyncIterator[Lease]:
        """Raises SessionBusyError if another holder keeps it for too long."""
        deadline = time.monotonic() + WAIT_SECONDS
        while not await self._take(record, holder):
            if time.monotonic() > deadline:
                raise SessionBusyError(
                    "another turn is under way on the session; send this one when it has ended"
                )
            await asyncio.sleep(_POLL_SECONDS)
        lease, over = Lease(), asyncio.Event()
        # Renewal has its own task, so that the caller's answer never waits for the release.
        keeper = asyncio.create_task(self._keep(record, holder, lease, over))
        self._keepers.add(keeper)
        keeper.add_done_callback(self._keepers.discard)
        try:
            yield lease
        finally:
            over.set()

    async def released(self) -> None:
        """Wait for the releases that are on their way."""
        await asyncio.gather(*self._keepers)

    async def _keep(self, record: Record, holder: str, lease: Lease, over: asyncio.Event) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(over.wait(), _RENEW_SECONDS)
            ended = over.is_set()
            # The store may be back by the turn's end.
            with contextlib.suppress(UnavailableError, OverloadedError):
                if ended:
                    await self._records.lease(record, holder, 0)
                elif time.monotonic() < lease.wanted_until:
                    await self._take(record, holder)
            if ended:
                return

    async def _take(self, record: Record, holder: str) -> bool:
        await self._records.keep(record, _KEEP_SECONDS)
        return await self._records.lease(record, holder, LEASE_SECONDS)
