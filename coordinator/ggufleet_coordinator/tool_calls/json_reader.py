"""Reads JSON as the model wrote it. A round trip through Python would change its numbers."""

import json
import re
from typing import NoReturn

from ggufleet_coordinator.tool_calls.cursor import Cursor, Reading, Sink

_BETWEEN_STRINGS = re.compile(r"[\w\s,:.+-]*", re.ASCII)
_WITHIN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_WORDS = re.compile(r"\w*")
_PUNCTUATION = re.compile(r"[\s,:]*")


def take_object(cursor: Cursor) -> Reading[str]:
    """Takes a JSON object. Returns "" if it is not valid, and stops as soon as it cannot be."""
    if not (yield from cursor.sees("{")):
        return ""
    start = cursor.mark()
    closed = yield from _Brackets(cursor, lambda _: None).take_valid()
    text = cursor.since(start)
    return text if closed and is_json(text) else ""


def stream_object(cursor: Cursor, out: Sink, end_marker: str, depth: int = 0) -> Reading[bool]:
    """Passes an object to `out` as it arrives, valid or not, and says whether it was closed.

    Once it cannot be JSON, it also ends at `end_marker`. `depth` counts brackets already open.
    """
    brackets = _Brackets(cursor, out, depth)
    return (yield from brackets.take_valid()) or (yield from brackets.take_broken(end_marker))


class _Brackets:
    """Follows the brackets and strings of one value to its end."""

    def __init__(self, cursor: Cursor, out: Sink, depth: int = 0) -> None:
        self._cursor, self._out, self._depth = cursor, out, depth
        self._in_string = False

    def take_valid(self) -> Reading[bool]:
        """Stops at the closing bracket, or with False at a character that JSON does not allow."""
        while True:
            run = _WITHIN_STRING if self._in_string else _BETWEEN_STRINGS
            yield from self._cursor.take_run(run, self._out)
            character = yield from self._cursor.peek()
            if not character or character not in ('"\\' if self._in_string else '"{}[]'):
                return False
            if (yield from self._step()):
                return True

    def take_broken(self, end_marker: str) -> Reading[bool]:
        """Stops at the closing bracket, or with False at `end_marker` or the end."""
        while (yield from self._cursor.peek()):
            if end_marker and (yield from self._cursor.sees_pattern((end_marker,))):
                return False
            if not (yield from self._cursor.take_run(out=self._out)):
                if (yield from self._step()):
                    return True
                yield from self._cursor.take_run(_WORDS, self._out)
        return False

    def _step(self) -> Reading[bool]:
        """Takes one character or escape, and says whether it closes the value."""
        character = yield from self._cursor.take_character()
        self._out(character)
        if character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            if character == "\\" and (yield from self._cursor.peek()) in ('"', "\\"):
                self._out((yield from self._cursor.take_character()))
        elif character in "{[":
            self._depth += 1
        elif character in "}]":
            self._depth -= 1
            return self._depth == 0
        return False


def members(text: str) -> dict[str, str]:
    """The text of each value of a valid JSON object, by key."""
    found = {}
    start = _after_punctuation(text, 1)
    while text[start] != "}":
        key, end = _DECODER.raw_decode(text, start)
        start = _after_punctuation(text, end)
        _, end = _DECODER.raw_decode(text, start)
        found[key] = text[start:end]
        start = _after_punctuation(text, end)
    return found


def is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _after_punctuation(text: str, start: int) -> int:
    punctuation = _PUNCTUATION.match(text, start)
    assert punctuation is not None
    return punctuation.end()


def _not_json(word: str) -> NoReturn:
    raise ValueError(word)


# Python reads NaN and Infinity, which JSON lacks, and refuses a long integer, which JSON allows.
_DECODER = json.JSONDecoder(parse_constant=_not_json, parse_int=float)
