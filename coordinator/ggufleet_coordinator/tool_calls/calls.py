"""Reads calls of tools out of a reply, in each style."""

import json
import re
from collections.abc import Collection
from typing import NoReturn

from ggufleet_coordinator.tool_calls.cursor import Cursor, Reading
from ggufleet_coordinator.tool_calls.styles import ARGS, CALL_ID, TOOL_CALL_END, Syntax

Call = tuple[str, str]
"""A tool's name, and its arguments as the model wrote them."""

_NAME = re.compile(r"[\w.-]*", re.ASCII)
_PUNCTUATION = re.compile(r"[\s,:]*")


def read_calls(cursor: Cursor, syntax: Syntax, names: Collection[str]) -> Reading[list[Call]]:
    """Takes what follows an opening marker. Gives no calls unless all of it is valid."""
    yield from cursor.take_run()
    if syntax is Syntax.MISTRAL_LIST:
        return (yield from _list(cursor, names))
    if syntax is Syntax.MISTRAL_ARGS:
        return (yield from _name_and_arguments(cursor, names))
    calls = _call_in((yield from cursor.take_object()), names)
    if calls and syntax is Syntax.HERMES and not (yield from _next_is(cursor, TOOL_CALL_END)):
        return []
    return calls


def _list(cursor: Cursor, names: Collection[str]) -> Reading[list[Call]]:
    calls: list[Call] = []
    while (yield from _next_is(cursor, "," if calls else "[")):
        yield from cursor.take_run()
        if not (call := _call_in((yield from cursor.take_object()), names)):
            return []
        calls += call
    return calls if calls and (yield from cursor.take("]")) else []


def _name_and_arguments(cursor: Cursor, names: Collection[str]) -> Reading[list[Call]]:
    name = yield from cursor.take_run(_NAME)
    if (yield from _next_is(cursor, CALL_ID)):
        yield from cursor.take_run()
        yield from cursor.take_run(_NAME)
    if name not in names or not (yield from _next_is(cursor, ARGS)):
        return []
    yield from cursor.take_run()
    arguments = yield from cursor.take_object()
    return [] if _parse(arguments) is None else [(name, arguments)]


def _next_is(cursor: Cursor, literal: str) -> Reading[bool]:
    yield from cursor.take_run()
    return (yield from cursor.take(literal))


def _call_in(text: str, names: Collection[str]) -> list[Call]:
    """The call that a JSON object makes, if it makes one and says nothing else."""
    if _parse(text) is None:
        return []
    members = _members(text)
    name = _DECODER.decode(members.pop("name", "null"))
    arguments = members.pop("arguments" if "arguments" in members else "parameters", "{}")
    valid = isinstance(name, str) and name in names and arguments.startswith("{")
    return [(name, arguments)] if valid and members.keys() <= {"id", "type"} else []


def _members(text: str) -> dict[str, str]:
    """The values of a valid object as they are written, since a round trip would change numbers."""
    members = {}
    start = _after_punctuation(text, 1)
    while text[start] != "}":
        key, end = _DECODER.raw_decode(text, start)
        start = _after_punctuation(text, end)
        _, end = _DECODER.raw_decode(text, start)
        members[key] = text[start:end]
        start = _after_punctuation(text, end)
    return members


def _after_punctuation(text: str, start: int) -> int:
    punctuation = _PUNCTUATION.match(text, start)
    assert punctuation is not None
    return punctuation.end()


def _parse(text: str) -> object:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None


def _not_json(word: str) -> NoReturn:
    raise ValueError(word)


# Python reads NaN and Infinity, which JSON lacks, and refuses a long integer, which JSON allows.
_DECODER = json.JSONDecoder(parse_constant=_not_json, parse_int=float)
