"""Splits the assistant's turn into reasoning, content and calls of tools as its tokens arrive."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ggufleet_coordinator.text.reply import ReplyText
from ggufleet_coordinator.tool_calls.call_reader import ParsedCall
from ggufleet_coordinator.tool_calls.ids import short_id
from ggufleet_coordinator.tool_calls.markup import Markup
from ggufleet_coordinator.tool_calls.parser_options import Mode, ParserOptions
from ggufleet_coordinator.tool_calls.splitter import Splitter


@dataclass(frozen=True)
class CallDelta:
    """A call, or the next piece of one. Only its first piece has an id and a name."""

    index: int
    id: str
    name: str
    arguments: str


class ReplyParser(ReplyText):
    """A chat's ReplyText: `push` and `flush` return its content, in which alone stops are sought.

    Markup that makes no call of one of the tools is content. White space next to reasoning and
    calls belongs to them, unless a grammar has chosen it.
    """

    def __init__(
        self,
        markup: Markup,
        prompt: Sequence[int],
        options: ParserOptions,
        stops: Sequence[str] = (),
        *,
        seed: int = 0,
        choice: int = 0,
    ) -> None:
        continued = prompt if options.continues else ()
        super().__init__(markup.tokenizer, stops, continued, constrained=options.mode.exact)
        self.markup, self.options, self.prompt = markup, options, prompt
        framing = markup.framing
        opened = closed = False
        if framing.reasoning:
            opened = markup.prompt_ends_with(prompt, framing.reasoning[0])
            closed = markup.prompt_ends_with(prompt, framing.reasoning[1])
        # Where reasoning is a message, its closing marker ends the user's message too.
        may_think = not (options.continues or (closed and not framing.message_start))
        self.reasoning_start_ids = markup.reasoning_start_ids if may_think and not opened else ()
        """The tokens with which the reply may open reasoning under a grammar, if it may."""
        if options.mode.exact and not self.reasoning_start_ids:
            may_think = False
        self._splitter = Splitter(
            framing, markup.call_format, options, self._sieve, thinking=opened, may_think=may_think
        )
        calls = bool(options.tools and markup.call_format)
        if calls or opened or framing.frames or (may_think and framing.reasoning):
            self._sieve = self._splitter
        self._token_bytes = markup.token_bytes_with_calls if calls else markup.token_bytes
        self.call_ends_reasoning_id = None
        """Under a grammar a turn cannot end within reasoning, so this token ends that instead."""
        if calls and options.mode in (Mode.STRICT, Mode.FORMAT):
            self.call_ends_reasoning_id = markup.call_marker_id
            self._splitter.marker_ends_reasoning = markup.call_marker_id is not None
        self._seed, self._choice = seed, choice
        self._calls_taken = self._pieces_taken = 0

    @property
    def thinking(self) -> bool:
        """Whether the next token is reasoning."""
        return self._splitter.thinking

    @property
    def calls(self) -> list[ParsedCall]:
        """The calls so far. With streamed arguments, the last may be unfinished."""
        return self._splitter.calls[: 1 if self.options.single_call else None]

    @property
    def complete(self) -> bool:
        """Whether the reply has made the one call that it may."""
        calls = self._splitter.calls
        return self.options.single_call and len(calls) > 0 and calls[0].ended

    def end_turn(self) -> None:
        """Call this before `flush` if the model ended the reply, rather than a limit."""
        self._splitter.turn_ended = True

    def flush(self) -> str:
        """Returns the content that was held back. It may add reasoning, calls and a `stop`."""
        text = super().flush()
        self.stop = self.stop or self._splitter.stop
        return text

    def take_reasoning(self) -> str:
        """Returns the reasoning that has come since this was last called."""
        text = "".join(self._splitter.reasoning)
        self._splitter.reasoning.clear()
        return text

    def take_calls(self) -> list[CallDelta]:
        """Returns what the calls have gained since this was last called."""
        deltas, calls = [], self.calls
        if self._calls_taken:
            last = calls[self._calls_taken - 1]
            if more := "".join(last.pieces[self._pieces_taken :]):
                deltas.append(CallDelta(self._calls_taken - 1, "", "", more))
        for index, call in enumerate(calls[self._calls_taken :], self._calls_taken):
            id_ = short_id(f"{self._id_salt} {index}")
            deltas.append(CallDelta(index, id_, call.name, "".join(call.pieces)))
        if calls:
            self._calls_taken, self._pieces_taken = len(calls), len(calls[-1].pieces)
        return deltas

    @cached_property
    def _id_salt(self) -> str:
        """The prompt is part of it, so that one seed gives other ids in each turn."""
        return f"{self._seed} {self._choice}{hashlib.sha256(array('I', self.prompt)).hexdigest()}"
