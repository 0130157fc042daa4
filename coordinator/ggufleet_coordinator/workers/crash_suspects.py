"""Which requests may be what kills workers.

A stream that breaks says nothing of why. So its loss counts as a death from the start, which at
worst makes a request run alone, and is struck off if the same process attaches again. Nobody fails
until that question is settled.
"""

import asyncio
import enum
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.sequence import TokenSequence

_DEATHS_TO_SUSPECT = 2


class Disconnect(enum.Enum):
    """Why a worker's stream ended."""

    AGREED = enum.auto()
    """One side chose to stop."""
    BROKEN = enum.auto()
    """The stream broke or fell silent, because the worker died or the link was cut."""
    FAULTY = enum.auto()
    """The worker is there, but hangs or breaks the protocol."""


@dataclass(eq=False)
class _Loss:
    address: str
    instance: str
    died: asyncio.Future[bool]

    def counts(self) -> bool:
        return not self.died.done() or self.died.result()

    def settle(self, died: bool) -> None:
        if not self.died.done():
            self.died.set_result(died)


class CrashSuspects:
    """Counts the worker deaths that each sequence was present at. Two make it a suspect.

    A worker that has not come back after `patience` seconds is taken for dead.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._unsettled: set[_Loss] = set()
        self._losses = weakref.WeakKeyDictionary[TokenSequence, list[_Loss]]()

    def is_suspect(self, sequence: TokenSequence) -> bool:
        return sum(map(_Loss.counts, self._losses.get(sequence, ()))) >= _DEATHS_TO_SUSPECT

    def clear(self, sequence: TokenSequence) -> None:
        self._losses.pop(sequence, None)

    def record_loss(
        self,
        link: Link,
        disconnect: Disconnect,
        batch: Iterable[TokenSequence],
        on_verdict: Callable[[bool], None],
    ) -> None:
        """Count a loss against `batch`. `on_verdict` learns later whether it was a death."""
        loop = asyncio.get_running_loop()
        loss = _Loss(link.address, link.instance, loop.create_future())
        for sequence in batch:
            self._losses[sequence] = [*filter(_Loss.counts, self._losses.get(sequence, ())), loss]
        loss.died.add_done_callback(lambda died: on_verdict(died.result()))
        if disconnect is Disconnect.BROKEN:
            self._unsettled.add(loss)
            loss.died.add_done_callback(lambda _: self._unsettled.remove(loss))
            loop.call_later(self._patience, loss.settle, True)
        else:
            loss.settle(disconnect is Disconnect.FAULTY)

    def record_attach(self, link: Link) -> None:
        """The same process proves that a loss was a cut link, and a new one that it was a death."""
        for loss in self._unsettled:
            if link.instance == loss.instance or link.address == loss.address:
                loss.settle(link.instance != loss.instance)
