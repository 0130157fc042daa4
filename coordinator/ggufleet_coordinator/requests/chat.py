"""Turns a chat request into a prompt, and into the rules for its reply."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.grammar.constraint import Grammar
from ggufleet_coordinator.grammar.schema import Schema
from ggufleet_coordinator.json_text import parse_json
from ggufleet_coordinator.requests.context import current_request
from ggufleet_coordinator.requests.model_text import ModelText
from ggufleet_coordinator.text.reuse import reuse_tokens
from ggufleet_coordinator.text.roles import Message
from ggufleet_coordinator.tool_calls.call_grammar import call_grammar
from ggufleet_coordinator.tool_calls.formats import JsonArguments, JsonEnvelope
from ggufleet_coordinator.tool_calls.history import fit_history, past_arguments
from ggufleet_coordinator.tool_calls.parameters import Node, Parameters
from ggufleet_coordinator.tool_calls.parser_options import Mode, ParserOptions

ChatRequest = api.ChatRequest | api.StreamChatRequest


@dataclass(frozen=True)
class ReplyRules:
    """How a chat's reply is constrained and parsed."""

    parsing: ParserOptions
    call_grammar: Callable[[], str] | None
    """Writes the Lark grammar of an answer with calls, if one holds them."""
    max_reasoning_tokens: int | None
    schemas: dict[str, Schema]
    """By a tool's name, the schema that its calls are held to, if they are."""


class Grammars(NamedTuple):
    """An answer follows either of these. With neither it is free."""

    calls: Grammar | None = None
    format: Grammar | None = None


class EncodedChat(NamedTuple):
    prompt: list[int]
    rules: ReplyRules
    branch_points: Sequence[int]
    """The lengths of the prompt's prefixes that later prompts are likely to share."""


def encode_chat(
    request: ChatRequest, text: ModelText, earlier: Sequence[int] = (), *, branches: bool = False
) -> EncodedChat:
    """Renders and tokenizes a chat. For a long one it runs on a thread.

    The prompt keeps the ids of `earlier`, a past turn, as far as its text is the same. Branch
    points take more renderings, so they are found only if `branches` asks for them.
    """
    schemas = [
        _object(tool.parameters, f"tools[{index}].parameters")
        for index, tool in enumerate(request.tools)
    ]
    shown = request.tool_choice.mode != api.TOOL_MODE_NONE
    tools = list(map(_tool, request.tools, map(text.markup.shown_schema, schemas))) if shown else []
    options = _object(request.template_options, "template_options")
    if request.reasoning_effort:
        options["reasoning_effort"] = request.reasoning_effort
    messages = fit_history(_messages(request), tools, text.markup)
    continues = request.continue_final_message
    prompt = text.template.encode(messages, tools, options, continue_final_message=continues)
    if earlier:
        prompt = reuse_tokens(earlier, prompt, text.tokenizer)
    points: Sequence[int] = ()
    if branches:
        points = text.template.branch_points(
            prompt, messages, tools, options, continue_final_message=continues
        )
    return EncodedChat(prompt, _rules(request, schemas, text), points)


async def compile_grammars(
    options: api.GenerationOptions, rules: ReplyRules | None, text: ModelText
) -> Grammars:
    """Returns the grammars of a reply. A raw prompt has no `rules`."""
    calls = format = None
    caller = current_request.get().sharer
    if rules and rules.call_grammar:
        # A short schema whose unions multiply can take seconds to spell out.
        lark = await asyncio.to_thread(rules.call_grammar)
        calls = await text.grammars.compile_calls(lark, caller)
    if options.HasField("format") and not (rules and rules.parsing.mode is Mode.REQUIRED):
        format = await text.grammars.compile_format(options.format, caller)
    return Grammars(calls, format)


def _rules(request: ChatRequest, schemas: list[Node], text: ModelText) -> ReplyRules:
    choice, mode = request.tool_choice, _mode(request)
    continues = request.continue_final_message
    may_call = choice.mode != api.TOOL_MODE_NONE
    if mode is Mode.FORMAT:  # An answer that has begun is no call.
        may_call &= choice.calls_with_format and not continues
    callable_ = {
        index: tool
        for index, tool in enumerate(request.tools)
        if may_call and choice.name in ("", tool.name)
    }
    parsing = ParserOptions(
        tools={tool.name: Parameters(schemas[index]) for index, tool in callable_.items()},
        mode=mode,
        single_call=choice.single_call,
        stream_arguments=choice.stream_arguments,
        continues=continues,
        padded=mode is Mode.FORMAT
        and bool(callable_)
        and request.options.format.HasField("json_schema"),
    )
    grammar, held = None, {}
    if callable_ and mode is not Mode.FREE:
        syntax = text.markup.call_format.arguments if text.markup.call_format else None
        as_json = isinstance(syntax, JsonArguments | JsonEnvelope)
        held = {
            tool.name: _arguments_schema(schemas[index], f"tools[{index}].parameters", as_json)
            for index, tool in callable_.items()
            if tool.strict or mode is Mode.REQUIRED
        }
        enforced = {
            tool.name: _enforced(held[tool.name]) if tool.name in held else {"type": "object"}
            for tool in callable_.values()
        }
        single = bool(choice.name) or choice.single_call
        grammar = partial(call_grammar, text.markup, enforced, replace(parsing, single_call=single))
    budgeted = request.HasField("max_reasoning_tokens") and text.markup.framing.reasoning
    return ReplyRules(parsing, grammar, request.max_reasoning_tokens if budgeted else None, held)


def _mode(request: ChatRequest) -> Mode:
    choice = request.tool_choice
    if choice.name or choice.mode == api.TOOL_MODE_REQUIRED:
        return Mode.REQUIRED
    if request.options.HasField("format"):
        return Mode.FORMAT
    strict = choice.mode != api.TOOL_MODE_NONE and any(tool.strict for tool in request.tools)
    return Mode.STRICT if strict else Mode.FREE


def _arguments_schema(schema: Node, field: str, as_json: bool) -> Schema:
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise RequestError.about(field, 'does not describe an object; give "type": "object"')
    return Schema(schema, field, as_json=as_json)


def _enforced(schema: Schema) -> Node:
    """The schema of a tool's arguments, for its grammar. An empty one stands for no arguments."""
    rules = schema.enforced if schema.whole else {"additionalProperties": False}
    return rules | {"type": "object"}


def _tool(tool: api.Tool, schema: Node) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


def _messages(request: ChatRequest) -> list[Message]:
    """Templates ask whether a key is there, so fields that are empty are left out."""
    messages = []
    called: dict[str, str] = {}
    for index, turn in enumerate(request.messages):
        calls = []
        for place, call in enumerate(turn.tool_calls):
            if not call.name:
                field = f"messages[{index}].tool_calls[{place}].name"
                raise RequestError.about(field, "is empty; it must be the name of a tool")
            function = {"name": call.name, "arguments": past_arguments(call.arguments)}
            calls.append({"id": call.id, "type": "function", "function": function})
            called[call.id] = call.name
        extras = {
            "reasoning_content": turn.reasoning,
            "tool_calls": calls,
            "tool_call_id": turn.tool_call_id,
            "name": turn.name or (turn.tool_call_id and called.get(turn.tool_call_id)),
        }
        message: Message = {"role": turn.role, "content": turn.content}
        messages.append(message | {key: value for key, value in extras.items() if value})
    return messages


def _object(text: str, field: str) -> dict[str, Any]:
    value = parse_json(text, field) if text else {}
    if not isinstance(value, dict):
        raise RequestError.about(field, f"is {text[:40]!r}; it must be a JSON object")
    return value
