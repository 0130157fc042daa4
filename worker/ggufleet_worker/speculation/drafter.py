"""What every drafter does, and how one keeps track of its acceptance."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from ggufleet_worker.scheduler.drafts import Draft
from ggufleet_worker.scheduler.sequence import Sequence
from ggufleet_worker.speculation.costs import Prices

_MEMORY = 0.95
"""The weight that earlier tokens keep after each new one."""


class DraftSource(ABC):
    """A drafter, as the host sees it. Any token id is a correct draft: a wrong one costs time."""

    name: str

    @abstractmethod
    def offer(self, decoding: list[Sequence], prices: Prices) -> Iterable[Draft]:
        """Drafts that would gain at these prices, each within its sequence's `draft_room`.

        This runs for every step, so it should take next to no time for a sequence with no draft.
        A sequence's last token may still be on the device, and the draft is for those after it.
        """

    @abstractmethod
    def review(self, draft: Draft, accepted: int) -> None:
        """See Speculation.review."""

    @abstractmethod
    def forget(self, sequence: Sequence, length: int) -> None:
        """See Speculation.forget."""


@dataclass(slots=True)
class Acceptance:
    """Counts of recent tokens that a drafter got right, and of those where it first went wrong."""

    hits: float = 0
    misses: float = 0

    def record(self, hits: int, missed: bool) -> None:
        kept = _MEMORY ** (hits + missed)
        self.hits, self.misses = self.hits * kept + hits, self.misses * kept + missed

    def estimate(self, hits: float, misses: float) -> float:
        """The chance that the next is right, with so many hits and misses as a prior."""
        return (self.hits + hits) / (self.hits + hits + self.misses + misses)
