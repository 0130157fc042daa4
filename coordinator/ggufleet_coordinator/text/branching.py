"""Turns the place where two rendered chats part into a position among a prompt's tokens.

Control tokens are counted rather than encoded, so only the text next to that place is tokenized.
"""

import bisect
from collections.abc import Sequence

from ggufleet_coordinator.text.marks import CONTROL_MARK, ControlMarks
from ggufleet_coordinator.text.tokenizer import Tokenizer


class BranchFinder:
    """Its positions may be a token early, since text can merge with whatever follows it."""

    def __init__(self, tokenizer: Tokenizer, marks: ControlMarks) -> None:
        self._tokenizer, self._marks = tokenizer, marks

    def from_start(self, prompt: Sequence[int], one: str, other: str) -> int:
        """How many tokens at the start of `prompt` spell what both renderings begin with."""
        parts = self._marks.split(one[: shared_length(one, other)])
        vocabulary = self._tokenizer.vocabulary
        position = int(vocabulary.HasField("bos_id") and vocabulary.bos_id in prompt[:1])
        controls = [self._tokenizer.control_ids[spelling] for spelling in parts[1::2]]
        while position and controls[:1] == [vocabulary.bos_id]:
            del controls[0]  # the prompt has one BOS, however many the template writes
        try:
            for control in controls:
                position = prompt.index(control, position) + 1
        except ValueError:
            return position
        if len(parts) > 1:  # the text is encoded after its control token, which may absorb spaces
            rest = self._tokenizer.encode_parts(["", *parts[-2:]], add_bos=False)[1:]
        else:
            rest = self._tokenizer.encode_parts(parts, add_bos=False)
        return position + shared_length(rest[:-1], list(prompt[position : position + len(rest)]))

    def from_end(self, prompt: Sequence[int], ending: str, other: str) -> int:
        """Where `other` parts from `prompt`, whose last tokens spell the end of `ending`."""
        cut = shared_length(ending, other)
        start = max(ending.rfind(CONTROL_MARK, 0, cut), 0)
        whole, shared = self._encode(ending[start:]), self._encode(ending[start:cut])
        return len(prompt) - len(whole) + shared_length(shared[:-1], whole)

    def _encode(self, rendered: str) -> list[int]:
        return self._tokenizer.encode_parts(self._marks.split(rendered), add_bos=False)


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the common prefix of two sequences of one type.

    It compares slices, which is much faster than a loop in Python. A list never equals an array.
    """
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])
