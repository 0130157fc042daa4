"""The styles in which models write calls of tools, and the grammar that forces such a call."""

import enum
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ggufleet.errors import RequestError
from ggufleet_coordinator.text.tokenizer import Tokenizer

PYTHON_TAG = "<|python_tag|>"
TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
ID_LENGTH = 9  # letters and digits; Mistral's templates refuse any other id

# Spaced as templates write arguments, which also leaves a model no way to pad them without end.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Syntax(enum.Enum):
    """Each value is the markers that such a call may hold, the one that opens it first."""

    LLAMA = (PYTHON_TAG,)  # {"name": "f", "parameters": {}}, with or without the tag
    HERMES = (TOOL_CALL, TOOL_CALL_END)  # <tool_call>{"name": "f", "arguments": {}}</tool_call>
    MISTRAL_LIST = (TOOL_CALLS,)  # [TOOL_CALLS][{"name": "f", "arguments": {}}]
    MISTRAL_ARGS = (TOOL_CALLS, CALL_ID, ARGS)  # [TOOL_CALLS]f[ARGS]{}


_PROBE_CALLS = {
    Syntax.HERMES: r'<tool_call>\s*\{"name": ?"probe_call", ?"arguments"',
    Syntax.MISTRAL_LIST: r'\[TOOL_CALLS\] ?\[\{"name": ?"probe_call", ?"arguments"',
    Syntax.MISTRAL_ARGS: r"\[TOOL_CALLS\]probe_call(\[CALL_ID\]\w+)?\[ARGS\]",
    Syntax.LLAMA: r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe_call", "parameters"',
}

Layout = Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]
"""The text that a template makes of messages and tools, or "" if it refuses them."""


@dataclass(frozen=True)
class CallStyle:
    """How one model writes calls."""

    syntax: Syntax
    several: bool  # whether its template takes back a turn with more than one
    marker_ids: Mapping[str, int]  # of the markers that are single tokens

    def grammar(self, schemas: Mapping[str, Mapping[str, Any]], *, single: bool = False) -> str:
        """llguidance's Lark for an answer that is nothing but calls: one, or one or more.

        `schemas` has the JSON Schema of the arguments by the name of each tool that may be called.
        An empty schema stands for no arguments.
        """
        if not schemas:
            raise RequestError("a call is required but there are no tools: send some")
        calls = [
            f"{self._before_arguments(name)} %json {json.dumps(_arguments_schema(name, schema))}"
            for name, schema in schemas.items()
        ]
        return "\n".join(
            [
                f"start: SPACE? {self._answer(several=self.several and not single)}",
                "tool: " + "\n    | ".join(calls),
                r"SPACE: /[ \n]{1,2}/",
                f"ID: /[a-zA-Z0-9]{{{ID_LENGTH}}}/",
            ]
        )

    def _answer(self, several: bool) -> str:
        """All that stands around `tool`, the rule for a name and its arguments."""
        opening = self._marker(self.syntax.value[0])
        head = tail = ""
        match self.syntax:
            case Syntax.LLAMA:
                head = f"{opening}?" if PYTHON_TAG in self.marker_ids else ""
                call, separator = 'tool "}"', '"; "'
            case Syntax.HERMES:
                call = rf'{opening} "\n" tool "}}\n" {self._marker(TOOL_CALL_END)}'
                separator = r'"\n"'
            case Syntax.MISTRAL_LIST:
                head, tail = f'{opening} " "? "["', '"]"'
                call, separator = r'tool (", \"id\": \"" ID "\"")? "}"', '", "'
            case Syntax.MISTRAL_ARGS:
                call, separator = f"{opening} tool", ""
        more = f"({separator} {call})*" if several else ""
        return f"{head} {call} {more} {tail}"

    def _before_arguments(self, name: str) -> str:
        if self.syntax is Syntax.MISTRAL_ARGS:
            id_ = f"({self._marker(CALL_ID)} ID)?" if CALL_ID in self.marker_ids else ""
            return f"{_literal(name)} {id_} {self._marker(ARGS)}"
        key = "parameters" if self.syntax is Syntax.LLAMA else "arguments"
        return _literal(f'{{"name": {_literal(name)}, "{key}": ')

    def _marker(self, marker: str) -> str:
        return f"<[{self.marker_ids[marker]}]>" if marker in self.marker_ids else _literal(marker)


def recognise_style(tokenizer: Tokenizer, layout: Layout) -> CallStyle | None:
    """The style in which a template writes a call, if it is a known one and it shows the tools."""
    text = layout(*_probe(calls=1))
    for syntax, pattern in _PROBE_CALLS.items():
        if "probe_tool" in text and re.search(pattern, text):
            several = layout(*_probe(calls=2)).count("probe_call") > text.count("probe_call")
            return CallStyle(syntax, several, tokenizer.marker_ids(syntax.value))
    return None


def _probe(calls: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A chat with calls, and a tool whose name is in none of them."""
    ids = [str(i) * ID_LENGTH for i in range(calls)]
    function = {"name": "probe_call", "arguments": {"a": "b"}}
    made = [{"id": id_, "type": "function", "function": function} for id_ in ids]
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": made},
        *({"role": "tool", "content": "c", "tool_call_id": id_, "name": "d"} for id_ in ids),
    ]
    schema = {"type": "object", "properties": {"a": {"type": "string", "description": "e"}}}
    tool = {"name": "probe_tool", "description": "f", "parameters": schema}
    return messages, [{"type": "function", "function": tool}]


def _arguments_schema(name: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise RequestError(
            f'the parameters of the tool {name[:128]!r} are not an object: give "type": "object"'
        )
    rules = schema or {"additionalProperties": False}
    return {**rules, "type": "object", "x-guidance": _JSON_LAYOUT}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
