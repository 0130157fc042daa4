"""Reads text that arrives in pieces, for a parser written as generators that yield for more."""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from ggufleet_coordinator.tool_calls.fixed_text import OneOf, Pattern, Slot, literals, words

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A parser that yields whenever it needs more text, and returns a T."""
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*", re.ASCII)
_SPACE_CHARACTERS = " \t\n\r\f\v"
_SLOT = re.compile(r"[\w.-]*", re.ASCII)


class Cursor:
    """A place in the text. No result depends on how the text was cut into pieces.

    The text that the cursor has moved past is kept as *taken* until `release`, so that what turns
    out to be no markup can still be passed on as content.
    """

    def __init__(self) -> None:
        self.ended = False
        """Set this when no more text will come."""
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def rest(self) -> str:
        """Moves past all the text that has arrived, and returns it."""
        text, self._text, self._at = self._text[self._at :], "", 0
        return text

    def release(self) -> str:
        """Returns and forgets the taken text."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def mark(self) -> int:
        """The present place, for `since` and `rewind`. It is valid until the next `release`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._taken[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def peek_past_space(self) -> Reading[str]:
        """The next character that is not white space, or "" at the end."""
        start = self.mark()
        yield from self.take_run()
        following = yield from self.peek()
        self.rewind(start)
        return following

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

    def take_character(self) -> Reading[str]:
        character = yield from self.peek()
        self._take_to(self._at + len(character))
        return character

    def take_run(
        self, characters: re.Pattern[str] = _SPACE, out: Sink | None = None
    ) -> Reading[str]:
        """Takes all of a repeated character class, by default white space.

        `out` gets the run in pieces, as they arrive.
        """
        start = self.mark()
        while True:
            run = characters.match(self._text, self._at)
            assert run is not None
            self._take_to(run.end())
            if out and run[0]:
                out(run[0])
            if self._at < len(self._text) or self.ended:
                return self.since(start)
            yield

    def take_pattern(self, pattern: Pattern, slots: dict[Slot, str] | None = None) -> Reading[bool]:
        """Takes as much of `pattern` as matches, and says whether that was all of it.

        `slots` gets the words that fill its slots.
        """
        for piece in pattern:
            if isinstance(piece, str):
                for word in words(piece):
                    yield from self.take_run()
                    if not (yield from self.take(word)):
                        return False
            elif isinstance(piece, OneOf):
                for option in piece.options:
                    if (yield from self.try_pattern(option, slots)):
                        break
                else:
                    return False
            else:
                yield from self.take_run()
                word = yield from self.take_run(_SLOT)
                if slots is not None:
                    slots[piece] = word
        return True

    def try_pattern(self, pattern: Pattern, slots: dict[Slot, str] | None = None) -> Reading[bool]:
        """Takes all of `pattern`, or nothing."""
        start = self.mark()
        if not (matched := (yield from self.take_pattern(pattern, slots))):
            self.rewind(start)
        return matched

    def sees_pattern(self, pattern: Pattern) -> Reading[bool]:
        start = self.mark()
        matched = yield from self.take_pattern(pattern)
        self.rewind(start)
        return matched

    def take_remains(self, pattern: Pattern) -> Reading[None]:
        """Takes those of a pattern's atoms that the model wrote, the start of a cut one too."""
        for word in (word for text in literals(pattern) for word in words(text)):
            if not (yield from self.try_pattern((word,))) and self.ended:
                rest = self._text[self._at :].lstrip()
                self._take_to(len(self._text) if word.startswith(rest) else self._at)

    def take_until(self, markers: tuple[str, ...], out: Sink) -> Reading[str]:
        """Takes text up to one of `markers`, and returns which, or "" at the end.

        `out` gets the text in pieces, as they arrive.
        """
        while True:
            yield from self.take_run(_none_of(markers), out)
            for marker in markers:
                if (yield from self.sees(marker)):
                    return marker
            if not (character := (yield from self.take_character())):
                return ""
            out(character)

    def pass_until(self, markers: tuple[str, ...], out: Sink) -> Reading[str]:
        """As `take_until`, but what goes to `out` is released, along with any text taken before.

        White space before a marker or the end stays taken, since it may belong to markup.
        """
        plain = _none_of(markers)
        while True:
            run = plain.match(self._text, self._at)
            assert run is not None
            if text := run[0].rstrip(_SPACE_CHARACTERS):
                out(self.release() + text)
                self._at += len(text)
            self._take_to(run.end())
            if self._at == len(self._text):
                if self.ended:
                    return ""
                yield
                continue
            for marker in markers:
                if (yield from self.sees(marker)):
                    return marker
            out(self.release() + self._text[self._at])
            self._at += 1

    def _take_to(self, end: int) -> None:
        if end > self._at:
            self._taken.append(self._text[self._at : end])
            self._at = end


@lru_cache(maxsize=1024)
def _none_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    """A pattern for a run of characters with which none of the markers begins."""
    starts = "".join(re.escape(marker[0]) for marker in markers)
    return re.compile(f"[^{starts}]*" if starts else r"(?s:.*)")
