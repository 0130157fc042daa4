"""Shapes the calls of earlier turns for a template, whoever made them and however they ended."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ggufleet.errors import RequestError
from ggufleet_coordinator.json_text import parse_json
from ggufleet_coordinator.text.roles import Message, usual_role
from ggufleet_coordinator.tool_calls.markup import Markup

INVALID_KEY = "invalid_json"
"""Templates need arguments as an object, so any other text is shown as the value of this key."""

_TOOLS_HEADING = (
    "You can call the following tools. Each is given by its name, what it does, and the JSON "
    "Schema of its arguments."
)


def past_arguments(text: str) -> dict[str, Any]:
    """The arguments of an earlier call, as an object that any template can render."""
    try:
        value = _decode(text) if text.strip() else {}
        if isinstance(value, str):  # Some clients encode the arguments twice.
            value = _decode(value)
    except (ValueError, RecursionError, RequestError):
        return {INVALID_KEY: text}
    if value is None:
        return {}
    return value if isinstance(value, dict) else {INVALID_KEY: text}


def _decode(text: str) -> Any:
    """A number that Python cannot hold stays as it is written, in a string."""
    value = json.loads(text, parse_float=_float, parse_int=_integer, parse_constant=str)
    return parse_json(json.dumps(value), "arguments")


def _float(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def _integer(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def fit_history(messages: list[Message], tools: Sequence[Message], markup: Markup) -> list[Message]:
    """A chat with tools or calls, as this model's template needs it.

    Raises RequestError if the template has no format for calls.
    """
    if not tools and not any("tool_calls" in message for message in messages):
        return messages
    if markup.call_format is None:
        raise RequestError(
            "the model's chat template does not take tools, or writes calls in a form that cannot "
            "be read: leave out tools and tool calls, or use another model or --chat-template"
        )
    if not markup.call_format.several:
        messages = list(_one_call_a_turn(messages))
    messages = list(_with_own_ids(messages, markup))
    return _with_tools_listed(messages, tools) if tools and not markup.shows_tools else messages


def _is_result(message: Message) -> bool:
    return usual_role(message["role"]) == "tool"


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call of a turn becomes a turn of its own, followed by its result."""
    at = 0
    while at < len(messages):
        message, calls = messages[at], messages[at].get("tool_calls", [])
        at += 1
        if len(calls) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while at < len(messages) and _is_result(messages[at]):
            results.setdefault(messages[at].get("tool_call_id", ""), []).append(messages[at])
            at += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": message["role"], "content": ""}
            if results.get(call["id"]):
                yield results[call["id"]].pop(0)
        for unmatched in results.values():
            yield from unmatched


def _with_own_ids(messages: list[Message], markup: Markup) -> Iterator[Message]:
    id_for, count = markup.id_style.id_for, 0
    renamed: dict[str, str] = {}
    for message in messages:
        changes: Message = {}
        for call in message.get("tool_calls", []):
            renamed[call["id"]] = id_for(call["id"], call["function"]["name"], count)
            changes.setdefault("tool_calls", []).append(call | {"id": renamed[call["id"]]})
            count += 1
        if _is_result(message):
            given = message.get("tool_call_id", "")
            if id_ := renamed.get(given, id_for(given, message.get("name", ""), count)):
                changes["tool_call_id"] = id_
        yield message | changes


def _with_tools_listed(messages: list[Message], tools: Sequence[Message]) -> list[Message]:
    """DeepSeek's templates write calls, and leave it to the system prompt to list the tools."""
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    listing = "\n".join([_TOOLS_HEADING, *lines])
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": listing}, *messages]
    return [first | {"content": f"{first['content']}\n\n{listing}"}, *messages[1:]]
