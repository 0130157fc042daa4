"""Refuses the calls that a process has no time for.

gRPC holds new calls in a queue that nothing can see, and hands them over one at a time. So a busy
process sends itself a probe through that queue, and any call that comes out before a late probe
has waited at least as long. Refusing those costs little, and leaves a short queue from which the
process stays fully busy. A burst is served whole, since only a lasting delay refuses anything.
"""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from ggufleet.rpc.status import OverloadedError

_LATE_SECONDS = 0.25

_CYCLE_SECONDS = 1.0
"""The first _LATE_SECONDS of each such part of a probe's wait refuse nothing. Otherwise a flood
that comes faster than it can be refused would have all calls refused."""

_PATIENCE_SECONDS = 2.0
"""This is processor time, so that a pause or a busy machine refuses nothing."""

_BUSY_SHARE = 0.2
"""A process that uses less of a core than this sends no probes."""

_FULL_SHARE = 0.7
"""Only for one that uses more do the rests between streams' pieces count as a wait. Many slow
streams bring long rests too, but through those it is idle."""

_RETRY_SECONDS = 1.0, 2.0
"""Delays are spread over this range, so that the refused do not all come back at once."""


class Saturation:
    def __init__(self) -> None:
        self._sent_at: float | None = None
        """When the probe that is on its way was sent."""
        self._patient_until = math.inf
        """The processor time by which some probe must have come in time."""
        self.streams = Counter[str]()
        """By caller, the choices of the calls that are under way. Those calls keep it."""
        self._load = Counter[str]()
        """By caller, the recent calls, and the streams at each probe. Each probe halves it."""
        self._total = 0

    def admit(self, caller: str) -> None:
        """Raises OverloadedError for a late call, unless its caller's load is below the mean."""
        if self._sent_at is None:
            return
        self._load[caller] += 1
        self._total += 1
        waited = (time.monotonic() - self._sent_at) % _CYCLE_SECONDS
        late = waited > _LATE_SECONDS and time.process_time() > self._patient_until
        if late and self._load[caller] >= self._total // len(self._load):
            seconds = random.uniform(*_RETRY_SECONDS)
            raise OverloadedError(
                f"the coordinator is short of processor time; try again in {seconds:.1f} s", seconds
            )

    async def watch(
        self, probe: Callable[[], Awaitable[object]], rest: Callable[[], float]
    ) -> None:
        """Run until this is cancelled.

        `probe` waits wherever a new call would, and `rest` tells how far apart streams' pieces are.
        """
        while True:
            began, used = time.monotonic(), time.process_time()
            await asyncio.sleep(_LATE_SECONDS)
            behind = time.process_time() - used > _BUSY_SHARE * _LATE_SECONDS
            self._patient_until = time.process_time() + _PATIENCE_SECONDS
            while behind:
                full = time.process_time() - used > _FULL_SHARE * (time.monotonic() - began)
                halved = Counter({each: n // 2 for each, n in self._load.items()})
                self._load = halved + self.streams
                self._total = self._load.total()
                began, used = time.monotonic(), time.process_time()
                behind = await self._is_late(probe, rest if full else None)
            self._load.clear()

    async def _is_late(
        self, probe: Callable[[], Awaitable[object]], rest: Callable[[], float] | None
    ) -> bool:
        self._sent_at = sent_at = time.monotonic()
        try:
            await probe()
            if rest:
                await asyncio.sleep(rest())
        finally:
            self._sent_at = None
        return time.monotonic() - sent_at > _LATE_SECONDS
