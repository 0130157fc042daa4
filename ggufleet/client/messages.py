"""Turns messages and tools, in this client's shape or in OpenAI's, into protobuf fields."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ggufleet.client.replies import Reply, ToolCall
from ggufleet.errors import RequestError

_REASONING_KEYS = "reasoning", "reasoning_content", "thinking"
_UNSUPPORTED_KEYS = "audio", "function_call"
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", *_REASONING_KEYS}


def message_fields(message: object, path: str) -> object:
    """Other keys are dropped, since SDKs hang their own, such as `annotations`, on an answer."""
    if isinstance(message, Reply):
        turn = {"content": message.text, "reasoning": message.reasoning}
        message = {"role": "assistant", **turn, "tool_calls": message.tool_calls}
    if not isinstance(message := _plain(message), Mapping):
        return message  # Protobuf takes one of its own messages, and refuses anything else.
    for key in _UNSUPPORTED_KEYS:
        if message.get(key) is not None:
            raise RequestError.about(f"{path}.{key}", "is not supported; leave it out")
    unknown = [key for key in message if key not in _KNOWN_KEYS and message[key] is not None]
    if unknown and "content" not in message and not message.get("tool_calls"):
        raise RequestError.about(f"{path}.content", f"is missing; is {unknown[0]!r} meant for it?")
    return {
        "role": message.get("role"),
        "content": _text(message.get("content"), f"{path}.content"),
        "reasoning": next((message[key] for key in _REASONING_KEYS if message.get(key)), None),
        "tool_calls": [
            _call_fields(call, f"{path}.tool_calls[{index}]")
            for index, call in enumerate(message.get("tool_calls") or ())
        ],
        "tool_call_id": message.get("tool_call_id"),
        "name": message.get("name"),
    }


def function_fields(wrapper: object, path: str) -> Any:
    """Unwrap OpenAI's {"type": "function", "function": {...}} from a tool, a choice or a call."""
    if not isinstance(wrapper := _plain(wrapper), Mapping):
        return wrapper
    fields = {key: value for key, value in wrapper.items() if value is not None}
    if (kind := fields.pop("type", "function")) != "function":
        raise RequestError.about(f"{path}.type", f"is {kind!r}; only functions are supported")
    if isinstance(fields.get("function"), Mapping):
        fields.update(fields.pop("function"))
    return fields


def json_text(field: str, value: object) -> str:
    try:
        plain = dict(value) if isinstance(value, Mapping) else value
        return json.dumps(plain, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError.about(field, f"cannot be sent: {error}") from None


def _plain(value: object) -> object:
    """The objects of OpenAI's SDK are Pydantic models."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _text(content: object, path: str) -> object:
    if not isinstance(content, list | tuple):
        return content
    texts = []
    for index, part in enumerate(content):
        match _plain(part):
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case other:
                kind = other.get("type") if isinstance(other, Mapping) else type(other).__name__
                raise RequestError.about(
                    f"{path}[{index}]",
                    f'is a part of type {kind!r}; it must be {{"type": "text", "text": ...}}',
                )
    return "\n".join(texts)


def _call_fields(call: object, path: str) -> object:
    if isinstance(call, ToolCall):
        return asdict(call)
    if not isinstance(fields := function_fields(call, path), Mapping):
        return call
    arguments = fields.get("arguments")
    if isinstance(arguments, Mapping):
        arguments = json_text(f"{path}.arguments", arguments)
    return {key: fields.get(key) for key in ("id", "name", "index")} | {"arguments": arguments}
