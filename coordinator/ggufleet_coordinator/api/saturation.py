"""Refuses the calls that a process has no time for.

gRPC holds new calls in a queue that nothing can see, and hands them over one at a time. So a busy
process sends itself a probe through that queue, and any call that comes out before a late probe
has waited at least as long. Refusing those costs little, and leaves a short queue from which the
process stays fully busy. A burst is served whole, since only a lasting delay refuses anything.

Every wait is measured in the event loop's own processor time. So only its work makes a call late,
and never a pause, a busy machine or another thread.
"""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from ggufleet.rpc.status import OverloadedError
from ggufleet_coordinator.requests.context import Party, RequestContext

_LATE_SECONDS = 0.25

_CYCLE_SECONDS = 1.0
"""The first _LATE_SECONDS of each such part of a probe's wait refuse nothing. Otherwise a flood
that comes faster than it can be refused would have all calls refused."""

_PATIENCE_SECONDS = 2.0
_REGAINED_SECONDS = 0.1
"""Patience comes back by this much in each _LATE_SECONDS without a late probe. Refusals soon let a
probe come in time, and a flood would otherwise be taken for a new burst whenever they have."""

_BUSY_SHARE = 0.2
"""A process that uses less of a core than this sends no probes."""

_RETRY_SECONDS = 1.0, 2.0
"""Delays are spread over this range, so that the refused do not all come back at once."""


class Saturation:
    """Use it only on the event loop's thread."""

    def __init__(self) -> None:
        self._sent_at: float | None = None
        """When the probe that is on its way was sent."""
        self._patient_until = math.inf
        """The time by which some probe must have come in time."""
        self.streams = Counter[Party]()
        """The choices of the calls that are under way. Those calls keep it."""
        self._load = Counter[Party]()
        """The recent calls, and the streams at each probe. Each probe halves it."""
        self._total_load, self._total_weight = 0, 0.0

    def admit(self, call: RequestContext) -> None:
        """Raises OverloadedError for a late call, unless it is interactive and within its share."""
        if self._sent_at is None:
            return
        party, now = call.party, time.thread_time()
        if party not in self._load:
            self._total_weight += party.weight
        self._load[party] += 1
        self._total_load += 1
        late = now > self._patient_until and (now - self._sent_at) % _CYCLE_SECONDS > _LATE_SECONDS
        share = int(self._total_load * party.weight / self._total_weight)
        modest = self._load[party] < share and call.policy.priority != "batch"
        if late and not modest:
            seconds = random.uniform(*_RETRY_SECONDS)
            raise OverloadedError(
                f"the coordinator is short of processor time; try again in {seconds:.1f} s", seconds
            )

    async def watch(
        self, probe: Callable[[], Awaitable[object]], rest: Callable[[], float]
    ) -> None:
        """Run until this is cancelled.

        `probe` waits wherever a new call would for its first token, and `rest` tells how much
        longer the later ones wait for their readers' turn.
        """
        patience = _PATIENCE_SECONDS
        while True:
            began = time.thread_time()
            await asyncio.sleep(_LATE_SECONDS)
            behind = time.thread_time() - began > _BUSY_SHARE * _LATE_SECONDS
            patience = min(patience + _REGAINED_SECONDS, _PATIENCE_SECONDS)
            self._patient_until = time.thread_time() + patience
            while behind:
                self._load = (
                    Counter({each: n // 2 for each, n in self._load.items()}) + self.streams
                )
                self._total_load = self._load.total()
                self._total_weight = sum(each.weight for each in self._load)
                self._sent_at = sent_at = time.thread_time()
                try:
                    await probe()
                    await asyncio.sleep(rest())
                finally:
                    self._sent_at = None
                if behind := time.thread_time() - sent_at > _LATE_SECONDS:
                    patience = max(self._patient_until - time.thread_time(), 0)
            self._load.clear()
