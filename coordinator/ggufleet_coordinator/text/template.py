"""Lays out a chat with the model's template, so that only the template yields control tokens."""

import contextlib
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jinja2

from ggufleet.errors import RequestError
from ggufleet_coordinator.text import sandbox
from ggufleet_coordinator.text.branching import BranchFinder
from ggufleet_coordinator.text.conventions import Conventions, Tools, Words
from ggufleet_coordinator.text.marks import ControlMarks, unmarked
from ggufleet_coordinator.text.named_templates import NAMED_TEMPLATES
from ggufleet_coordinator.text.roles import Message, instructs, said, usual_role
from ggufleet_coordinator.text.tokenizer import Tokenizer, check_unicode

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]

# The request's other fields and the vocabulary decide these. Llama's custom_tools replaces tools.
_RESERVED = re.compile(r"messages|tools|custom_tools|add_generation_prompt|\w+_token")
_NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})
# This follows the text of a message that the model is to continue, and the prompt is cut there.
_CUT_MARK = "\ud802"


class ChatTemplate:
    """A vocabulary's chat template. One that is absent or broken fails in `encode`, not here.

    Messages and tools are as transformers takes them, with past reasoning in `reasoning_content`
    and each call's arguments as an object.
    `options` are further variables for the template, such as enable_thinking and reasoning_effort.
    A chat with tools or calls takes the model's template for tools, if it has a separate one.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._marks = ControlMarks(tokenizer)
        self._branches = BranchFinder(tokenizer, self._marks)
        vocabulary = tokenizer.vocabulary
        self._template: _Compiled | None = None
        self._tool_template: _Compiled | None = None
        self._problem = "the model has no chat template"
        if vocabulary.chat_template:
            try:
                self._template = _Compiled(vocabulary.chat_template, tokenizer, self._marks)
            except Exception as error:  # from Jinja, or from Python's compiler behind it
                self._problem = f"the model's chat template cannot be used ({_brief(error)})"
                log.warning("%s: only raw prompts will work", self._problem)
        if vocabulary.tool_template:
            try:
                self._tool_template = _Compiled(vocabulary.tool_template, tokenizer, self._marks)
            except Exception as error:
                log.warning("the model's template for tools cannot be used (%s)", _brief(error))

    def encode(
        self,
        messages: Messages,
        tools: Tools = (),
        options: Mapping[str, Any] = _NO_OPTIONS,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The prompt for the assistant's next turn, with one BOS if the model wants one.

        With `continue_final_message`, the prompt ends inside the last message instead.
        Raises RequestError if the template is absent or broken, or cannot show the whole chat.
        """
        template = self._choose(messages, tools)
        chat = template.check(messages, tools, options)
        if continue_final_message:
            _check_prefill(messages)
        chat = template.conventions.arrange(chat, tools)
        text = template.render(chat, tools, options, add_generation_prompt, continue_final_message)
        ids = self._tokenizer.encode_parts(self._marks.split(text), add_bos=True)
        vocabulary = self._tokenizer.vocabulary
        while vocabulary.HasField("bos_id") and ids[:2] == [vocabulary.bos_id] * 2:
            del ids[0]
        return ids

    def layout(
        self,
        messages: Messages,
        tools: Tools = (),
        options: Mapping[str, Any] = _NO_OPTIONS,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """The text that the template makes of a sample chat, or "" if it refuses the chat."""
        try:
            template = self._choose(messages, tools)
            chat = template.check(messages, tools, options)
            return unmarked(template.render(chat, tools, options, add_generation_prompt))
        except RequestError:
            return ""

    def branch_points(
        self,
        prompt: Sequence[int],
        messages: Messages,
        tools: Tools = (),
        options: Mapping[str, Any] = _NO_OPTIONS,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The lengths of the prefixes of a chat's `prompt` that later prompts are likely to share.

        The first is what another chat with the same system prompt and tools would share, and the
        second what this chat's next turn will. Each may be a few tokens short, and is left out if
        there is none. Only the two ends of the chat are rendered, so its length costs nothing.
        """
        template = self._choose(messages, tools)
        system = list(itertools.takewhile(instructs, messages))

        def render(*turns: Mapping[str, Any], prefill: bool = False, opens: bool = True) -> str:
            chat = template.conventions.arrange([*map(_prepared, (*system, *turns))], tools)
            return template.render(chat, tools, options, opens, prefill)

        # The last question is rendered too, since some templates treat it unlike earlier ones.
        last = list(messages[len(system) :][-2 if continue_final_message else -1 :])
        if not last or usual_role(last[0]["role"]) != "user":
            last = [said("user", "A"), *last[-1:] * continue_final_message]
        points = set()
        if system or tools:
            with contextlib.suppress(RequestError):
                one, other = render(said("user", "A")), render(said("user", "B"))
                points.add(self._branches.from_start(prompt, one, other))
        with contextlib.suppress(RequestError):
            now = render(*last, prefill=continue_final_message, opens=add_generation_prompt)
            answer = last[-1] if continue_final_message else said("assistant", "\ue000")
            later = render(last[0], answer, said("user", "B"))
            points.add(self._branches.from_end(prompt, now, later))
        return sorted(point for point in points if 0 < point < len(prompt))

    def _choose(self, messages: Messages, tools: Tools) -> "_Compiled":
        if self._template is None:
            raise RequestError(f"{self._problem}: send a raw prompt, or set --chat-template")
        if self._tool_template and _uses_tools(messages, tools):
            return self._tool_template
        return self._template


class _Compiled:
    """One template's source, compiled. What it renders has marks before its control tokens."""

    def __init__(self, source: str, tokenizer: Tokenizer, marks: ControlMarks) -> None:
        tree = sandbox.parse(NAMED_TEMPLATES.get(source.strip(), source))
        words = Words(tree)
        marks.mark_template(tree)
        self._template = sandbox.compile_bounded(tree)
        if re.fullmatch(r"\s*[a-z][\w.-]+\s*", source) and not words.variables:
            raise jinja2.TemplateError(f"it is only the name {source.strip()[:40]!r}")
        vocabulary = tokenizer.vocabulary
        self._special_tokens = {
            name: marks.mark(vocabulary.tokens[token]) if present else ""
            for name, token, present in (
                ("bos_token", vocabulary.bos_id, vocabulary.HasField("bos_id")),
                ("eos_token", vocabulary.eos_id, vocabulary.HasField("eos_id")),
                ("unk_token", vocabulary.unknown_id, vocabulary.HasField("unknown_id")),
            )
        }
        self.conventions = Conventions(words, self._try, marks.mark)

        # A control token that the marks have missed would silently turn into text.
        sample = [said(role, "Hello") for role in ("user", "assistant", "user")]
        for text in marks.split(self._try(self.conventions.variables(sample, (), {})) or "")[::2]:
            if control := tokenizer.control_pattern.search(text):
                raise jinja2.TemplateError(f"it builds the control token {control[0]} from pieces")

    def check(self, messages: Messages, tools: Tools, options: Mapping[str, Any]) -> list[Message]:
        """Refuses what a caller may not give any template, and returns the messages prepared."""
        if not messages:
            raise RequestError("the chat is empty: send at least one message")
        for name in options:
            if _RESERVED.fullmatch(name) or name in self._template.globals:
                raise RequestError(f"the template option {name[:80]!r} is reserved: leave it out")
        if missing := [name for name in self.conventions.required_options if name not in options]:
            reason = f"lacks {' and '.join(missing)}, which the model's chat template needs"
            raise RequestError.about("template_options", reason)
        chat = [_prepared(message) for message in messages]
        _check_strings([chat, list(tools), options])
        return chat

    def render(
        self,
        chat: list[Message],
        tools: Tools,
        options: Mapping[str, Any],
        add_generation_prompt: bool,
        prefill: bool = False,
    ) -> str:
        if prefill:
            chat = [*chat[:-1], chat[-1] | {"content": (chat[-1].get("content") or "") + _CUT_MARK}]
        variables = self.conventions.variables(chat, tools, options)
        text = self._run(
            variables | {"add_generation_prompt": add_generation_prompt and not prefill}
        )
        if not prefill:
            return text
        before, cut, _ = text.partition(_CUT_MARK)
        if not cut:
            raise RequestError.about(
                "continue_final_message",
                "is true, but the model's chat template does not show the end of the last "
                "message as it is written; leave it out, or set --chat-template",
            )
        return before

    def _try(self, variables: dict[str, Any]) -> str | None:
        try:
            return self._run(variables)
        except RequestError:
            return None

    def _run(self, variables: dict[str, Any]) -> str:
        try:
            return sandbox.render(self._template, variables | self._special_tokens)
        except sandbox.Refusal as error:
            raise RequestError(f"the chat template refuses this chat: {_brief(error)}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template failed on this chat: {_brief(error)}") from None


def _uses_tools(messages: Messages, tools: Tools) -> bool:
    return bool(tools) or any(message.get("tool_calls") for message in messages)


def _check_prefill(messages: Messages) -> None:
    if usual_role(messages[-1]["role"]) != "assistant" or messages[-1].get("tool_calls"):
        raise RequestError.about(
            "continue_final_message",
            "is true, so the last message must be the assistant's, with no calls of tools",
        )


def _prepared(message: Mapping[str, Any]) -> Message:
    """Templates expect tool_calls only where there are some, and then a text beside them."""
    if message.get("tool_calls"):
        return {**message, "content": message.get("content") or ""}
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _check_strings(pending: list[object]) -> None:
    """Keeps marks out of every key and value: JSON can spell one with an escape."""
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
    words = unmarked(str(error)[:200]).split() or [type(error).__name__]
    return "".join(c if c.isprintable() else "?" for c in " ".join(words))
