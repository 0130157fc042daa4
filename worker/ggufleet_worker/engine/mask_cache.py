"""Corrects a sequence that strays from its grammar, with no round trip to the coordinator.

A worker knows no grammar. But the same few tokens are mostly followed by the same mask, in one
reply and in others of its format. So a guess that the cached mask would not give is drawn again
under that mask at once. It stays a guess: the coordinator keeps it only if that was the true mask.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import guess_holds
from ggufleet_worker.scheduler.batch import Batch
from ggufleet_worker.scheduler.scheduler import Scheduler
from ggufleet_worker.scheduler.sequence import Sequence

_CONTEXTS = 2, 4, 8
"""The numbers of tokens by which a mask is found. One alone leads to too many wrong masks."""
_MOST_ENTRIES = 4096
"""If each has a mask of its own, they take 128 MiB with a vocabulary of 262,144 tokens."""

_Key = tuple[bytes, int, bytes]


class _Mask(NamedTuple):
    digest: int
    words: bytes

    def allows(self, token: int) -> bool:
        return bool(self.words[token // 8] >> token % 8 & 1)


class MaskCache:
    """Holds the latest masks by their grammar and the tokens before them."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._masks = OrderedDict[_Key, _Mask | None]()
        """None is for tokens that different masks have followed. The latest used is last."""

    def add(self, sequence: Sequence, digest: int, words: bytes) -> None:
        """Keep the mask for the token after a sequence's committed ones."""
        if not (sequence.grammar_key and digest and words):
            return
        mask = _Mask(digest, words)
        for key in _keys(sequence, sequence.committed):
            if self._masks.setdefault(key, mask) != mask:
                self._masks[key] = None
            self._masks.move_to_end(key)
        while len(self._masks) > _MOST_ENTRIES:
            self._masks.popitem(last=False)

    def screen(self, batch: Batch, records: NDArray[np.void], rows: list[int]) -> list[int]:
        """Returns those of a step's rows that stand, and has the others drawn again."""
        sampling = batch.step.sampling
        strayed: dict[Sequence, int] = {}
        for row in rows:
            sequence = batch.sampled[row]
            if not sequence.grammar_key or sequence in strayed:
                continue
            mask = self._find(sequence, batch.positions[row])
            if mask and not (sampling["mask"][row] or _holds(records[row], sampling[row], mask)):
                self._scheduler.retry(sequence, batch.positions[row], mask.words, mask.digest)
                strayed[sequence] = row
        if not strayed:
            return rows
        return [row for row in rows if row < strayed.get(batch.sampled[row], math.inf)]

    def _find(self, sequence: Sequence, position: int) -> _Mask | None:
        """Goes by the fewest tokens that only one mask has followed."""
        for key in _keys(sequence, position):
            if key not in self._masks:
                break
            self._masks.move_to_end(key)
            if mask := self._masks[key]:
                return mask
        return None


def _keys(sequence: Sequence, position: int) -> Iterator[_Key]:
    """The salt keeps callers apart, or one's speed could tell what another's replies hold."""
    salt, grammar, tokens = sequence.cache_salt, sequence.grammar_key, sequence.tokens
    return ((salt, grammar, tokens[max(position - n, 0) : position].tobytes()) for n in _CONTEXTS)


def _holds(proposal: np.void, sampling: np.void, mask: _Mask) -> bool:
    """Whether a coordinator would keep this unmasked guess, were that its mask."""
    columns = sampling[["temperature", "top_k", "top_p", "max_gap"]]
    temperature, top_k, top_p, max_gap = columns.item()
    settings = temperature, top_k, top_p, math.exp(-max_gap) if max_gap else 0
    return guess_holds(proposal, float(proposal["total"]), settings, mask.allows)
