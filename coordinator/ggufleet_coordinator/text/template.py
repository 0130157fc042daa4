"""Lays out a chat with the model's template, so that only the template yields control tokens.

Before the template is compiled, a mark goes in front of each control token written in it, and
only a marked spelling becomes a control token afterwards. The marks are lone surrogates, which no
message can hold. Messages reach the template untouched, and nothing that it cuts or joins out of
them carries a mark.
"""

import contextlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jinja2
from jinja2 import nodes

from ggufleet.errors import RequestError
from ggufleet_coordinator.text import sandbox
from ggufleet_coordinator.text.tokenizer import Tokenizer, check_unicode
from ggufleet_coordinator.tool_calls.markup import Markup
from ggufleet_coordinator.tool_calls.styles import recognise_style

log = logging.getLogger(__name__)

_CONTROL_MARK = "\ud800"
# Some templates build a token around the role: '<|' + role + '|>'. Such an opening has a mark of
# its own, which holds for the usual roles only, so that the role "end" cannot end a turn.
_ROLE_MARK = "\ud801"
_MARKS = re.compile(f"[{_CONTROL_MARK}{_ROLE_MARK}]")
_ROLE_TOKEN = re.compile(
    r"(\W+)(?:system|developer|user|assistant|tool|ipython|observation)\W+", re.IGNORECASE
)
# What the request's other fields and the vocabulary decide. Llama's custom_tools replaces tools.
_RESERVED = re.compile(r"messages|tools|custom_tools|add_generation_prompt|\w+_token")
_NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})


class ChatTemplate:
    """A vocabulary's chat template. One that is absent or broken fails in `encode`, not here."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        roles = [role for role in map(_ROLE_TOKEN.fullmatch, tokenizer.control_ids) if role]
        self._role_tokens = {role[0] for role in roles}
        self._role_openings = sorted({role[1] for role in roles}, key=len, reverse=True)
        vocabulary = tokenizer.vocabulary
        self._special_tokens = {
            name: self._mark(vocabulary.tokens[token]) if present else ""
            for name, token, present in (
                ("bos_token", vocabulary.bos_id, vocabulary.HasField("bos_id")),
                ("eos_token", vocabulary.eos_id, vocabulary.HasField("eos_id")),
                ("unk_token", vocabulary.unknown_id, vocabulary.HasField("unknown_id")),
            )
        }
        self._template: jinja2.Template | None = None
        self._tool_template: jinja2.Template | None = None
        self._problem = "the model has no chat template"
        if vocabulary.chat_template:
            try:
                self._template = self._compile(vocabulary.chat_template)
            except Exception as error:  # from Jinja, or from Python's compiler behind it
                self._problem = f"the model's chat template cannot be used ({_brief(error)})"
                log.warning("%s: only raw prompts will work", self._problem)
        if vocabulary.tool_template:
            try:
                self._tool_template = self._compile(vocabulary.tool_template)
            except Exception as error:
                log.warning("the model's template for tools cannot be used (%s)", _brief(error))
        self.markup = Markup(tokenizer, recognise_style(tokenizer, self._layout))

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        options: Mapping[str, Any] = _NO_OPTIONS,
    ) -> list[int]:
        """The prompt for the assistant's next turn, with one BOS if the model wants one.

        Messages and tools are as transformers takes them, and a call's arguments may also be JSON
        text. `options` are further variables for the template, such as enable_thinking. A
        chat with tools or calls takes the model's template for tools, if it has a separate one.

        Raises RequestError if the template is absent or broken, or cannot take all of these.
        """
        if self._template is None:
            raise RequestError(f"{self._problem}: send a raw prompt, or set --chat-template")
        uses_tools = bool(tools) or any(message.get("tool_calls") for message in messages)
        if uses_tools and self.markup.call_style is None:
            raise RequestError(
                "the model's chat template does not take tools in the style of Llama 3, "
                "Qwen/Hermes or Mistral: leave out tools and tool calls, or use another model"
            )
        template = self._tool_template if uses_tools and self._tool_template else self._template
        parts = self._split(self._render(template, messages, tools, options))
        ids = self._tokenizer.encode_parts(parts, add_bos=True)
        vocabulary = self._tokenizer.vocabulary
        while vocabulary.HasField("bos_id") and ids[:2] == [vocabulary.bos_id] * 2:
            del ids[0]
        return ids

    def _compile(self, source: str) -> jinja2.Template:
        tree = sandbox.parse(source)
        for text in tree.find_all(nodes.TemplateData):
            text.data = self._mark(text.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = self._mark(constant.value)
        template = sandbox.compile_bounded(tree)
        self._check_marks(template)
        return template

    def _mark(self, literal: str) -> str:
        *parts, tail = self._tokenizer.control_pattern.split(literal)
        parts[1::2] = [_CONTROL_MARK + spelling for spelling in parts[1::2]]
        for opening in self._role_openings:
            if tail.endswith(opening):
                return "".join([*parts, tail.removesuffix(opening), _ROLE_MARK, opening])
        return "".join([*parts, tail])

    def _check_marks(self, template: jinja2.Template) -> None:
        """Refuses a template whose own control tokens would silently turn into text."""
        chat = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
        try:
            parts = self._split(self._render(template, chat))
        except RequestError:
            return  # it may take other chats
        for text in parts[::2]:
            if control := self._tokenizer.control_pattern.search(text):
                raise jinja2.TemplateError(f"it builds the control token {control[0]} from pieces")

    def _layout(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
        template = self._tool_template or self._template
        try:
            rendered = self._render(template, messages, tools) if template else ""
        except RequestError:
            return ""
        return _MARKS.sub("", rendered)

    def _render(
        self,
        template: jinja2.Template,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        options: Mapping[str, Any] = _NO_OPTIONS,
    ) -> str:
        if not messages:
            raise RequestError("the chat is empty: send at least one message")
        for name in options:
            if _RESERVED.fullmatch(name) or name in template.globals:
                raise RequestError(f"the template option {name[:80]!r} is reserved: leave it out")
        variables: dict[str, object] = {
            "documents": None,
            **options,
            "messages": [_prepared(message) for message in messages],
            # A template for tools alone loops over them unasked. Others test for None.
            "tools": list(tools) if tools or template is self._tool_template else None,
            "add_generation_prompt": True,
        }
        _check_strings(variables)
        variables |= self._special_tokens
        try:
            return sandbox.render(template, variables)
        except sandbox.Refusal as error:
            raise RequestError(f"the chat template refuses this chat: {_brief(error)}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template failed on this chat: {_brief(error)}") from None

    def _split(self, rendered: str) -> list[str]:
        """Plain text and control tokens in turn, as Tokenizer.encode_parts takes them."""
        # A pattern would hold the GIL for several milliseconds a megabyte.
        first, *rest = rendered.replace(_ROLE_MARK, _CONTROL_MARK + _ROLE_MARK).split(_CONTROL_MARK)
        parts, plain = [], [first]
        for piece in rest:
            text = piece.removeprefix(_ROLE_MARK)
            control = self._tokenizer.control_pattern.match(text)
            if control and (not piece.startswith(_ROLE_MARK) or control[0] in self._role_tokens):
                parts += ["".join(plain), control[0]]
                plain = [text[control.end() :]]
            else:
                plain.append(text)
        return [*parts, "".join(plain)]


def _prepared(message: Mapping[str, Any]) -> dict[str, Any]:
    """As templates expect it: tool_calls only where there are some, and arguments as objects."""
    prepared = dict(message)
    if calls := prepared.pop("tool_calls", None):
        prepared["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": _arguments(call["function"])}}
            for call in calls
        ]
        prepared["content"] = message.get("content") or ""
    return prepared


def _arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise RequestError(
            f"the arguments of a call of {function['name'][:128]!r} are not a JSON object: "
            "send them as the reply gave them"
        )
    return arguments


def _check_strings(variables: Mapping[str, object]) -> None:
    """Keeps marks out of every key and value: JSON can spell one with an escape."""
    pending: list[object] = [variables]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            check_unicode(value)
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Mapping):
            pending += [*value, *value.values()]


def _brief(error: Exception) -> str:
    """One short, printable line: the message may quote the chat."""
    words = _MARKS.sub("", str(error)[:200]).split() or [type(error).__name__]
    return "".join(c if c.isprintable() else "?" for c in " ".join(words))
