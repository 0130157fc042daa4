"""The JSON that a request may hold. Only types are checked here: the limits are those of gRPC."""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from ggufleet.errors import RequestError

_Int = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]

_Unsupported: TypeAlias = None
"""The type of a parameter that would change the answer, and that we cannot honour."""

_ABSENT = Raw(b"null")
"""A Raw is JSON text that is passed on or dropped unparsed, however large."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_SHOWN_CHARACTERS = 100


class _Strict(Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    pass


class TextPart(Struct, gc=False):
    type: Literal["text"]
    text: str


class CalledFunction(Struct, gc=False):
    name: str
    arguments: str


class ToolCall(Struct, gc=False):
    function: CalledFunction
    id: str = ""
    type: Literal["function"] = "function"


class Message(Struct, gc=False):
    """Other fields are dropped, since clients send an answer back with all that they hung on it."""

    role: str
    content: str | list[TextPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    audio: _Unsupported = None
    function_call: _Unsupported = None


class Function(_Strict, kw_only=True):
    name: str
    description: str | None = None
    parameters: Raw = _ABSENT
    strict: bool | None = None


class Tool(_Strict, kw_only=True):
    type: Literal["function"]
    function: Function


class JsonSchema(_Strict, kw_only=True):
    schema: Raw
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_Strict, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(_Strict, kw_only=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Body(_Strict, kw_only=True):
    """What both kinds of completion take."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_k: _Int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[_Int, float] | None = None
    seed: int | None = None
    n: _Int | None = None
    max_tokens: _Int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    user: Raw = _ABSENT


class CompletionBody(Body, kw_only=True):
    prompt: str | list[_Int | str | list[_Int]]
    max_tokens: _Int | None = 16
    logprobs: _Int | None = None
    echo: bool | None = None
    best_of: _Int | None = None
    suffix: _Unsupported = None


class ChatBody(Body, kw_only=True):
    messages: list[Message]
    max_completion_tokens: _Int | None = None
    logprobs: bool | None = None
    top_logprobs: _Int | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Raw = _ABSENT
    modalities: list[Literal["text"]] | None = None

    audio: _Unsupported = None
    function_call: _Unsupported = None
    functions: _Unsupported = None
    moderation: _Unsupported = None
    reasoning_effort: _Unsupported = None
    verbosity: _Unsupported = None
    web_search_options: _Unsupported = None

    # These never change an answer.
    metadata: Raw = _ABSENT
    prediction: Raw = _ABSENT
    prompt_cache_key: Raw = _ABSENT
    prompt_cache_options: Raw = _ABSENT
    prompt_cache_retention: Raw = _ABSENT
    safety_identifier: Raw = _ABSENT
    service_tier: Raw = _ABSENT
    store: Raw = _ABSENT


_Body = TypeVar("_Body", bound=Body)


def parse(kind: type[_Body], payload: bytes) -> _Body:
    """RequestError unless all is well. Its message begins with the field at fault, if one is."""
    try:
        # Decoded first, since msgspec does not check the encoding within a Raw.
        return msgspec.json.decode(payload.decode(), type=kind)
    except msgspec.ValidationError as error:
        raise RequestError(_reword(str(error))) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        fault = _find_fault(payload) or f"the body is not valid JSON: {error}"
        raise RequestError(fault) from None
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None


def text_of(raw: Raw) -> str:
    """Its JSON, or "" for null."""
    return "" if raw == _ABSENT else bytes(raw).decode()


def _reword(complaint: str) -> str:
    """msgspec's "What is wrong - at `$.field`", with the field first."""
    problem, path = complaint, ""
    if place := re.search(r" - at (?:`key` in )?`\$\.?([\w.\[\]]*)`$", complaint, re.ASCII):
        problem, path = complaint[: place.start()], place[1]
    if named := re.fullmatch(r"Object (\w+) \w+ field `(.*)`", problem, re.DOTALL):
        name = named[2][:_SHOWN_CHARACTERS]
        field = f"{path}.{name}" if path else name
        if named[1] == "missing":
            return f"{field} is missing"
        return f"{field} is not a known parameter; leave it out"
    if problem.startswith("Expected `null`"):
        return f"{path} is not supported; leave it out"
    problem = problem.replace("Invalid enum value", "we do not support")[:_SHOWN_CHARACTERS]
    return f"{path or 'the body'} is not valid: {problem[0].lower()}{problem[1:]}"


def _find_fault(payload: bytes) -> str | None:
    """Names the field where a lenient parser reads what JSON forbids."""
    try:
        return next(_faults(json.loads(payload.decode(errors="surrogateescape")), ""), None)
    except (ValueError, RecursionError):
        return None


def _faults(value: object, path: str) -> Iterator[str]:
    field = path.removeprefix(".") or "the body"
    match value:
        case str() if _SURROGATE.search(value):
            yield f"{field} holds a lone surrogate or a stray byte; it must be Unicode, in UTF-8"
        case float() if not math.isfinite(value):
            yield f"{field} is {value}; JSON has only finite numbers"
        case list():
            for index, item in enumerate(value):
                yield from _faults(item, f"{path}[{index}]")
        case dict():
            for key, item in value.items():
                yield from _faults(key, path)
                yield from _faults(item, f"{path}.{key[:_SHOWN_CHARACTERS]}")
