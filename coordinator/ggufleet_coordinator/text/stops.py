"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text through, holding back only what could still become a stop string.

    The stop that is complete first wins, and the longest of those complete together, so the
    result does not depend on how the text was cut. The work for each stop is proportional to the
    text, however long the stop is.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._searches = [_Search(stop) for stop in stops]
        self._first_characters = frozenset(stop[0] for stop in stops)
        # What is held back is always the start of a stop, so it needs no buffer.
        self._held_stop = ""
        self._held = 0

    def push(self, text: str) -> tuple[str, str | None]:
        """Returns the text that is now safe to send, and the stop string if one has been found."""
        if not self._held and self._first_characters.isdisjoint(text):
            return text, None
        end, leader = len(text), self._searches[0]
        for search in self._searches:
            if search.matched or search.stop[0] in text:
                read = search.read(text[:end])
                if read < end or search.rank() > leader.rank():
                    end, leader = read, search
        if leader.matched > end:
            safe = self._held_stop[: self._held + end - leader.matched]
        else:
            safe = self._held_stop[: self._held] + text[: end - leader.matched]
        if leader.matched == len(leader.stop):
            return safe, leader.stop
        self._held_stop, self._held = leader.stop, leader.matched
        return safe, None

    def held(self) -> str:
        """The text that is being held back."""
        return self._held_stop[: self._held]


class _Search:
    """Knuth-Morris-Pratt, with its table built only as far as the text has ever matched."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.matched = 0  # the text so far ends with this many characters of the stop
        self._fallback = [0, 0]  # KMP's failure function, indexed by `matched`

    def read(self, text: str) -> int:
        """Reads until the stop is complete or the text ends, and returns how much it read."""
        for count, character in enumerate(text, 1):
            self.matched = self._step(self.matched, character)
            if self.matched == len(self.stop):
                return count
            if self.matched == len(self._fallback):
                self._fallback.append(self._step(self._fallback[-1], character))
        return len(text)

    def rank(self) -> tuple[bool, int]:
        """Orders searches that have read equally far: a complete stop, then the longer match."""
        return self.matched == len(self.stop), self.matched

    def _step(self, matched: int, character: str) -> int:
        while matched and self.stop[matched] != character:
            matched = self._fallback[matched]
        return matched + (self.stop[matched] == character)
