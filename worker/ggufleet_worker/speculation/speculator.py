"""Chooses among the drafters' offers, and counts how their drafts fare."""

from dataclasses import dataclass
from functools import cache, partial

from ggufleet.step import Drafting
from ggufleet_worker.scheduler.drafts import NO_OFFER, Draft, Offer
from ggufleet_worker.scheduler.sequence import Sequence
from ggufleet_worker.speculation.costs import FREE, Prices, StepCost
from ggufleet_worker.speculation.drafter import DraftSource
from ggufleet_worker.speculation.grammar import GrammarDrafts
from ggufleet_worker.speculation.models import ModelDrafts


@dataclass(slots=True)
class DraftCounts:
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class Speculator:
    """The scheduler's Speculation. With no `cost`, it takes every draft whether it pays or not."""

    def __init__(self, sources: list[DraftSource], cost: StepCost | None = None) -> None:
        self._sources = {source.name: source for source in sources}
        self._model = next((s for s in sources if isinstance(s, ModelDrafts)), None)
        self.grammar = next((s for s in sources if isinstance(s, GrammarDrafts)), None)
        self._prices = cache(partial(Prices.under_load, cost)) if cost else lambda _: FREE
        self.counts = {name: DraftCounts() for name in self._sources}

    def offer(self, decoding: list[Sequence]) -> Offer:
        prices = self._prices(len(decoding))
        best: dict[Sequence, Draft] = {}
        for source in self._sources.values():
            for draft in source.offer(decoding, prices):
                if draft.gain > best.setdefault(draft.sequence, draft).gain:
                    best[draft.sequence] = draft
        if not best:
            return NO_OFFER
        # Either the device idles while the step is read, or each of these loses a step's token.
        awaited, if_awaited = prices.select(best.values())
        unawaited, if_not = prices.select(best.values(), loss=1)
        if_awaited -= prices.wait
        if max(if_awaited, if_not) <= prices.switch:
            return NO_OFFER
        return Offer(awaited, True) if if_awaited >= if_not else Offer(unawaited, False)

    def drafting(self, runs: list[Sequence], drafts: list[Draft]) -> Drafting | None:
        if not (model := self._model):
            return None
        return model.drafting(runs, {d.sequence: d for d in drafts if d.drafter == model.name})

    def review(self, draft: Draft, accepted: int) -> None:
        counts = self.counts[draft.drafter]
        counts.drafts += 1
        counts.draft_tokens += draft.length
        counts.accepted_tokens += accepted
        if draft.sequence.covered:  # The drafters have forgotten one that was preempted.
            self._sources[draft.drafter].review(draft, accepted)

    def forget(self, sequence: Sequence, length: int) -> None:
        for source in self._sources.values():
            source.forget(sequence, length)
