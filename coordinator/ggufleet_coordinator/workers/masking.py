"""Spares a sequence under a grammar the wait for its masks, with no token changed by that.

A token that was drawn without its own mask counts only if that mask is sure to give the same one.
Otherwise it is a miss, and the worker draws it again under the mask. A miss wastes the steps in
flight, which is three or more, and waiting for a mask wastes about two fewer. So a sequence runs
ahead while misses are rare, and waits while they are frequent. A token that is the only one allowed
needs no draw at all, and one that runs ahead gets such tokens as drafts.

A worker may also draw a token under a mask that it has cached. That counts if it is the true one.
"""

import math
from hashlib import sha256
from typing import NamedTuple, Self

import numpy as np

from ggufleet.sampling import GREEDY_BELOW, guess_holds
from ggufleet.v1 import worker_pb2 as wire
from ggufleet_coordinator.workers.sequence import TokenSequence

_MISS_WEIGHT = 0.25
"""How far each token moves the estimate of the miss rate."""
_WAIT_ABOVE = 0.4
"""The miss rate from which waiting is quicker. Two misses in a row pass it, and one does not."""
_ALWAYS_WAIT_ABOVE = 0.8
"""Where a round trip takes many steps that rate is higher, but wasted rows cost others too."""
_SAVED_BY_WAITING = 2
"""A wait for a mask is shorter than a miss by about this many steps, however long both are."""
_FIRST_MISS_RATE = 0.3
"""A model is least likely to follow a format at its start, so there one miss makes it wait."""
_LIKELY = math.log(0.5)
_MOST_LISTED = 32
"""A mask of so few tokens travels as a list. Its words take 16 KB for a large vocabulary."""
_MOST_FORCED = 16
"""A long constant is taken this many tokens at a time, so that it holds up no other reply."""
_LEAST_DRAFTED = 4
"""A worker that runs ahead is past the first two or three forced tokens when it hears of them."""


class _Mask(NamedTuple):
    words: bytes
    wide: bool
    """Whether it allows most tokens."""
    tokens: list[int]
    """All that it allows, if they are few."""

    @classmethod
    def of(cls, words: bytes) -> Self:
        array = np.frombuffer(words, np.uint64 if len(words) % 8 == 0 else np.uint32)
        count, tokens = int(np.bitwise_count(array).sum()), []
        if count <= _MOST_LISTED:
            for index in array.nonzero()[0].tolist():
                word = int(array[index])
                while word:
                    tokens.append(index * array.itemsize * 8 + (bit := word.bit_length() - 1))
                    word ^= 1 << bit
        return cls(words, count > 4 * len(words), tokens)

    def continues(self, last: Self) -> bool:
        """Whether the next mask is likely to be this one again, as in a run of digits or blanks."""
        return self == last or (len(self.tokens) > 1 and set(self.tokens) < set(last.tokens))


class Masking:
    """Decides which masks one sequence's worker gets, and judges the tokens drawn without them.

    Without `may_run_ahead`, the worker waits for the words of every mask. With `drafts`, it takes
    GrammarDrafts.
    """

    def __init__(
        self, sequence: TokenSequence, *, may_run_ahead: bool, drafts: bool = False
    ) -> None:
        self.forced: list[int] = []
        """The sequence's last tokens, if the grammar forced them and the worker lacks them."""
        self._sequence = sequence
        self._may_run_ahead = may_run_ahead
        start = sequence.start
        self._settings = start.temperature, start.top_k, start.top_p, start.min_p
        self._greedy = start.temperature < GREEDY_BELOW
        self._cut = not self._greedy and (start.top_k > 0 or start.top_p < 1)
        self._miss_rate = _FIRST_MISS_RATE
        self._wait_above = _WAIT_ABOVE
        self._wasted = 0
        """The rows that the latest miss has made void so far, its own among them.

        They stand for steps, which they overstate where a step has drafts.
        """
        self._sent = self._latest = _Mask(b"", False, [])
        self._sent_for = 0
        """The position of `_sent`, the last mask that the worker got."""
        self._quick = False
        """Whether the last mask was worked out at once."""
        self._after = wire.AFTER_MASK_UNSPECIFIED
        self._owed = True
        self._redraw = False
        self._drafts = drafts
        self._drafted_until = 0
        """The end of the forced tokens that the worker last got as a draft."""

    def holds(self, shortlist: np.void, total: float, token: int, mask_digest: int = 0) -> bool:
        """Whether `token`, drawn from this row, is the next one. Call `advance` afterwards."""
        sequence = self._sequence
        if not self._may_run_ahead:
            return True
        if mask_digest:
            words = sequence.quick_mask()
            held, hit = words is not None and _digest(words) == mask_digest, False
        elif sequence.length == self._sent_for or self._after == wire.AFTER_MASK_RUN_MASKED:
            held = sequence.length == self._sent_for or sequence.quick_mask() == self._sent.words
            # This draw had a mask, so it can only suggest whether one without would have held.
            likely = held and (self._sent.wide or shortlist["logprob"][0] > _LIKELY)
            hit = likely and self._proves(shortlist, total, token)
        else:
            held = hit = self._proves(shortlist, total, token)
        if self._wasted:  # This token has been counted, as a miss.
            even = 1 - _SAVED_BY_WAITING / self._wasted
            self._wait_above = min(max(even, _WAIT_ABOVE), _ALWAYS_WAIT_ABOVE)
        else:
            self._miss_rate += _MISS_WEIGHT * ((not hit) - self._miss_rate)
        self._redraw, self._wasted = not held, int(not held)
        return held

    def skip(self) -> None:
        """Note a row that the worker drew before it heard of a miss, or of any other rewind."""
        if self._wasted:
            self._wasted += 1

    def advance(self, now: float) -> None:
        """Get the mask that the worker needs next, if any. Forced tokens may end the sequence."""
        sequence = self._sequence
        self._owed = self._redraw or not self._after
        while self._owed and not sequence.ended:
            sequence.prepare_mask()
            self._quick = sequence.mask is not None
            if (token := self._forced_token()) is None:
                return
            self.forced.append(token)
            sequence.accept(token, 0.0, None, now)

    def add_mask(self, id: int, epoch: int, commands: wire.AttachRequest) -> bool:
        """Add the mask that the worker needs. Returns False if it needs none, or must wait."""
        words, position = self._sequence.mask, self._sequence.length
        if not self._owed or words is None:
            return False
        self._owed = False
        if not self._may_run_ahead:
            commands.masks.add(id=id, position=position, words=words)
            return True
        mask = self._read(words)
        self._after = self._plan(mask, position)
        commands.masks.add(
            id=id,
            position=position,
            words=b"" if mask.tokens else words,
            tokens=mask.tokens,
            forced=self.forced,
            digest=_digest(words),
            after=self._after,
            epoch=epoch if self._redraw else 0,
        )
        self._sent, self._sent_for, self._redraw, self.forced = mask, position, False, []
        self._drafted_until = 0  # The worker drops a draft that a miss has strayed from.
        return True

    def has_draft(self) -> bool:
        """Whether the grammar forces tokens that the worker could draft, and has not heard of."""
        sequence = self._sequence
        return (
            self._drafts
            and self._after == wire.AFTER_MASK_RUN_UNMASKED
            and sequence.length >= self._drafted_until
            and not (self._owed or sequence.ended)
            and len(sequence.forced_tokens()) >= _LEAST_DRAFTED
        )

    def add_draft(self, id: int, commands: wire.AttachRequest) -> None:
        if self.has_draft():
            position, tokens = self._sequence.length, self._sequence.forced_tokens()
            commands.grammar_drafts.add(id=id, position=position, tokens=tokens)
            self._drafted_until = position + len(tokens)

    def _read(self, words: bytes) -> _Mask:
        if words != self._latest.words:
            self._latest = _Mask.of(words)
        return self._latest

    def _forced_token(self) -> int | None:
        sequence = self._sequence
        if sequence.mask is None or sequence.needs_logprobs or not self._may_run_ahead:
            return None
        tokens = self._read(sequence.mask).tokens
        if len(tokens) != 1 or len(self.forced) == _MOST_FORCED:
            return None
        return None if tokens[0] in sequence.start.logit_bias else tokens[0]  # It may be banned.

    def _plan(self, mask: _Mask, position: int) -> wire.AfterMask.ValueType:
        """Decide how the worker goes on after the token that this mask is for."""
        if mask.wide and not (self._sent.wide or self._cut):
            self._miss_rate = 0  # Misses before a string say nothing of those within it.
        if len(self.forced) == _MOST_FORCED:
            return wire.AFTER_MASK_UNSPECIFIED
        missing, waits = self._miss_rate >= _WAIT_ABOVE, self._miss_rate >= self._wait_above
        repeated = self._quick and position == self._sent_for + 1 and mask.continues(self._sent)
        if repeated and (missing or (mask.wide and self._cut)):
            # In reasoning, a string or a number the mask stays the same, and then needs no proof.
            return wire.AFTER_MASK_RUN_MASKED
        return wire.AFTER_MASK_UNSPECIFIED if waits else wire.AFTER_MASK_RUN_UNMASKED

    def _proves(self, shortlist: np.void, total: float, token: int) -> bool:
        allows = self._sequence.allows
        if self._greedy:
            return allows(token)
        return token == shortlist["guess"] and guess_holds(shortlist, total, self._settings, allows)


def _digest(words: bytes) -> int:
    return int.from_bytes(sha256(words).digest()[:8])
