"""Takes reasoning and calls out of a reply's text as it arrives, and leaves its content."""

from collections.abc import Collection

from ggufleet_coordinator.text.reply import Sieve
from ggufleet_coordinator.tool_calls.calls import Call, read_calls
from ggufleet_coordinator.tool_calls.cursor import Cursor, Reading
from ggufleet_coordinator.tool_calls.styles import Syntax


class Splitter:
    """The sieve of a TurnParser, which has the contract. Content goes on through `stops`."""

    def __init__(
        self,
        tags: tuple[str, str] | None,
        syntax: Syntax | None,
        tools: Collection[str],
        stops: Sieve | None,
        *,
        thinking: bool,
        constrained: bool,
    ) -> None:
        self.thinking = thinking
        self.reasoning: list[str] = []
        self.calls: list[Call] = []
        self.stop: str | None = None
        self._tools, self._stops, self._constrained = tools, stops, constrained
        self._content = ""
        self._cursor = Cursor()
        self._reading = self._read(tags, syntax)

    def push(self, text: str) -> tuple[str, str | None]:
        self._cursor.add(text)
        next(self._reading)
        content, self._content = self._content, ""
        return content, self.stop

    def held(self) -> str:
        """Ends the text, and returns the content that was held back."""
        self._cursor.ended = True
        content, stop = self.push("")
        return content + self._stops.held() if self._stops and stop is None else content

    def _read(self, tags: tuple[str, str] | None, syntax: Syntax | None) -> Reading[None]:
        cursor = self._cursor
        if tags:
            yield from self._read_reasoning(*tags)
        if syntax:
            yield from self._read_answer(syntax)
        self._say(cursor.release())
        while True:
            self._say(cursor.rest())
            yield

    def _read_reasoning(self, opening: str, closing: str) -> Reading[None]:
        cursor = self._cursor
        if self._constrained and not self.thinking:
            first = cursor.rest()
            if first != opening:
                cursor.add(first)
                return
        else:
            yield from cursor.take_run()
            if not (yield from cursor.take(opening)) and not self.thinking:
                return
        self.thinking = True
        yield from cursor.take_run()
        cursor.release()
        closed = yield from cursor.pass_until(closing, self.reasoning.append)
        yield from cursor.take(closing)
        self.thinking = not closed
        if self._constrained:  # the grammar has not seen the rest of this token
            self.reasoning.append(cursor.rest().strip())
        else:
            yield from cursor.take_run()
        cursor.release()

    def _read_answer(self, syntax: Syntax) -> Reading[None]:
        cursor, opening = self._cursor, syntax.value[0]
        called = True  # or at the start: where Llama needs no marker
        while self.stop is None:
            yield from cursor.take_run()
            if not (yield from cursor.take(opening)) and not (called and syntax is Syntax.LLAMA):
                if (yield from cursor.pass_until(opening, self._say)):
                    continue
                return
            calls = yield from read_calls(cursor, syntax, self._tools)
            if called := bool(calls):
                cursor.release()
                self.calls += calls
                yield from cursor.take_run()
                cursor.release()
                if syntax is Syntax.LLAMA:
                    yield from cursor.take(";")
            else:
                self._say(cursor.release())

    def _say(self, text: str) -> None:
        if text and self.stop is None:
            if self._stops:
                text, self.stop = self._stops.push(text)
            self._content += text
