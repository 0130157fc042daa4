"""A chat request, in the terms of templates and grammars."""

from typing import Any

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.grammar.source import enforceable
from ggufleet_coordinator.requests import validation as limits
from ggufleet_coordinator.requests.prepared import Answering
from ggufleet_coordinator.text.template import ChatTemplate

ChatRequest = api.ChatRequest | api.StreamChatRequest


def encode_chat(request: ChatRequest, template: ChatTemplate) -> tuple[list[int], str | None]:
    """The prompt, and the Lark grammar of the reply if a call is required."""
    choice = request.tool_choice
    schemas = [
        _object(tool.parameters, f"tools[{index}].parameters")
        for index, tool in enumerate(request.tools)
    ]
    tools = [] if choice.mode == api.TOOL_MODE_NONE else list(map(_tool, request.tools, schemas))
    options = _object(request.template_options, "template_options")
    prompt = template.encode(_messages(request), tools, options)
    style = template.markup.call_style
    if not (style and (choice.name or choice.mode == api.TOOL_MODE_REQUIRED)):
        return prompt, None
    enforced = {
        tool.name: enforceable(schemas[index], f"tools[{index}].parameters")
        for index, tool in enumerate(request.tools)
        if choice.name in ("", tool.name)
    }
    return prompt, style.grammar(enforced, single=bool(choice.name) or choice.single_call)


def answering(request: ChatRequest, template: ChatTemplate) -> Answering:
    choice = request.tool_choice
    may_call = choice.mode != api.TOOL_MODE_NONE and not request.options.HasField("format")
    names = frozenset(tool.name for tool in request.tools if may_call)
    return Answering(template.markup, names, single_call=may_call and choice.single_call)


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
                raise RequestError(f"{field}.name is empty; it must be the name of a tool")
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
    value = limits.parse_json(text, field) if text else {}
    if not isinstance(value, dict):
        raise RequestError(f"{field} is {text[:40]!r}; it must be a JSON object")
    return value
