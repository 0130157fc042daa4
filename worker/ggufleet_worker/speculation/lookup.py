"""Drafts what followed an earlier occurrence of a sequence's last tokens.

A match is followed for as long as it holds, so most steps search nothing. The search is
`bytes.rfind` over the token ids, which needs no index: a long prompt costs nothing to take in. The
tokens that come anyway show whether a match was right, so acceptance is learned with no drafts.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from ggufleet_worker.scheduler.drafts import Draft
from ggufleet_worker.scheduler.sequence import Sequence
from ggufleet_worker.speculation.costs import FREE, Prices
from ggufleet_worker.speculation.drafter import Acceptance, DraftSource

_REACH = 32768  # tokens that are searched
_LEAST_MATCH = 2
_LONG_MATCH = 8  # a search ends at a match of this length
_SURE_MATCH = 64  # a longer one says no more about the next token
_EDIT = 8  # the most tokens that an edit is taken to replace
_VISIT_SECONDS = 0.0015  # of steps, for each look at an unwatched sequence, which takes about 10 µs
_PATIENCE = 8  # steps for which a sequence is watched after an accepted or promising draft
_PROMISING = 0.5  # tokens of gain. Under load, drafts pay only once many sequences have them.


@dataclass(slots=True)
class _Match:
    """The `length` tokens before `source` equal those before `end`. With 0 there is no match."""

    source: int = 0
    end: int = 0
    length: int = 0
    acceptance: Acceptance = field(default_factory=Acceptance)

    def update(self, tokens: "array[int]", known: int) -> None:
        """Follow the match up to `known`, or look for another where it fails."""
        if self.length:
            begin = self.end
            while self.end < known and tokens[self.source] == tokens[self.end]:
                self.source, self.end = self.source + 1, self.end + 1
            self.length += self.end - begin
            self.acceptance.record(self.end - begin, missed=self.end < known)
            if self.end == known:
                return
        elif self.end == known:
            return
        source, length = _search(tokens, known)
        # A quotation or an edit most often goes on just after the place where it broke off.
        if length < _LONG_MATCH and self.acceptance.hits > 2 * _EDIT:
            nearby = tokens[self.source : min(self.source + _EDIT, known - 1)]
            if tokens[known - 1] in nearby:
                resumed = self.source + nearby.index(tokens[known - 1]) + 1
                if (agreed := _agreement(tokens, resumed, known)) + _LEAST_MATCH >= length:
                    source, length = resumed, agreed
        self.source, self.end, self.length = source or self.source, known, length


class Lookup(DraftSource):
    name = "lookup"

    def __init__(self) -> None:
        self._matches: dict[Sequence, _Match] = {}
        self._watched: dict[Sequence, int] = {}  # until this step
        self._step = 0
        self._visits = 0.0  # so far

    def offer(self, decoding: list[Sequence], prices: Prices) -> Iterator[Draft]:
        self._step += 1
        for sequence in decoding if prices is FREE else self._due(decoding, prices):
            tokens, known = sequence.tokens, sequence.known
            if not (match := self._matches.get(sequence)):
                match = self._matches[sequence] = _Match()
            match.update(tokens, known)
            if not match.length:
                continue
            behind = len(tokens) - known
            acceptance = match.acceptance.estimate(min(match.length, _SURE_MATCH), 4)
            length, gain = prices.trim(sequence.draft_room(), acceptance, behind=behind)
            if gain > _PROMISING:
                self._watched[sequence] = self._step + _PATIENCE
            if gain > 0:
                wanted = behind + length
                following = tokens[match.source : min(match.source + wanted, known)]
                following *= -(-wanted // len(following))  # a match that reaches the end is a loop
                yield Draft(sequence, self.name, length, gain, following[behind:wanted])

    def review(self, draft: Draft, accepted: int) -> None:
        if accepted:
            self._watched[draft.sequence] = self._step + _PATIENCE

    def forget(self, sequence: Sequence, length: int) -> None:
        if (match := self._matches.get(sequence)) and match.end >= length:
            del self._matches[sequence]
            self._watched.pop(sequence, None)

    def _due(self, decoding: list[Sequence], prices: Prices) -> list[Sequence]:
        """Those that are watched, and the others in turn. A quick step has no time for them all."""
        count, before = len(decoding), int(self._visits)
        self._visits += min(count / prices.second / _VISIT_SECONDS, count)
        due = [decoding[visit % count] for visit in range(before, int(self._visits))]
        if self._watched:
            watched = self._watched = {s: t for s, t in self._watched.items() if t >= self._step}
            due += [each for each in decoding if each in watched and each not in due]
        return due


def _search(tokens: "array[int]", end: int) -> tuple[int, int]:
    """The end and the length of the longest, latest match of the tokens before `end`."""
    first, size = max(end - _REACH, 0), tokens.itemsize
    text = memoryview(tokens)[first:end].tobytes()
    source, length, limit = 0, 0, len(text) - size
    while length < _LONG_MATCH:
        wanted = text[-max(length + 1, _LEAST_MATCH) * size :]
        if (found := text.rfind(wanted, 0, limit)) < 0:
            break
        limit = found + len(wanted) - 1
        if found % size == 0:
            source = first + (found + len(wanted)) // size
            length = _agreement(tokens, source, end)
    return source, length


def _agreement(tokens: "array[int]", source: int, end: int) -> int:
    """How many of the tokens before `source` equal those before `end`."""
    length, most = 0, min(source, _SURE_MATCH)
    while length < most and tokens[source - 1 - length] == tokens[end - 1 - length]:
        length += 1
    return length
