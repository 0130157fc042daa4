"""The host's side of the drafters that run on the device: the MTP block and a draft model."""

from abc import abstractmethod
from array import array
from collections import defaultdict
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import MAX_DRAFTS, Drafting
from ggufleet_worker.scheduler.drafts import Draft
from ggufleet_worker.scheduler.sequence import Sequence
from ggufleet_worker.speculation.costs import FREE, Prices, StepCost
from ggufleet_worker.speculation.drafter import Acceptance, DraftSource

_TRIAL_SHARE = 0.005
"""The share of the worker's time that goes into trying a drafter that has not been paying."""
_BEST_ACCEPTANCE = 0.9
"""A drafter that would not pay at this acceptance is not even tried."""
_PAYBACK_STEPS = 128
"""A backlog is read if the drafts of so many steps would pay for it."""
_PRIOR = 3, 1
"""The hits and misses that a worker starts with."""
_PRIOR_TOKENS = 4
"""A sequence's acceptance starts as the worker's, with the weight of so many of its own tokens."""


class ModelDrafts(DraftSource):
    """Each token of a draft is one pass of the drafter, which all of a step's sequences share."""

    fixed_length: int
    """Of its drafts, where they are free."""

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._pass_seconds = cache(cost.seconds)
        self._overall = Acceptance()
        self._own = defaultdict[Sequence, Acceptance](Acceptance)
        self._credit = 0.0  # tokens that trials may cost
        self._trial: Draft | None = None
        self._encouraged = False  # whether the last trial was accepted, with more to learn

    def offer(self, decoding: list[Sequence], prices: Prices) -> list[Draft]:
        count = len(decoding)
        each_pass = prices.second * self._pass_seconds(count)
        if prices.row + each_pass / count >= _BEST_ACCEPTANCE:
            return []
        overall = self._overall.estimate(*_PRIOR)
        longest = self.fixed_length if prices is FREE else MAX_DRAFTS
        most, gain = prices.trim(longest, overall, surcharge=each_pass / count)
        if prices.padding(most * count):  # Shorter drafts may fill a smaller graph.
            most, gain = max(
                (prices.trim(n, overall, surcharge=each_pass / count) for n in range(1, most + 1)),
                key=lambda each: each[1] * count - prices.padding(each[0] * count),
            )
        overhead = prices.switch + min(prices.wait, count)
        if gain * count > overhead:
            prior = _PRIOR_TOKENS * overall, _PRIOR_TOKENS * (1 - overall)
            drafts = []
            for sequence in decoding:
                room, acceptance = sequence.draft_room(), self._own[sequence].estimate(*prior)
                length, gain = prices.trim(min(most, room), acceptance, surcharge=each_pass / count)
                if (gain := gain - self._backlog_price(sequence, prices) / _PAYBACK_STEPS) > 0:
                    drafts.append(Draft(sequence, self.name, length, gain))
            drafts, gain = prices.select(drafts)
            # The passes take about as long for these few, so they must pay for the others too.
            lengths = [draft.length for draft in drafts]
            unpaid = (max(lengths, default=0) * count - sum(lengths)) * each_pass / count
            if gain > unpaid + overhead:
                return drafts
        return [] if prices is FREE else self._try(decoding[-1], count, prices)

    def review(self, draft: Draft, accepted: int) -> None:
        for acceptance in (self._overall, self._own[draft.sequence]):
            acceptance.record(accepted, missed=accepted < draft.length)
        if draft is self._trial:
            self._encouraged = accepted > 0 and self._overall.estimate(*_PRIOR) < _BEST_ACCEPTANCE

    def forget(self, sequence: Sequence, length: int) -> None:
        if not length:
            self._own.pop(sequence, None)

    @abstractmethod
    def drafting(self, runs: list[Sequence], drafts: dict[Sequence, Draft]) -> Drafting | None:
        """See Speculation.drafting. It gets only its own drafts."""

    def _backlog_price(self, sequence: Sequence, prices: Prices) -> float:
        return 0

    def _try(self, sequence: Sequence, count: int, prices: Prices) -> list[Draft]:
        """Only a draft shows whether drafts would now be accepted, so there is one now and then.

        After one that is accepted the next follows at once, and later ones wait the longer for it.
        """
        self._credit += _TRIAL_SHARE * count
        price = prices.second * self._pass_seconds(1) + self._backlog_price(sequence, prices)
        overhead = prices.switch + prices.wait + prices.padding(1)
        price += prices.row + overhead
        if not ((self._encouraged or self._credit >= price) and sequence.draft_room()):
            return []
        self._credit, self._encouraged = min(self._credit - price, 0), False
        self._trial = Draft(sequence, self.name, 1, gain=overhead + 1)
        return [self._trial]


class MtpDrafts(ModelDrafts):
    name = "mtp"
    fixed_length = 3

    def __init__(self, cost: StepCost, lanes: int) -> None:
        super().__init__(cost)
        self._free_lanes = list(reversed(range(lanes)))
        self._lanes = defaultdict[Sequence, int](self._free_lanes.pop)

    def drafting(self, runs: list[Sequence], drafts: dict[Sequence, Draft]) -> Drafting:
        lanes = np.fromiter(map(self._lanes.__getitem__, runs), np.int32, len(runs))
        return Drafting(_counts(runs, drafts), lanes)

    def forget(self, sequence: Sequence, length: int) -> None:
        super().forget(sequence, length)
        if not length and sequence in self._lanes:
            self._free_lanes.append(self._lanes.pop(sequence))


class DraftModelDrafts(ModelDrafts):
    """It reads a sequence only once that is to have drafts, so it never delays a first token."""

    name = "draft"
    fixed_length = 4

    def __init__(self, cost: StepCost, batch_tokens: int) -> None:
        super().__init__(cost)
        self._batch_tokens = batch_tokens
        self._read: dict[Sequence, int] = {}

    def offer(self, decoding: list[Sequence], prices: Prices) -> list[Draft]:
        drafts = super().offer(decoding, prices)
        room = self._batch_tokens - len(drafts)
        for draft in drafts:
            unread = self._unread(draft.sequence)
            draft.backlog = min(unread, room)
            room -= draft.backlog
            if draft.backlog < unread:
                draft.length = 0
        return drafts

    def drafting(self, runs: list[Sequence], drafts: dict[Sequence, Draft]) -> Drafting | None:
        if not drafts:
            return None
        backlog, (starts, counts) = array("i"), np.zeros((2, len(runs)), np.int32)
        for index, sequence in enumerate(runs):
            if draft := drafts.get(sequence):
                starts[index] = start = self._read.get(sequence, 0)
                counts[index] = draft.backlog
                backlog += sequence.tokens[start : start + draft.backlog]
                self._read[sequence] = start + draft.backlog + (draft.length > 0)
        if not (backlog or any(draft.length for draft in drafts.values())):
            return None
        return Drafting(
            _counts(runs, drafts),
            backlog=np.array(backlog, np.int32),
            backlog_starts=starts,
            backlog_counts=counts,
        )

    def review(self, draft: Draft, accepted: int) -> None:
        super().review(draft, accepted)
        self._read[draft.sequence] += min(accepted, draft.length - 1)

    def forget(self, sequence: Sequence, length: int) -> None:
        super().forget(sequence, length)
        if not length:
            self._read.pop(sequence, None)
        elif self._read.get(sequence, 0) >= length:
            self._read[sequence] = length - 1

    def _unread(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - 1 - self._read.get(sequence, 0)

    def _backlog_price(self, sequence: Sequence, prices: Prices) -> float:
        return prices.second * self._cost.row_seconds * self._unread(sequence)


def _counts(runs: list[Sequence], drafts: dict[Sequence, Draft]) -> NDArray[np.int32]:
    if not drafts:
        return np.zeros(len(runs), np.int32)
    return np.array([drafts[each].length if each in drafts else 0 for each in runs], np.int32)
