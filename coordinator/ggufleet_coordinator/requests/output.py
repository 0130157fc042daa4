"""What a reply's tokens spell: its text, reasoning and tool calls, and where they end it."""

from collections.abc import Sequence
from typing import TypeAlias

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.grammar.constraint import Branch, Constraint
from ggufleet_coordinator.requests.context import current_request
from ggufleet_coordinator.requests.prepared import PreparedRequest
from ggufleet_coordinator.text.reply import ReplyText
from ggufleet_coordinator.tool_calls.constraint import ChatConstraint
from ggufleet_coordinator.tool_calls.reply_parser import ReplyParser

Reason: TypeAlias = api.FinishReason.ValueType


class ReplyOutput:
    """The output of one choice. It is a function of the tokens alone, so `replay` rebuilds it."""

    def __init__(self, request: PreparedRequest, choice: int) -> None:
        self.choice = choice
        self._text = _text_reader(request, choice)
        self.parser = self._text if isinstance(self._text, ReplyParser) else None
        self.constraint = _constraint(request, self.parser)
        """Under a grammar, the Generation asks this which tokens may come next."""
        options, tokenizer = request.options, request.text.tokenizer
        self._caller_stop_ids = frozenset(options.stop_ids)
        turn_ends = frozenset() if options.ignore_eos else tokenizer.end_of_turn_ids
        self._end_ids = turn_ends - self._text.stop_ids | self._caller_stop_ids
        self.stop_ids = self._end_ids | self._text.stop_ids
        """The tokens that end the reply, past which a worker need not run ahead."""
        self._plain = not (self.parser or self.constraint or options.stop)
        """Whether a token's id alone tells if it ends the reply."""
        self._unread_text = ""
        self._count = self._reasoning_end = 0
        self._request = request
        format = request.grammars.format
        self._schema = format.schema if format else None
        self._read_texts: list[str] = []
        """These are kept only under a schema, for `verify`."""

    @property
    def stop(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._text.stop

    @property
    def answer_start(self) -> int | None:
        """How many tokens came before the answer's first. None while reasoning is unclosed."""
        if self.parser and self.parser.thinking:
            return None
        framed = self.constraint.lead_length if isinstance(self.constraint, ChatConstraint) else 0
        return self._reasoning_end + framed

    def push(self, token: int) -> Reason | None:
        """Take the next token. Returns the finish reason if the token ends the reply."""
        if token in self._end_ids:
            stopped = token in self._caller_stop_ids
            return api.FINISH_REASON_STOP if stopped else api.FINISH_REASON_END_OF_TURN
        if self.parser:
            self._count += 1
            if self.parser.thinking:
                self._reasoning_end = self._count
        self._unread_text += self._text.push(token)
        if self._text.stop is not None:
            return api.FINISH_REASON_STOP
        if self.parser and self.parser.complete:
            return api.FINISH_REASON_END_OF_TURN
        if self.constraint and self.constraint.consume(token):
            return api.FINISH_REASON_END_OF_TURN
        return None

    def push_run(self, tokens: Sequence[int]) -> tuple[int, Reason | None]:
        """Take tokens up to any that ends the reply. Returns how many, and the finish reason."""
        if self._plain and self._end_ids.isdisjoint(tokens):
            self._unread_text += "".join(map(self._text.push, tokens))
        else:
            for count, token in enumerate(tokens, 1):
                if reason := self.push(token):
                    return count, reason
        return len(tokens), None

    def replay(self, tokens: Sequence[int]) -> bool:
        """Take tokens whose output the caller already has. Returns whether they end the reply."""
        if self.push_run(tokens)[1]:
            return True
        self.move_to(api.Reply())
        return False

    def finish(self, reason: Reason) -> Reason:
        """Release what was held back at the reply's end. Returns the reason, which may change."""
        if self.parser and reason == api.FINISH_REASON_END_OF_TURN:
            self.parser.end_turn()
        self._unread_text += self._text.flush()
        if reason == api.FINISH_REASON_END_OF_TURN and self.parser and self.parser.calls:
            return api.FINISH_REASON_TOOL_CALLS
        # A stop string may have been among the text that was held back.
        return reason if self._text.stop is None else api.FINISH_REASON_STOP

    async def verify(self, reason: Reason) -> None:
        """Raise SchemaViolationError if the finished reply breaks a keyword that no grammar held.

        Call this after the last `move_to`. A reply that was cut short says so by its reason.
        """
        check, rules = self._request.text.grammars.check, self._request.rules
        if reason == api.FINISH_REASON_END_OF_TURN and self._schema:
            await check(self._schema, "".join(self._read_texts), current_request.get().sharer)
        elif reason == api.FINISH_REASON_TOOL_CALLS and self.parser and rules:
            for call in self.parser.calls:
                if schema := rules.schemas.get(call.name):
                    await check(schema, "".join(call.pieces), current_request.get().sharer)

    def move_to(self, piece: api.Reply) -> None:
        """Hand over the text, reasoning and calls that have come since the last piece."""
        if self._schema:
            self._read_texts.append(self._unread_text)
        piece.text, self._unread_text = self._unread_text, ""
        if self.parser:
            piece.reasoning = self.parser.take_reasoning()
            for call in self.parser.take_calls():
                piece.tool_calls.add(
                    id=call.id, name=call.name, arguments=call.arguments, index=call.index
                )


def _text_reader(request: PreparedRequest, choice: int) -> ReplyText:
    """Returns a parser only where the reply can have markup, since plain text is read faster."""
    text, rules, stops = request.text, request.rules, list(request.options.stop)
    if rules is None:
        return ReplyText(text.tokenizer, stops, request.prompt, constrained=request.masked)
    if not (rules.parsing.tools or text.markup.framing.literals() or request.masked):
        return ReplyText(text.tokenizer, stops, request.prompt if rules.parsing.continues else ())
    return ReplyParser(
        text.markup, request.prompt, rules.parsing, stops, seed=request.seed, choice=choice
    )


def _constraint(request: PreparedRequest, parser: ReplyParser | None) -> Constraint | None:
    if not request.masked:
        return None
    calls, format = request.grammars
    if parser:
        return ChatConstraint(parser, calls, format, request.reasoning_budget)
    return Constraint([Branch(format)], request.text.tokenizer.size)
