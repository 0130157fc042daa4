"""Runs sequences that are suspected of killing workers one at a time, with all others held.

worker.proto's `Turn` message describes an exclusive run as coordinators see it.
"""

from ggufleet_worker.scheduler.scheduler import Scheduler
from ggufleet_worker.scheduler.sequence import Sequence

LAPSE_SECONDS = 2.0
"""How long an exclusive sequence may keep everybody waiting while the device is idle."""


class ExclusiveRuns:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._queue: list[Sequence] = []
        self.current: Sequence | None = None
        """The first in the queue, once its run has been announced."""

    def add(self, sequence: Sequence) -> None:
        """Call this before the scheduler gets the sequence."""
        self._queue.append(sequence)
        self._scheduler.hold()

    def begin_next(self) -> Sequence | None:
        """The sequence whose run is to be announced now, if there is one.

        Call this only with no step in flight, or that step's fault would be laid on the sequence.
        """
        if self.current or not self._queue:
            return None
        self.current = self._queue[0]
        return self.current

    def proceed(self) -> None:
        """Let the current sequence run. A repeated command does nothing."""
        if self.current and self.current in self._scheduler.held:
            self._scheduler.let_run(self.current)

    def discard(self, sequence: Sequence) -> bool:
        """Call this after the scheduler has removed a sequence. True if that ends a run."""
        if sequence not in self._queue:
            return False
        self._queue.remove(sequence)
        if not self._queue:
            self._scheduler.resume()
        ended = sequence is self.current
        if ended:
            self.current = None
        return ended
