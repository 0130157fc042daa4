"""Turns arguments that are written like source code into JSON, as they arrive."""

import re
from collections.abc import Callable

from ggufleet_coordinator.json_text import quoted
from ggufleet_coordinator.tool_calls.cursor import Cursor, Reading, Sink
from ggufleet_coordinator.tool_calls.formats import LiteralArguments
from ggufleet_coordinator.tool_calls.json_reader import is_json

_MAX_DEPTH = 64
_BARE_KEY = re.compile(r"[^][{}(),:=\n]*")
_SCALAR = re.compile(r"[\w.+-]*", re.ASCII)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("ntrbf\\'\"/", "\n\t\r\b\f\\'\"/", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_AFTER_STRING = frozenset(",:)]}")


class LiteralReader:
    """Reads Python's literals and JSON's. Given a `quote` token, it reads Gemma's as well.

    Each method returns whether the text was well-formed. `out` gets the JSON made so far.
    """

    def __init__(self, cursor: Cursor, out: Sink, quote: str = "") -> None:
        self._cursor, self._out, self._quote = cursor, out, quote

    def arguments(self, syntax: LiteralArguments) -> Reading[bool]:
        if not (yield from self._cursor.take(syntax.opening)):
            return False
        return (yield from self._object(syntax.assign, syntax.closing, 1))

    def value(self, depth: int = 0) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.take_run()
        if depth > _MAX_DEPTH:
            return False
        if (yield from cursor.take("{")):
            return (yield from self._object(":", "}", depth + 1))
        if (yield from cursor.take("[")):
            return (yield from self._items("[]", "]", lambda: self.value(depth + 1)))
        if quote := (yield from self._take_quote()):
            return (yield from self._string(quote))
        word = yield from cursor.take_run(_SCALAR)
        self._out(word := _CONSTANTS.get(word, word))
        return is_json(word)

    def _object(self, assign: str, closing: str, depth: int) -> Reading[bool]:
        def member() -> Reading[bool]:
            if not (yield from self._key()) or not (
                yield from self._cursor.take_pattern((assign,))
            ):
                return False
            self._out(": ")
            return (yield from self.value(depth))

        return self._items("{}", closing, member)

    def _items(
        self, brackets: str, closing: str, item: Callable[[], Reading[bool]]
    ) -> Reading[bool]:
        """Reads items with commas between them, and allows one after the last."""
        cursor = self._cursor
        self._out(brackets[0])
        separator = ""
        while not (yield from cursor.try_pattern((closing,))):
            self._out(separator)
            yield from cursor.take_run()
            if not (yield from item()):
                return False
            if not (yield from cursor.try_pattern((",",))) and not (
                yield from cursor.sees_pattern((closing,))
            ):
                return False
            separator = ", "
        self._out(brackets[1])
        return True

    def _key(self) -> Reading[bool]:
        if quote := (yield from self._take_quote()):
            return (yield from self._string(quote))
        if key := (yield from self._cursor.take_run(_BARE_KEY)).strip():
            self._out(quoted(key))
        return bool(key)

    def _take_quote(self) -> Reading[str]:
        for quote in filter(None, (self._quote, '"', "'")):
            if (yield from self._cursor.take(quote)):
                return quote
        return ""

    def _string(self, quote: str) -> Reading[bool]:
        cursor, raw = self._cursor, quote == self._quote
        self._out('"')
        markers = (quote,) if raw else (quote, "\\")
        while marker := (yield from cursor.take_until(markers, self._text)):
            yield from cursor.take(marker)
            if marker == "\\":
                self._text((yield from self._escape()))
            elif raw or (yield from self._string_can_end()):
                self._out('"')
                return True
            else:  # LFM's templates leave the quotes within a string unescaped
                self._text(quote)
        return False

    def _string_can_end(self) -> Reading[bool]:
        following = yield from self._cursor.peek_past_space()
        return not following or following in _AFTER_STRING

    def _escape(self) -> Reading[str]:
        """What the escape after a backslash stands for. An unknown one stands for itself."""
        cursor = self._cursor
        start = cursor.mark()
        letter = yield from cursor.take_character()
        if letter in _ESCAPES:
            return _ESCAPES[letter]
        code = yield from self._hex(_HEX_DIGITS.get(letter, 0))
        if code is not None and 0xD800 <= code < 0xDC00 and (yield from cursor.take("\\u")):
            low = yield from self._hex(4)
            if low is not None and 0xDC00 <= low < 0xE000:
                return chr(0x10000 + (code - 0xD800 << 10) + low - 0xDC00)
        if code is not None and code <= 0x10FFFF and not 0xD800 <= code < 0xE000:
            return chr(code)
        cursor.rewind(start)
        return "\\"

    def _hex(self, count: int) -> Reading[int | None]:
        digits = ""
        for _ in range(count):
            digits += yield from self._cursor.take_character()
        return int(digits, 16) if re.fullmatch("[0-9a-fA-F]+", digits) else None

    def _text(self, text: str) -> None:
        self._out(quoted(text)[1:-1])


def json_of(literal: str) -> str | None:
    """The JSON for a whole value in JSON's or Python's syntax, or None if it is neither."""
    if is_json(literal):
        return literal.strip()
    cursor, pieces = Cursor(), list[str]()
    cursor.add(literal)
    cursor.ended = True
    try:
        next(LiteralReader(cursor, pieces.append).value())
    except StopIteration as done:
        if done.value and not cursor.rest().strip():
            return "".join(pieces)
    return None
