"""Reads the calls that follow a marker, in any CallFormat."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from ggufleet_coordinator.tool_calls import json_reader
from ggufleet_coordinator.tool_calls.cursor import Cursor, Reading
from ggufleet_coordinator.tool_calls.fixed_text import OneOf, Pattern, Slot, first_word
from ggufleet_coordinator.tool_calls.formats import (
    CallFormat,
    JsonEnvelope,
    LiteralArguments,
    TaggedArguments,
)
from ggufleet_coordinator.tool_calls.literal_reader import LiteralReader
from ggufleet_coordinator.tool_calls.parameters import Parameters
from ggufleet_coordinator.tool_calls.tagged_reader import TaggedReader


@dataclass
class ParsedCall:
    name: str
    pieces: list[str] = field(default_factory=list)
    """The arguments so far, as JSON text."""
    ended: bool = False


class CallReader:
    """Appends the calls that it reads to `calls`, and releases their text from the cursor.

    Text that makes no call stays taken, for the caller to pass on as content.

    With `streaming`, a call is appended when its arguments begin, and grows. It cannot be taken
    back, so if it goes wrong it ends with the arguments as written. Otherwise only whole and valid
    calls are appended. `exact` says that a grammar holds calls to the format's own spelling.
    """

    def __init__(
        self,
        cursor: Cursor,
        call_format: CallFormat,
        tools: Mapping[str, Parameters],
        calls: list[ParsedCall],
        *,
        streaming: bool,
        exact: bool,
    ) -> None:
        self.format = call_format
        self._cursor, self._tools, self._calls = cursor, tools, calls
        self._streaming, self._exact = streaming, exact
        self._pending: list[ParsedCall] = []

    def read(self) -> Reading[bool]:
        """Reads one call, or one section of calls, and says whether that went well."""
        cursor, format = self._cursor, self.format
        self._pending.clear()
        if not (yield from cursor.take_pattern(format.opening)):
            return False
        while True:
            if not (yield from self._read_call()):
                return False
            # A call in a list has no tail of its own, and is whole only when the list is.
            if format.tail or not format.closing or self._streaming:
                self._commit()
            if not format.section or not (yield from self._take_separator()):
                break
        if self._pending:
            if not (yield from cursor.take_pattern(format.closing)):
                return False
        elif not (yield from cursor.try_pattern(format.closing)):
            yield from cursor.take_remains(format.closing)
        self._commit()
        return True

    def sees_call(self) -> Reading[bool]:
        """Whether the marker and the start of a call come next."""
        cursor, format = self._cursor, self.format
        start = cursor.mark()
        found = yield from cursor.take_pattern((format.marker, *format.opening))
        if found and isinstance(format.arguments, JsonEnvelope):
            found = yield from cursor.take_pattern((*format.head, '{"'))
        elif found:
            found = bool((yield from self._take_name(format.head)))
        cursor.rewind(start)
        return found

    def _commit(self) -> None:
        self._calls += self._pending
        self._pending.clear()
        self._cursor.release()

    def _take_separator(self) -> Reading[bool]:
        """Takes the separator if another call of the section follows it."""
        format = self.format
        start = (*format.separator, first_word(format.before_arguments))
        if first_word(format.separator):
            start = format.separator
        if not (yield from self._cursor.sees_pattern(start)):
            return False
        return (yield from self._cursor.take_pattern(format.separator))

    def _read_call(self) -> Reading[bool]:
        cursor, format = self._cursor, self.format
        start = cursor.mark()
        enveloped = isinstance(format.arguments, JsonEnvelope)
        if enveloped and not (self._streaming or self._exact):
            return (yield from self._read_envelope())
        name = yield from self._take_name(format.before_arguments)
        if not name or not (yield from self._sees_arguments()):
            if not enveloped or self._exact:
                return False
            cursor.rewind(start)  # The envelope's members may be in another order.
            return (yield from self._read_envelope())
        call = ParsedCall(name)
        if self._streaming:
            self._calls.append(call)
        well_formed = yield from self._read_arguments(call)
        if self._streaming:
            if not (yield from cursor.try_pattern(format.tail)):
                yield from cursor.take_remains(format.tail)
        elif well_formed and (yield from cursor.take_pattern(format.tail)):
            self._pending.append(call)
        else:
            return False
        call.ended = True
        return True

    def _take_name(self, pattern: Pattern) -> Reading[str]:
        """Takes a pattern, and returns the name in it if that is a tool's."""
        slots: dict[Slot, str] = {}
        matched = yield from self._cursor.take_pattern(pattern, slots)
        return slots[Slot.NAME] if matched and slots.get(Slot.NAME) in self._tools else ""

    def _sees_arguments(self) -> Reading[bool]:
        syntax = self.format.arguments
        if isinstance(syntax, TaggedArguments):
            following = OneOf(((syntax.before_key,), (first_word(self.format.tail),)))
            return (yield from self._cursor.sees_pattern((following,)))
        yield from self._cursor.take_run()
        opening = syntax.opening if isinstance(syntax, LiteralArguments) else "{"
        return (yield from self._cursor.sees(opening))

    def _read_arguments(self, call: ParsedCall) -> Reading[bool]:
        cursor, syntax, out = self._cursor, self.format.arguments, call.pieces.append
        tail = self.format.tail
        if isinstance(syntax, TaggedArguments):
            reader = TaggedReader(cursor, out, syntax, tail, self._tools[call.name])
            return (yield from reader.arguments())
        end_marker = first_word((*tail, *self.format.closing))
        if isinstance(syntax, LiteralArguments):
            well_formed = yield from LiteralReader(cursor, out, syntax.quote).arguments(syntax)
            if self._streaming and not well_formed:
                yield from cursor.take_until((end_marker,) if end_marker else (), out)
            return well_formed
        if self._streaming:
            closed = yield from json_reader.stream_object(cursor, out, end_marker)
        else:
            out(text := (yield from json_reader.take_object(cursor)))
            closed = bool(text)
        if closed and isinstance(syntax, JsonEnvelope):
            return (yield from json_reader.stream_object(cursor, lambda _: None, end_marker, 1))
        return closed

    def _read_envelope(self) -> Reading[bool]:
        """Reads a whole call whose JSON object has the name and the arguments, in any order."""
        cursor, format = self._cursor, self.format
        envelope = format.arguments
        assert isinstance(envelope, JsonEnvelope)
        if not (yield from cursor.take_pattern(format.head)):
            return False
        yield from cursor.take_run()
        if not (text := (yield from json_reader.take_object(cursor))):
            return False
        members = json_reader.members(text)
        name = members.pop(envelope.name_key, "")
        name = json.loads(name) if name.startswith('"') else ""
        keys = ("arguments", "parameters", envelope.arguments_key)
        arguments = next((members.pop(key) for key in keys if key in members), "{}")
        if name not in self._tools or not arguments.startswith("{"):
            return False
        if members.keys() - {"id", "type"} - envelope.other_keys:
            return False
        if not (yield from cursor.take_pattern(format.tail)):
            return False
        self._pending.append(ParsedCall(name, [arguments], ended=True))
        return True
