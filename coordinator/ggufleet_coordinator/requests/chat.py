"""Turns a chat request into a prompt, and into the rules for its reply."""

from dataclasses import dataclass
from typing import Any

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.grammar.constraint import Grammar
from ggufleet_coordinator.grammar.source import enforceable
from ggufleet_coordinator.json_text import parse_json
from ggufleet_coordinator.requests.model_text import ModelText
from ggufleet_coordinator.tool_calls.markup import Markup

ChatRequest = api.ChatRequest | api.StreamChatRequest


@dataclass(frozen=True)
class ReplyRules:
    """How a chat's reply is constrained and parsed."""

    markup: Markup
    tools: frozenset[str]
    """The names of the tools that the reply may call."""
    single_call: bool
    call_grammar: str | None
    """The reply's grammar in Lark, if a call is required."""


def encode_chat(request: ChatRequest, text: ModelText) -> tuple[list[int], ReplyRules]:
    """Returns the prompt and the rules for its reply. For a long chat it runs on a thread."""
    choice, template = request.tool_choice, text.template
    schemas = [
        _object(tool.parameters, f"tools[{index}].parameters")
        for index, tool in enumerate(request.tools)
    ]
    tools = [] if choice.mode == api.TOOL_MODE_NONE else list(map(_tool, request.tools, schemas))
    options = _object(request.template_options, "template_options")
    prompt = template.encode(_messages(request), tools, options)
    style, grammar = template.markup.call_style, None
    if style and (choice.name or choice.mode == api.TOOL_MODE_REQUIRED):
        enforced = {
            tool.name: enforceable(schemas[index], f"tools[{index}].parameters")
            for index, tool in enumerate(request.tools)
            if choice.name in ("", tool.name)
        }
        grammar = style.grammar(enforced, single=bool(choice.name) or choice.single_call)
    may_call = choice.mode != api.TOOL_MODE_NONE and not request.options.HasField("format")
    names = frozenset(tool.name for tool in request.tools if may_call)
    return prompt, ReplyRules(template.markup, names, may_call and choice.single_call, grammar)


async def compile_grammar(
    options: api.GenerationOptions, rules: ReplyRules | None, text: ModelText
) -> Grammar | None:
    """Returns the grammar of a reply, if it has one. A raw prompt has no `rules`."""
    if rules and rules.call_grammar:
        return await text.grammars.compile_calls(rules.call_grammar)
    if options.HasField("format"):
        return await text.grammars.compile_format(options.format)
    return None


def _tool(tool: api.Tool, schema: dict[str, Any]) -> dict[str, Any]:
    parameters = schema or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _messages(request: ChatRequest) -> list[dict[str, Any]]:
    """Templates ask whether a key is there, so fields that are empty are left out."""
    messages = []
    called: dict[str, str] = {}
    for index, turn in enumerate(request.messages):
        calls = []
        for place, call in enumerate(turn.tool_calls):
            field = f"messages[{index}].tool_calls[{place}]"
            if not call.name:
                raise RequestError.about(f"{field}.name", "is empty; it must be the name of a tool")
            arguments = _object(call.arguments, f"{field}.arguments")
            function = {"name": call.name, "arguments": arguments}
            calls.append({"id": call.id, "type": "function", "function": function})
            called[call.id] = call.name
        extras = {
            "reasoning_content": turn.reasoning,
            "tool_calls": calls,
            "tool_call_id": turn.tool_call_id,
            "name": turn.name or (turn.tool_call_id and called.get(turn.tool_call_id)),
        }
        message: dict[str, Any] = {"role": turn.role, "content": turn.content}
        messages.append(message | {key: value for key, value in extras.items() if value})
    return messages


def _object(text: str, field: str) -> dict[str, Any]:
    value = parse_json(text, field) if text else {}
    if not isinstance(value, dict):
        raise RequestError.about(field, f"is {text[:40]!r}; it must be a JSON object")
    return value
