"""Decides when the readers of streams wake, and so how many tokens a message carries."""

import asyncio
import time

from ggufleet_coordinator.stopwatch import Stopwatch

_REST_PER_ROUND = 3.0
_LONGEST_REST_SECONDS = 1.0
"""Were rests cut shorter, messages would crowd out tokens just when the loop is fullest."""


class Pacer:
    """Wakes readers in rounds, and rests after each for a multiple of its processor time.

    A message costs far more than a token. Were every reader woken at every step, a busy loop would
    fall behind its workers and never catch up. During a rest it takes in their steps instead, and
    the next round sends each reader all that came. A few readers need a rest shorter than a step,
    so they get each token at once.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: list[asyncio.Future[None]] = []
        self._rested_at = 0.0
        self._rest = 0.0

    def delay(self) -> float:
        """Returns the length of the rest that is under way or just over, or else 0."""
        return self._rest if time.monotonic() < self._rested_at + self._rest else 0.0

    def wake(self, reader: asyncio.Future[None]) -> None:
        """Resolve `reader` in the next round, unless it is done by then."""
        if not self._due:
            self._loop.call_soon(self._begin_round)
        self._due.append(reader)

    def _begin_round(self) -> None:
        if (rest := self._rested_at - time.monotonic()) > 0:
            self._loop.call_later(rest, self._wake_all)
        else:
            self._wake_all()

    def _wake_all(self) -> None:
        watch = Stopwatch()
        readers, self._due = self._due, []
        for reader in readers:
            if not reader.done():
                reader.set_result(None)
        # Callbacks run in order, so this one follows the readers' writes.
        self._loop.call_soon(self._end_round, watch)

    def _end_round(self, watch: Stopwatch) -> None:
        self._rest = min(_REST_PER_ROUND * watch.seconds(), _LONGEST_REST_SECONDS)
        self._rested_at = time.monotonic() + self._rest
