"""Keeps a sequence's ADJUSTMENT records up to date, so that a step has only to copy them."""

from array import array
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import ADJUSTMENT

_WORDS = ADJUSTMENT.itemsize // 4
_COUNT, _SEEN = 2, 3  # words within a record


class Adjustments:
    """The biases and the prompt come first, then the reply's other tokens as they first appear.

    `seen` goes up with each appearance, so that any of them can be taken back.
    """

    def __init__(
        self, bias: Mapping[int, float], prompt: NDArray[np.int32], *, repetition: bool, reply: bool
    ) -> None:
        """The prompt's tokens matter only with `repetition`, and the reply's only with `reply`."""
        seen = np.unique(prompt) if repetition else prompt[:0]
        biased = np.array(list(bias), np.int32)
        tokens = np.union1d(seen, biased)
        records = np.zeros(len(tokens), ADJUSTMENT)
        records["token"] = tokens
        records["seen"][tokens.searchsorted(seen)] = 1
        records["bias"][tokens.searchsorted(biased)] = list(bias.values())

        self.words = array("i", records.tobytes())
        self.reply_start = len(prompt)
        self._counts_reply = reply
        self._covered = len(prompt)
        self._lasting_words = len(self.words)
        self._offsets = dict(zip(tokens.tolist(), range(0, len(self.words), _WORDS), strict=True))

    @property
    def size(self) -> int:
        """In records."""
        return len(self._offsets)

    def extend(self, tokens: "array[int]", length: int) -> None:
        """Count the reply as far as `tokens[:length]`, all of which must be known."""
        while self._counts_reply and self._covered < length:
            token = tokens[self._covered]
            offset = self._offsets.setdefault(token, len(self.words))
            if offset == len(self.words):
                self.words.extend((token, 0, 0, 0))
            self.words[offset + _COUNT] += 1
            self.words[offset + _SEEN] += 1
            self._covered += 1

    def retract(self, tokens: "array[int]", length: int) -> None:
        """Count the reply no further than `tokens[:length]`. Call it before the rest changes."""
        while self._covered > max(length, self.reply_start):
            self._covered -= 1
            token = tokens[self._covered]
            offset = self._offsets[token]
            self.words[offset + _COUNT] -= 1
            self.words[offset + _SEEN] -= 1
            if offset >= self._lasting_words and not self.words[offset + _COUNT]:
                del self.words[offset:], self._offsets[token]
