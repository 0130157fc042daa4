"""Puts a chat in the terms of one template, which are learned by rendering sample chats.

Templates differ in the roles that they know, in where a system message may stand, and in what they
call past reasoning and the levels of reasoning effort. Most skip what they do not know in silence.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2 import nodes

from ggufleet.errors import RequestError
from ggufleet_coordinator.text.roles import Message, arrangements, usual_role

Tools = Sequence[Mapping[str, Any]]
Render = Callable[[dict[str, Any]], str | None]
"""Renders a template with some variables. It returns None if the template refuses them."""

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")

_LANGUAGE_OPTIONS = ("source_lang_code", "target_lang_code")

_REMEMBERED_SHAPES = 4096
# This stands on both sides of a sample text. It is digits, which escaping and case leave alone.
_FENCE = "9081726354"

_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": "Hi"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "c", "parameters": _SCHEMA}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"a": "d"}}}
_RESULT: Message = {"role": "tool", "content": "e", "tool_call_id": _CALL["id"], "name": "f"}


class Words:
    """The names and strings in a template's source, read before it is rewritten for compiling."""

    def __init__(self, tree: nodes.Template) -> None:
        self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        self.strings = _strings(tree)
        self.keys = self.strings | {each.attr for each in tree.find_all(nodes.Getattr)}
        self.roles = {
            role
            for comparison in tree.find_all(nodes.Compare)
            if "role" in repr(comparison.expr)
            for operand in comparison.ops
            for role in _strings(operand)
        }
        """The strings that the template compares a role with."""


class Conventions:
    """What one template expects of its variables. Threads may share it.

    `mark` is ControlMarks.mark, for the control tokens that this class writes into a message.
    """

    def __init__(self, words: Words, render: Render, mark: Callable[[str], str]) -> None:
        self._words, self._render = words, render
        self._call_list_marker = mark(_call_list_marker(words))
        self._shapes: dict[bytes, tuple[int, ...] | None] = {}
        """By a digest of a chat's shape, what `_left_out` found."""

        self.required_options = [name for name in _LANGUAGE_OPTIONS if name in words.keys]
        """TranslateGemma's template reads these from a part of each user message."""

        # Most templates test `tools` for None, but one that is meant for tools loops over them.
        self._no_tools: list[Any] | None = None
        self._tools_as_text = False
        if self._probe([_QUESTION]) is None:
            self._no_tools = []
            self._tools_as_text = "functions" in words.variables and not self._probe([_QUESTION])

        self._reasoning_keys = [key for key in _REASONING_KEYS[1:] if key in words.keys]
        self._needs_reasoning = not self._probe([_QUESTION, _ANSWER, _QUESTION]) and bool(
            self._probe([_QUESTION, _ANSWER | {"reasoning_content": ""}, _QUESTION])
        )
        self._reasoning_as_part = "thinking" in words.keys and self._takes_reasoning_as_part()
        self._arguments_as_text, self._null_beside_calls = self._call_conventions()
        calling = _ANSWER | {"tool_calls": [_CALL]}
        self._one_text_beside_calls = (
            "thinking" in words.keys
            and bool(self._probe([_QUESTION, calling, _RESULT], [_TOOL]))
            and not self._probe([_QUESTION, calling | {"thinking": "a"}, _RESULT], [_TOOL])
        )

        self._effort_variable = next((x for x in _EFFORT_VARIABLES if x in words.variables), None)
        self._efforts = self._accepted_efforts(self._effort_variable)
        on, off = (self._probe([_QUESTION], thinking=switch) for switch in (True, False))
        own_switch = on != off and "enable_thinking" not in words.variables
        self._thinking_switch = "thinking" if own_switch else "enable_thinking"

    def arrange(self, messages: Sequence[Mapping[str, Any]], tools: Tools) -> list[Message]:
        """Maps roles, and joins or moves messages where it must, so that every one is shown.

        Raises RequestError if the template would still leave one out.
        """
        given = [{**message, "role": self._role(message["role"])} for message in messages]
        for chat in arrangements(given):
            if self._left_out(chat, tools) == ():
                return chat
        if not (left_out := self._left_out(given, tools)):
            return given  # the template's own refusal says best what is wrong
        index = left_out[-1]
        raise RequestError.about(
            f"messages[{index}].role",
            f"is {messages[index]['role'][:40]!r}, and the model's chat template would leave such "
            "a message out here; give it another role or place, or set --chat-template",
        )

    def variables(
        self, messages: Sequence[Message], tools: Tools, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """All that the template reads of a chat, under the names that it reads."""
        chat = [self._with_calls(self._with_reasoning(message)) for message in messages]
        return self._variables(chat, tools, self._with_effort(options))

    def _variables(
        self, messages: Sequence[Message], tools: Tools, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        variables: dict[str, Any] = {"documents": None, "add_generation_prompt": True}
        if self.required_options:
            # Only sample chats come without them.
            part = {"type": "text"} | {x: options.get(x, "en") for x in self.required_options}
            messages = [
                each | {"content": [part | {"text": each["content"]}]}
                if each["role"] == "user"
                else each
                for each in messages
            ]
        if self._tools_as_text:  # FireFunction's template leaves these two to its caller
            variables["functions"] = json.dumps(list(tools), indent=2, ensure_ascii=False)
            variables["datetime"] = f"{datetime.now():%b %d %Y}"
        return {
            **variables,
            **options,
            "messages": messages,
            "tools": list(tools) or self._no_tools,
        }

    def _probe(self, messages: list[Message], tools: Tools = (), **options: object) -> str | None:
        return self._render(self._variables(messages, tools, options))

    def _role(self, role: str) -> str:
        return role if role in self._words.roles else usual_role(role)

    def _left_out(self, messages: list[Message], tools: Tools) -> tuple[int, ...] | None:
        """The indexes of the messages that the template drops, or None if it refuses the chat.

        A template may trim, cut or escape a text, and a short text may be in the prompt by chance.
        So this renders a chat of the same shape in which each text is a number of its own.
        """
        shape = [
            (each["role"], bool(each.get("content")), len(each.get("tool_calls", ())))
            for each in messages
        ]
        key = hashlib.sha256(repr((shape, bool(tools))).encode()).digest()
        try:
            return self._shapes[key]
        except KeyError:
            pass
        numbered = [_numbered(index, *each) for index, each in enumerate(shape)]
        text = self._render(self.variables(numbered, [_TOOL] if tools else [], {}))
        left_out = None
        if text is not None:
            shown = set(text.split(_FENCE))
            # Beside calls, many templates drop the assistant's text on purpose.
            wanted = [i for i, (_, speaks, calls) in enumerate(shape) if speaks and not calls]
            left_out = tuple(i for i in wanted if _number(i) not in shown)
        if len(self._shapes) >= _REMEMBERED_SHAPES:
            self._shapes.clear()
        self._shapes[key] = left_out
        return left_out

    def _with_calls(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        if self._call_list_marker:
            return _with_call_list(message, self._call_list_marker)
        return _respelled_calls(message, self._arguments_as_text, self._null_beside_calls)

    def _call_conventions(self) -> tuple[bool, bool]:
        """Whether a call is shown only with its arguments as JSON text, and with null content."""
        call = _CALL | {"function": {"name": "f", "arguments": {"a": _FENCE}}}
        calling = _ANSWER | {"tool_calls": [call]}
        for as_text, null in itertools.product((False, True), repeat=2):
            chat = [_QUESTION, _respelled_calls(calling, as_text, null), _RESULT]
            text = self._probe(chat, [_TOOL]) or ""
            if _FENCE in text and f"{{'a': '{_FENCE}'}}" not in text:  # Python's spelling
                return as_text, null
        return False, False

    def _with_reasoning(self, message: Message) -> Message:
        reasoning, content = message.get("reasoning_content"), message.get("content")
        if not reasoning:
            needed = self._needs_reasoning and message["role"] == "assistant"
            return message | {"reasoning_content": ""} if needed else message
        if self._reasoning_as_part:
            return message | {"content": _parts(reasoning, content)}
        if self._one_text_beside_calls and content and message.get("tool_calls"):
            # gpt-oss's template shows either text as analysis, and refuses to be given both.
            return message | {"content": "", "thinking": f"{reasoning}\n\n{content}"}
        return message | dict.fromkeys(self._reasoning_keys, reasoning)

    def _takes_reasoning_as_part(self) -> bool:
        """Whether reasoning is read only from a part of the content, as in Mistral's templates."""
        by_key = _ANSWER | dict.fromkeys(_REASONING_KEYS, _FENCE)
        by_part = _ANSWER | {"content": _parts(_FENCE, "Hi")}
        keyed, parted = (self._probe([_QUESTION, answer]) or "" for answer in (by_key, by_part))
        printed_raw = parted.count("type") > keyed.count("type")
        return _FENCE in parted and _FENCE not in keyed and not printed_raw

    def _with_effort(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        effort = options.get("reasoning_effort")
        if effort not in REASONING_EFFORTS:
            return options
        options = {self._thinking_switch: effort != "none", **options}
        if not self._effort_variable or not self._efforts:
            return options
        # Of two levels that are equally near, the higher wins. "none" is never a stand-in.
        levels = [level for level in reversed(self._efforts) if level != "none" or effort == "none"]
        rank = REASONING_EFFORTS.index
        nearest = min(levels, key=lambda level: abs(rank(level) - rank(effort)), default=None)
        return {**options, self._effort_variable: self._efforts[nearest] if nearest else effort}

    def _accepted_efforts(self, variable: str | None) -> dict[str, str]:
        """The levels that the template takes, lowest first, each with its word for that level."""
        if variable is None:
            return {}
        words = {level: level for level in REASONING_EFFORTS}
        if "no_think" in self._words.strings:
            words["none"] = "no_think"
        taken = {
            level: word
            for level, word in words.items()
            if self._probe([_QUESTION], (), **{variable: word}) is not None
        }
        named = self._words.strings.intersection(REASONING_EFFORTS)
        if len(taken) == len(words) and named:
            # gpt-oss's template prints any word, but the model was trained on the usual three.
            return {x: word for x, word in taken.items() if x in _USUAL_EFFORTS or word in named}
        return taken


def _number(index: int) -> str:
    return f"{index:07}"


def _numbered(index: int, role: str, speaks: bool, calls: int) -> Message:
    message = {"role": role, "content": f"{_FENCE}{_number(index)}{_FENCE}" if speaks else ""}
    if calls:
        return message | {"tool_calls": [_CALL] * calls}
    return _RESULT | message if usual_role(role) == "tool" else message


def _call_list_marker(words: Words) -> str:
    """Granite 3's templates ask for a JSON list of calls, and leave past calls to their caller."""
    asks = any("<|tool_call|> followed by a JSON list" in text for text in words.strings)
    if not asks or "tool_calls" in words.keys:
        return ""
    # Whatever their prompt says, the models before 3.3 spell the marker as plain text.
    return "<|tool_call|>" if "available_tools" in words.variables else "<tool_call>"


def _with_call_list(message: Message, marker: str) -> Message:
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [{"name": each["name"], "arguments": each["arguments"]} for each in functions]
    written = marker + json.dumps(calls, ensure_ascii=False)
    return message | {"content": (message.get("content") or "") + written}


def _respelled_calls(message: Message, as_text: bool, null: bool) -> Message:
    calls = message["tool_calls"]
    if as_text:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [
            call | {"function": call["function"] | {"arguments": text}}
            for call, text in zip(calls, texts, strict=True)
        ]
    # Such a template would show any content in place of the calls, and the calls matter more.
    return message | {"tool_calls": calls} | ({"content": None} if null else {})


def _parts(reasoning: str, content: str | None) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content or ""}]


def _strings(node: nodes.Node) -> set[str]:
    return {each.value for each in node.find_all(nodes.Const) if isinstance(each.value, str)}
