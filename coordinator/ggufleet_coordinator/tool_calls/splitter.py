"""Takes reasoning and calls out of a reply's text as it arrives, and leaves its content."""

from ggufleet_coordinator.text.reply import Sieve
from ggufleet_coordinator.tool_calls.call_reader import CallReader, ParsedCall
from ggufleet_coordinator.tool_calls.cursor import Cursor, Reading
from ggufleet_coordinator.tool_calls.fixed_text import words
from ggufleet_coordinator.tool_calls.formats import CallFormat
from ggufleet_coordinator.tool_calls.framing import Framing
from ggufleet_coordinator.tool_calls.parser_options import Mode, ParserOptions


class Splitter:
    """The text-level half of ReplyParser. Content goes on through `stops`.

    `thinking` says that the prompt has opened reasoning, and `may_think` that the reply may.
    """

    def __init__(
        self,
        framing: Framing,
        call_format: CallFormat | None,
        options: ParserOptions,
        stops: Sieve | None = None,
        *,
        thinking: bool = False,
        may_think: bool = True,
    ) -> None:
        self.thinking = thinking
        self.reasoning: list[str] = []
        self.calls: list[ParsedCall] = []
        self.stop: str | None = None
        self.marker_ends_reasoning = False
        """Whether a call's marker closes reasoning, if it comes as one token."""
        self.turn_ended = False
        """Set this before `held` if the model itself ended the reply."""
        self._framing, self._options, self._stops = framing, options, stops
        self._content = self._last_push = ""
        self._cursor = Cursor()
        self._call_reader = None
        if call_format and options.tools:
            self._call_reader = CallReader(
                *(self._cursor, call_format, options.tools, self.calls),
                streaming=options.stream_arguments,
                exact=options.mode is Mode.FORMAT,
            )
        self._marker = call_format.marker if call_format and options.tools else ""
        self._may_think = may_think and framing.reasoning is not None
        self._reading = self._read()

    def push(self, text: str) -> tuple[str, str | None]:
        """Returns the content that is now safe to send, and the stop string if one has come."""
        self._cursor.add(text)
        self._last_push = text
        next(self._reading)
        content, self._content = self._content, ""
        return content, self.stop

    def held(self) -> str:
        """Ends the text, and returns the content that was held back."""
        self._cursor.ended = True
        content, stop = self.push("")
        return content + self._stops.held() if self._stops and stop is None else content

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self.thinking or (self._may_think and not self._framing.message_start):
            yield from self._read_leading_reasoning()
        if self._call_reader or self._framing.frames:
            yield from self._read_answer()
        self._say(cursor.release())
        while True:
            self._say(cursor.rest())
            yield

    def _read_leading_reasoning(self) -> Reading[None]:
        assert self._framing.reasoning
        cursor, opening = self._cursor, self._framing.reasoning[0]
        if self._options.mode.exact and not self.thinking:
            # Text that only spells the opening is part of the format. The opening is a token.
            first = cursor.rest()
            cursor.add(first)
            if first != words(opening)[0]:
                return
        yield from cursor.take_run()
        if (yield from cursor.take(opening)) or self.thinking:
            yield from self._read_reasoning()

    def _read_reasoning(self) -> Reading[None]:
        """Reads from after the opening to the start of the answer."""
        assert self._framing.reasoning
        cursor, closing, out = self._cursor, self._framing.reasoning[1], self.reasoning.append
        self.thinking = True
        yield from cursor.take_run()
        cursor.release()
        markers = (closing, self._marker) if self._marker else (closing,)
        while (found := (yield from cursor.pass_until(markers, out))) not in (closing, ""):
            assert self._call_reader
            if self.marker_ends_reasoning and self._last_push.endswith(found):
                self.thinking = False
                cursor.release()
                return
            if self._options.mode is Mode.FREE and (yield from self._call_reader.sees_call()):
                found = yield from self._hold_reasoning(closing)
                break
            yield from cursor.take(found)
            out(cursor.release())
        yield from cursor.take(closing)
        self.thinking = not found
        if self._options.mode is not Mode.FREE:  # The grammar has not seen the rest of this token.
            out(cursor.rest().strip())
        if not self._options.mode.exact:
            yield from cursor.take_run()
        cursor.release()

    def _hold_reasoning(self, closing: str) -> Reading[str]:
        """A call within reasoning is only a thought, unless the turn ends with no `closing`."""
        assert self._call_reader
        held: list[str] = []
        found = yield from self._cursor.pass_until((closing,), held.append)
        text = "".join(held)
        if not found and self.turn_ended:
            again = Splitter(Framing(), self._call_reader.format, self._options)
            text = again.push(text)[0] + again.held()
            self.calls += again.calls
        self.reasoning.append(text)
        return found

    def _read_answer(self) -> Reading[None]:
        cursor, reader, marker = self._cursor, self._call_reader, self._marker
        frames = tuple(frame.lstrip() for frame in self._framing.frames)
        markers = (*frames, marker) if marker else frames
        # Bare calls, and in an exact mode all calls, begin only where a message or a call could.
        at_start = self._options.mode is Mode.REQUIRED or not self._options.continues
        while self.stop is None and (at_start or not self._options.mode.exact):
            yield from cursor.take_run()
            if self._options.padded:
                cursor.release()
            if at_start and (yield from self._take_reasoning_message()):
                yield from self._read_reasoning()
            elif frame := (yield from self._take_one_of(frames)):
                cursor.release()
                at_start = frame not in map(str.lstrip, self._framing.answer_openings)
            elif reader and (
                (marker and (yield from cursor.take(marker))) or (at_start and reader.format.bare)
            ):
                at_start = yield from self._read_calls(reader)
            elif self._options.mode.exact or not (yield from cursor.pass_until(markers, self._say)):
                return
            else:
                at_start = False

    def _take_reasoning_message(self) -> Reading[bool]:
        """Where a reply is a series of messages, any of them may be reasoning."""
        reasoning = self._framing.reasoning
        if not (reasoning and self._may_think and self._framing.message_start):
            return False
        return (yield from self._cursor.take(reasoning[0].lstrip()))

    def _take_one_of(self, literals: tuple[str, ...]) -> Reading[str]:
        for literal in literals:
            if (yield from self._cursor.take(literal)):
                return literal
        return ""

    def _read_calls(self, reader: CallReader) -> Reading[bool]:
        cursor = self._cursor
        if not (yield from reader.read()):
            self._say(cursor.release())
            return False
        yield from cursor.take_run()
        cursor.release()
        if not reader.format.section and not self._framing.message_start:
            yield from cursor.try_pattern(reader.format.separator)
        return True

    def _say(self, text: str) -> None:
        if text and self.stop is None:
            if self._stops:
                text, self.stop = self._stops.push(text)
            self._content += text
