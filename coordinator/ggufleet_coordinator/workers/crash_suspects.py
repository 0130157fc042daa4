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

from ggufleet_coordinator.requests.generation import Generation
from ggufleet_coordinator.workers.link import Link

_DEATHS_TO_SUSPECT = 2


class Parting(enum.Enum):
    """Why a worker's stream ended."""

    AGREED = enum.auto()
    """One side chose to stop."""
    BROKEN = enum.auto()
    """It broke or fell silent: a death, or a cut link."""
    FAULTY = enum.auto()
    """The worker is there, but hangs or talks nonsense."""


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


class Blame:
    """A worker that has not come back after `patience` seconds is taken for dead."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._open: set[_Loss] = set()
        self._seen = weakref.WeakKeyDictionary[Generation, list[_Loss]]()

    def suspects(self, generation: Generation) -> bool:
        return sum(map(_Loss.counts, self._seen.get(generation, ()))) >= _DEATHS_TO_SUSPECT

    def clear(self, generation: Generation) -> None:
        self._seen.pop(generation, None)

    def lose(
        self,
        link: Link,
        parting: Parting,
        witnesses: Iterable[Generation],
        on_verdict: Callable[[bool], None],
    ) -> None:
        """Count a loss against `witnesses`. `on_verdict` learns later whether it was a death."""
        loop = asyncio.get_running_loop()
        loss = _Loss(link.address, link.instance, loop.create_future())
        for generation in witnesses:
            self._seen[generation] = [*filter(_Loss.counts, self._seen.get(generation, ())), loss]
        loss.died.add_done_callback(lambda died: on_verdict(died.result()))
        if parting is Parting.BROKEN:
            self._open.add(loss)
            loss.died.add_done_callback(lambda _: self._open.remove(loss))
            loop.call_later(self._patience, loss.settle, True)
        else:
            loss.settle(parting is Parting.FAULTY)

    def meet(self, link: Link) -> None:
        """Settle what the arrival of a worker proves."""
        for loss in self._open:
            if link.instance == loss.instance or link.address == loss.address:
                loss.settle(link.instance != loss.instance)
