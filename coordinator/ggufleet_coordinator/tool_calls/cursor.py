"""Reads text that arrives in pieces, for a parser written as generators that yield for more."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*", re.ASCII)
_BETWEEN_STRINGS = re.compile(r"[\w\s,:.+-]*", re.ASCII)
_WITHIN_STRING = re.compile(r'[^"\\\x00-\x1f]*')


class Cursor:
    """Never moves back, and no result depends on how the text was cut."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def rest(self) -> str:
        """Moves past all that has arrived, and returns it."""
        text, self._text, self._at = self._text[self._at :], "", 0
        return text

    def release(self) -> str:
        """All that the `take` methods have moved past since the last release."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while not self._text.startswith(literal, self._at):
            if self.ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            yield
        return True

    def take(self, literal: str) -> Reading[bool]:
        """Takes `literal` if it comes next."""
        if found := (yield from self.sees(literal)):
            self._take_to(self._at + len(literal))
        return found

    def take_run(self, characters: re.Pattern[str] = _SPACE) -> Reading[str]:
        """Takes all of a repeated character class, by default white space."""
        start = len(self._taken)
        while True:
            run = characters.match(self._text, self._at)
            assert run is not None
            self._take_to(run.end())
            if self._at < len(self._text) or self.ended:
                return "".join(self._taken[start:])
            yield

    def take_object(self) -> Reading[str]:
        """Takes a JSON object as far as its braces tell. Gives "" where it cannot be one."""
        if not (yield from self.sees("{")):
            return ""
        start, depth, in_string = len(self._taken), 0, False
        while True:
            yield from self.take_run(_WITHIN_STRING if in_string else _BETWEEN_STRINGS)
            character = self._text[self._at : self._at + 1]
            if not character or character not in ('"\\' if in_string else '"{}[]'):
                return ""
            self._take_to(self._at + 1)
            if character == "\\":
                _ = (yield from self.take('"')) or (yield from self.take("\\"))
            elif character == '"':
                in_string = not in_string
            elif (depth := depth + (1 if character in "{[" else -1)) == 0:
                return "".join(self._taken[start:]) if character == "}" else ""

    def pass_until(self, marker: str, out: Callable[[str], None]) -> Reading[bool]:
        """Sends text to `out` up to `marker` or the end, and says whether the marker is next.

        White space before either is taken rather than sent. Nothing may be unreleased beforehand.
        """
        while True:
            found = self._text.find(marker[0], self._at)
            end = len(self._text) if found < 0 else found
            if words := self._text[self._at : end].rstrip(" \t\n\r\f\v"):
                out(self.release() + words)
                self._at += len(words)
            self._take_to(end)
            if found < 0:
                if self.ended:
                    return False
                yield
            elif (yield from self.sees(marker)):
                return True
            else:
                out(self.release() + marker[0])
                self._at += 1

    def _take_to(self, end: int) -> None:
        if end > self._at:
            self._taken.append(self._text[self._at : end])
            self._at = end
