"""Drafts the tokens that a coordinator says a sequence's grammar forces."""

from array import array
from collections.abc import Iterable, Iterator

from ggufleet_worker.scheduler.drafts import Draft
from ggufleet_worker.scheduler.sequence import Sequence
from ggufleet_worker.speculation.costs import Prices
from ggufleet_worker.speculation.drafter import DraftSource

_ACCEPTANCE = 0.95  # A sequence runs ahead of its masks only while it follows them unasked.


class GrammarDrafts(DraftSource):
    name = "grammar"

    def __init__(self) -> None:
        self._forced: dict[Sequence, tuple[int, array[int]]] = {}

    def tell(self, sequence: Sequence, position: int, tokens: Iterable[int]) -> None:
        self._forced[sequence] = position, array("i", tokens)

    def offer(self, decoding: list[Sequence], prices: Prices) -> Iterator[Draft]:
        if not self._forced:
            return
        for sequence in filter(self._forced.__contains__, decoding):
            position, forced = self._forced[sequence]
            passed = len(sequence.tokens) - position
            seen = sequence.tokens[position : sequence.known]
            if passed >= len(forced) or seen != forced[: len(seen)]:
                del self._forced[sequence]
            elif passed >= 0:
                most = min(sequence.draft_room(), len(forced) - passed)
                length, gain = prices.trim(most, _ACCEPTANCE)
                if gain > 0:
                    yield Draft(sequence, self.name, length, gain, forced[passed:])

    def review(self, draft: Draft, accepted: int) -> None:
        """The next offer sees from the sequence's tokens whether the rest still applies."""

    def forget(self, sequence: Sequence, length: int) -> None:
        if not length:
            self._forced.pop(sequence, None)
