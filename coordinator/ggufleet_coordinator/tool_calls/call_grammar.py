"""The grammar of an answer that calls tools, from the model's CallFormat and Framing."""

from collections.abc import Mapping

from ggufleet_coordinator.json_text import quoted
from ggufleet_coordinator.tool_calls.argument_grammar import arguments_grammar
from ggufleet_coordinator.tool_calls.fixed_text import Slot, first_word
from ggufleet_coordinator.tool_calls.formats import JsonEnvelope
from ggufleet_coordinator.tool_calls.lark_writer import ANY_TEXT, LarkWriter, either, without
from ggufleet_coordinator.tool_calls.markup import Markup
from ggufleet_coordinator.tool_calls.parameters import Node
from ggufleet_coordinator.tool_calls.parser_options import Mode, ParserOptions

_SPACE = r"/[ \n]{1,2}/?"


def call_grammar(markup: Markup, schemas: Mapping[str, Node], options: ParserOptions) -> str:
    """Lark for an answer of calls or, in Mode.STRICT, for any text that calls may follow.

    `schemas` has an object schema for the arguments of each tool that may be called.
    """
    grammar = _CallGrammar(markup, schemas, options)
    if options.mode is Mode.STRICT:
        return grammar.text_then_calls(options.continues)
    return grammar.calls()


class _CallGrammar:
    def __init__(self, markup: Markup, schemas: Mapping[str, Node], options: ParserOptions) -> None:
        assert markup.call_format
        self._format = format = markup.call_format
        self._framing, self._names = markup.framing, list(schemas)
        self._lark = lark = LarkWriter(markup.tokenizer)

        after = format.arguments.after if isinstance(format.arguments, JsonEnvelope) else ()
        tools = [
            f"{lark.pattern(format.before_arguments, quoted(name))} "
            + arguments_grammar(lark, format.arguments, schema)
            for name, schema in schemas.items()
        ]
        call = lark.rule(f"{either(tools)} {lark.pattern(after + format.tail)}")
        marker = lark.literal(format.marker)
        if marker and format.bare:
            marker = f"({marker})?"
        more = ""
        if format.several and not options.single_call:
            more = f"({lark.pattern(format.separator)} {'' if format.section else marker} {call})*"
        self._after_marker = lark.rule(
            f"{lark.pattern(format.opening)} {call} {more} {lark.pattern(format.closing)}"
        )
        # Beside a format that cannot begin with white space, white space would decide for a call.
        decisive = options.mode is Mode.FORMAT and not (options.padded or markup.framing.frames)
        self._calls = f"{'' if decisive else _SPACE} {marker} {self._after_marker}"

    def calls(self) -> str:
        return self._lark.grammar(self._calls)

    def text_then_calls(self, continues: bool) -> str:
        answer = self._framed_answer if self._framing.answer_openings else self._plain_answer
        return self._lark.grammar(answer(continues))

    def _plain_answer(self, continues: bool) -> str:
        """Free text holds nothing that the parser would take for the start of a call."""
        lark, marker, text = self._lark, self._format.marker, ANY_TEXT
        answers = []
        if self._format.bare and not continues:
            text = f"({text} & ~(/[ \\t-\\r]*/ {either(map(quoted, self._bare_starts()))} {text}))"
            answers.append(self._calls)
        if marker:
            answers.append(f"{lark.text_before(text, marker)} {self._after_marker}")
            text = f"{text} & {without([marker])}"
        return " | ".join([*answers, lark.rule(text, "TEXT")])

    def _bare_starts(self) -> list[str]:
        start = self._format.opening + self._format.before_arguments
        return self._names if start[0] is Slot.NAME else [first_word(start)]

    def _framed_answer(self, continues: bool) -> str:
        """Text stands between an opening and a closing, and calls stand outside them."""
        lark, framing = self._lark, self._framing
        markers = [frame.strip() for frame in (*framing.frames, self._format.marker) if frame]
        text = lark.rule(f"{ANY_TEXT} & {without(markers)}", "TEXT")
        message, inside = lark.new_name(), lark.new_name()
        openings = either(map(lark.literal, framing.answer_openings))
        lark.define(message, f"{self._calls} | {openings} {inside}")
        following = [f"{lark.literal(framing.message_start)} {message}"]
        following += [lark.literal(framing.ending)] if framing.ending else []
        closed = lark.text_before(text, framing.answer_closing)
        lark.define(inside, f"{text} | {closed} {either(following)}?")
        return inside if continues else message
