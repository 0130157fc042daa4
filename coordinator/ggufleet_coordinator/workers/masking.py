"""Lets a sequence under a grammar run ahead of its masks, with no token changed by that.

A token that was drawn without its own mask counts only if that mask is sure to give the same one.
Otherwise it is a miss, and the worker draws it again under the mask. A miss wastes the steps in
flight, which is about three, and waiting for a mask wastes between a half and two. So a sequence
runs ahead while misses are rare, and waits while they are frequent.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import GREEDY_BELOW, survives_masks
from ggufleet.v1 import worker_pb2 as wire
from ggufleet_coordinator.workers.sequence import TokenSequence

_MISS_WEIGHT = 0.25
"""How far each token moves the estimate of the miss rate."""
_WAIT_ABOVE = 0.4
"""The miss rate from which waiting is quicker. Two misses in a row pass it, and one does not."""
_LIKELY = math.log(0.5)


class Masking:
    """Decides which masks one sequence's worker gets, and judges the tokens drawn without them."""

    def __init__(self, sequence: TokenSequence, *, may_run_ahead: bool) -> None:
        self._sequence = sequence
        self._may_run_ahead = may_run_ahead
        start = sequence.start
        self._settings = start.temperature, start.top_k, start.top_p, start.min_p
        self._greedy = start.temperature < GREEDY_BELOW
        self._cut = not self._greedy and (start.top_k > 0 or start.top_p < 1)
        self._miss_rate = 0.5  # A model is least likely to follow a format at its start.
        self._sent = b""
        """The last mask that the worker was sent, for the position `_sent_for`."""
        self._sent_for = 0
        self._wide = False
        """Whether that mask allows most tokens."""
        self._quick = False
        """Whether the last mask that the worker waited for was worked out at once."""
        self._after = wire.AFTER_MASK_UNSPECIFIED
        self._owed = True
        self._redraw = False

    def holds(self, records: NDArray[np.void], totals: list[float], row: int, token: int) -> bool:
        """Whether `token`, drawn from this row, is the next one. If not, a mask is on its way."""
        sequence = self._sequence
        if sequence.length == self._sent_for:
            if self._may_run_ahead:
                self._observe(hit=self._needed_no_mask(records, totals, row, token))
            return True
        if self._after == wire.AFTER_MASK_RUN_MASKED:
            hit = sequence.quick_mask() == self._sent
        else:
            hit = self._proves(records, totals, row, token)
        self._observe(hit=hit)
        if not hit:
            self._owed = self._redraw = True
            sequence.prepare_mask()
        return hit

    def advance(self) -> None:
        """Call this after the sequence has accepted a token that does not end it."""
        if not self._after:
            self._owed = True
            self._sequence.prepare_mask()
            self._quick = self._sequence.mask is not None

    def add_mask(self, id: int, epoch: int, commands: wire.AttachRequest) -> None:
        """Add the mask that the worker waits for, if it does and the mask is ready."""
        words, position = self._sequence.mask, self._sequence.length
        if not self._owed or words is None:
            return
        if self._may_run_ahead:
            self._plan(words, position)
        commands.masks.add(
            id=id, position=position, words=words, after=self._after, epoch=epoch * self._redraw
        )
        self._sent, self._sent_for = words, position
        self._owed = self._redraw = False

    def _plan(self, words: bytes, position: int) -> None:
        """Decide how the worker goes on after the token that this mask is for."""
        was_wide, self._wide = self._wide, _is_wide(words)
        repeated = position == self._sent_for + 1 and words == self._sent
        if self._cut and self._wide and self._quick and repeated:
            # Within reasoning or a long string the mask stays the same, and then needs no proof.
            self._after = wire.AFTER_MASK_RUN_MASKED
        elif self._miss_rate < _WAIT_ABOVE or (self._wide and not (was_wide or self._cut)):
            # Misses before a string or a stretch of reasoning say nothing of those within it.
            self._after = wire.AFTER_MASK_RUN_UNMASKED
        else:
            self._after = wire.AFTER_MASK_UNSPECIFIED

    def _proves(self, records: NDArray[np.void], totals: list[float], row: int, token: int) -> bool:
        if self._greedy:
            return self._sequence.allows(token)
        # Scores are rounded relative to the top token's, so that must stay the top one.
        shortlist = records[row]
        top = int(shortlist["token"][0])
        return (
            token == shortlist["guess"]
            and survives_masks(shortlist, totals[row], *self._settings)
            and self._sequence.allows(token)
            and (token == top or self._sequence.allows(top))
        )

    def _needed_no_mask(
        self, records: NDArray[np.void], totals: list[float], row: int, token: int
    ) -> bool:
        """Guess, from a draw under a mask, whether one without it would have been a hit."""
        likely = records[row]["logprob"][0] > _LIKELY or self._wide
        return likely and self._proves(records, totals, row, token)

    def _observe(self, *, hit: bool) -> None:
        self._miss_rate += _MISS_WEIGHT * ((not hit) - self._miss_rate)


def _is_wide(mask: bytes) -> bool:
    return int(np.bitwise_count(np.frombuffer(mask, np.uint32)).sum()) > 4 * len(mask)
