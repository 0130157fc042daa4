"""Turns arguments that stand between tags into JSON, as they arrive."""

import re

from ggufleet_coordinator.json_text import quoted
from ggufleet_coordinator.tool_calls.cursor import Cursor, Reading, Sink
from ggufleet_coordinator.tool_calls.fixed_text import Pattern, first_word, literals, words
from ggufleet_coordinator.tool_calls.formats import TaggedArguments
from ggufleet_coordinator.tool_calls.literal_reader import json_of
from ggufleet_coordinator.tool_calls.parameters import Parameters

CDATA = ("<![CDATA[", "]]>")

_TYPE_BY_START = {'"': "string", "{": "object", "[": "array", "n": "null"}
_TYPE_BY_START |= dict.fromkeys("tf", "boolean")
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0+)?([eE]\+?\d+)?")


class TaggedReader:
    """Reads the arguments of one call, up to the format's `tail`. `out` gets the JSON."""

    def __init__(
        self,
        cursor: Cursor,
        out: Sink,
        tags: TaggedArguments,
        tail: Pattern,
        parameters: Parameters,
    ) -> None:
        self._cursor, self._out, self._tags, self._parameters = cursor, out, tags, parameters
        self._tail_tags = [word for text in literals(tail) for word in words(text) if len(word) > 1]

    def arguments(self) -> Reading[bool]:
        """Returns whether the text was well-formed."""
        cursor, tags = self._cursor, self._tags
        self._out("{")
        comma = ""
        while (yield from cursor.try_pattern((tags.separator if comma else "", tags.before_key))):
            start = cursor.mark()
            key_end = first_word((tags.before_string,))[:1]
            yield from cursor.take_until((key_end,), lambda _: None)
            key = cursor.since(start).strip()
            types = self._parameters.types_of(key)
            if (yield from cursor.try_pattern((tags.before_string,))):
                if tags.before_other != (tags.before_string,):
                    types = {"string"}
            elif (yield from cursor.take_pattern(tags.before_other)):
                types = types - {"string"}
            else:
                return False
            self._out(f"{comma}{quoted(key)}: ")
            if not (yield from self._value(_Value(types, self._out))):
                return False
            comma = ", "
        self._out("}")
        return True

    def _value(self, value: "_Value") -> Reading[bool]:
        """Of the white space around a value, only that which the template writes is dropped."""
        cursor, tags = self._cursor, self._tags
        yield from cursor.take(tags.before_string[len(tags.before_string.rstrip()) :])
        ends: tuple[str, ...] = (tags.after_value, tags.after_value.lstrip())
        if tags.cdata and (yield from cursor.take(CDATA[0])):
            ends = (CDATA[1] + tags.after_value, *ends)
        while end := (yield from cursor.take_until(ends, value.add)):
            yield from cursor.take(end)
            if (yield from self._value_can_end()):
                value.end()
                return True
            value.add(end)
        value.cut()
        return False

    def _value_can_end(self) -> Reading[bool]:
        """A closing tag is part of the value, as in code, unless markup or nothing follows it."""
        cursor, tags = self._cursor, self._tags
        for markup in (tags.separator + tags.before_key, *self._tail_tags):
            if (yield from cursor.sees_pattern((markup,))):
                return True
        return not (yield from cursor.peek_past_space())


class _Value:
    """One value's text. A string is passed on as it comes, and anything else once it is whole."""

    def __init__(self, types: set[str], out: Sink) -> None:
        self._types, self._out = types, out
        self._held: list[str] = []
        self._streaming = False

    def add(self, text: str) -> None:
        if self._streaming:
            self._out(quoted(text)[1:-1])
            return
        self._held.append(text)
        if self._types == {"string"} or (self._types == {"string", "null"} and self._is_not_null()):
            self._streaming = True
            self._out(quoted("".join(self._held))[:-1])

    def end(self) -> None:
        self._out('"' if self._streaming else self._typed("".join(self._held)))

    def cut(self) -> None:
        """The reply ended within the value, which is passed on as far as it goes."""
        if not self._streaming:
            self._out("".join(self._held))

    def _is_not_null(self) -> bool:
        """Pydantic writes an optional string as a string or null. It streams once it is no null."""
        text = "".join(self._held)
        return not ("null".startswith(text) or "None".startswith(text))

    def _typed(self, text: str) -> str:
        value = json_of(text)
        if value is None:
            return quoted(text)
        kind = _TYPE_BY_START.get(value[0], "number")
        if kind == "number" and "integer" in self._types and _WHOLE_NUMBER.fullmatch(value):
            kind = "integer"
        as_string = "string" in self._types and (kind == "string" or kind not in self._types)
        return quoted(text) if as_string else value
