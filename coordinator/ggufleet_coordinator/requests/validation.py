"""What a request may hold. Each refusal names the field, the value and the limit."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggufleet.errors import RequestError
from ggufleet.sampling import MAX_ALTERNATIVES, check_bias, check_penalties, check_sampling
from ggufleet.v1 import inference_pb2 as api

MAX_REQUEST_BYTES = 2 * 2**20
"""About 500,000 tokens of prose. Tokenizing takes a second and 150 MB for each MiB."""
MAX_MESSAGES = 4096
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 4096
"""In all of them together."""
MAX_STOP_IDS = 256
MAX_CHOICES = 128
MAX_PROMPT_LOGPROBS = 2**19
"""Alternatives included. They travel in one message, at about 25 bytes each."""
MAX_WHOLE_LOGPROBS = 3 * 2**19
"""Of the choices of a reply that is not streamed. With the prompt's, they fit a gRPC message."""
MAX_FORMAT_BYTES = 2**17
MAX_FORMAT_CHOICES = 4096
MAX_JSON_DEPTH = 64
MAX_TOOLS = 256
MAX_TOOL_CALLS = 4096
"""In all messages together."""

_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_DECODER = json.JSONDecoder()


def check_request_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise RequestError(f"the request has {size} bytes; the limit is {MAX_REQUEST_BYTES}")


def check_options(options: api.GenerationOptions, vocabulary_size: int) -> None:
    temperature, top_p, repetition = defaulted(options)
    check_sampling(temperature, options.top_k, top_p, options.min_p)
    check_penalties(repetition, options.frequency_penalty, options.presence_penalty)
    check_bias(options.logit_bias, vocabulary_size)
    least = 0 if options.HasField("prompt_logprobs") else 1
    if options.HasField("max_tokens") and options.max_tokens < least:
        raise RequestError(f"max_tokens is {options.max_tokens}; it must be at least {least}")
    seconds = options.time_limit_seconds
    if options.HasField("time_limit_seconds") and not 0 < seconds < math.inf:
        raise RequestError(f"time_limit_seconds is {seconds:g}; it must be finite and above 0")
    if options.HasField("n"):
        _check_range("n", options.n, 1, MAX_CHOICES)
    _check_range("top_logprobs", options.top_logprobs, 0, MAX_ALTERNATIVES)
    _check_range("prompt_logprobs", options.prompt_logprobs, 0, MAX_ALTERNATIVES)
    _check_stops(options.stop)
    if options.stop_ids:
        _check_count("stop_ids", len(options.stop_ids), MAX_STOP_IDS)
        check_token_ids("stop_ids", options.stop_ids, vocabulary_size)
    if options.HasField("format"):
        _check_format(options.format)
        if options.ignore_eos:
            raise RequestError("ignore_eos is true; it must be false with a format")


def defaulted(options: api.GenerationOptions) -> tuple[float, float, float]:
    """The options whose default is 1: temperature, top-p and the repetition penalty."""
    return (
        options.temperature if options.HasField("temperature") else 1.0,
        options.top_p if options.HasField("top_p") else 1.0,
        options.repetition_penalty if options.HasField("repetition_penalty") else 1.0,
    )


def check_messages(messages: Sequence[api.Message]) -> None:
    if not 0 < (count := len(messages)) <= MAX_MESSAGES:
        raise RequestError(f"messages has {count} entries; it must have from 1 to {MAX_MESSAGES}")
    calls = 0
    for index, message in enumerate(messages):
        calls += len(message.tool_calls)
        if not message.role:
            raise RequestError(
                f"messages[{index}].role is empty; it must be a role such as system or user"
            )
    _check_count("tool_calls, in all messages together,", calls, MAX_TOOL_CALLS)


def check_tools(request: api.ChatRequest | api.StreamChatRequest) -> None:
    _check_count("tools", len(request.tools), MAX_TOOLS)
    names = set()
    for index, tool in enumerate(request.tools):
        if not _TOOL_NAME.fullmatch(tool.name):
            raise RequestError(
                f"tools[{index}].name is {tool.name[:130]!r}; it must be from 1 to 128 ASCII "
                "letters, digits, '_', '-' or '.'"
            )
        if tool.name in names:
            raise RequestError(f"tools[{index}].name is {tool.name!r}; it must be unique")
        names.add(tool.name)
        _check_bytes(f"tools[{index}].parameters", len(tool.parameters.encode()))

    mode, name = request.tool_choice.mode, request.tool_choice.name
    if mode not in api.ToolMode.values():
        raise RequestError(f"tool_choice.mode is {mode}; it must be a ToolMode")
    if name and name not in names:
        raise RequestError(f"tool_choice.name is {name[:130]!r}; it must be the name of a tool")
    if name and mode == api.TOOL_MODE_NONE:
        raise RequestError(f"tool_choice.name is {name!r}; it must be empty when the mode is none")
    if name or mode == api.TOOL_MODE_REQUIRED:
        if not names:
            raise RequestError("tools has 0 entries; it must have at least 1 when one is required")
        if request.options.HasField("format"):
            raise RequestError("format is set; it must be left out when a tool is required")
        if request.options.ignore_eos:
            raise RequestError("ignore_eos is true; it must be false when a tool is required")


def check_prompt_length(length: int, context: int, options: api.GenerationOptions) -> None:
    if length == 0:
        raise RequestError("the prompt has 0 tokens; it must have at least 1")
    if length > context:
        raise RequestError(f"the prompt has {length} tokens; the model's context holds {context}")
    count = length * (1 + options.prompt_logprobs)
    if options.HasField("prompt_logprobs") and count > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"prompt_logprobs is {options.prompt_logprobs}, which for {length} tokens makes "
            f"{count} log-probabilities; the limit is {MAX_PROMPT_LOGPROBS}"
        )


def check_whole_reply(room: int, options: api.GenerationOptions) -> None:
    """`room` is what the prompt leaves of the context.

    One choice is spared, or on a long context no alternatives could be had without max_tokens.
    """
    if options.n > 1 and options.HasField("top_logprobs"):
        most = MAX_WHOLE_LOGPROBS // (options.n * (1 + options.top_logprobs))
        given = options.HasField("max_tokens")
        if room > most and (options.max_tokens > most or not given):
            raise RequestError(
                f"max_tokens is {options.max_tokens if given else 'not set'}; it must be at most "
                f"{most} for a whole reply of {options.n} choices with {options.top_logprobs} "
                "alternatives to a token"
            )


def check_token_ids(field: str, ids: Sequence[int], vocabulary_size: int) -> None:
    array = np.asarray(ids)
    outside = (array < 0) | (array >= vocabulary_size)
    if outside.any():
        index = int(outside.argmax())
        _check_range(f"{field}[{index}]", ids[index], 0, vocabulary_size - 1)


def parse_json(text: str, field: str) -> Any:
    """A value that is of bounded depth, and can be written as JSON and UTF-8 again."""
    value, end = parse_json_at(text, len(text) - len(text.lstrip()), field)
    if text[end:].strip():
        raise RequestError(f"{field} goes on after character {end}; it must be one JSON value")
    return value


def parse_json_at(text: str, start: int, field: str) -> tuple[Any, int]:
    """As parse_json, for the value that begins at `start`. Also returns where it ends."""
    too_deep = RequestError(f"{field} nests more deeply than the limit of {MAX_JSON_DEPTH} levels")
    try:
        value, end = _DECODER.raw_decode(text, start)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise too_deep from None
    except UnicodeEncodeError:
        raise RequestError(f"{field} has a lone surrogate; it must be valid Unicode") from None
    except ValueError as error:
        raise RequestError(f"{field} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        holders = [each for each in level if isinstance(each, dict | list)]
        if not holders:
            return value, end
        level = [x for each in holders for x in (each.values() if isinstance(each, dict) else each)]
    raise too_deep


def _check_stops(stops: Sequence[str]) -> None:
    if len(stops) > MAX_STOPS:
        raise RequestError(f"stop has {len(stops)} strings; the limit is {MAX_STOPS}")
    lengths = [len(stop) for stop in stops]
    if 0 in lengths:
        raise RequestError(f"stop[{lengths.index(0)}] is empty; it must have at least 1 character")
    if sum(lengths) > MAX_STOP_CHARACTERS:
        raise RequestError(
            f"stop has {sum(lengths)} characters in all; the limit is {MAX_STOP_CHARACTERS}"
        )


def _check_format(format: api.Format) -> None:
    kind = format.WhichOneof("kind")
    if kind is None:
        raise RequestError("format is empty; it must have a schema, a regex, choices or a grammar")
    if kind != "choices":
        _check_bytes(f"format.{kind}", len(getattr(format, kind).encode()))
    elif not 0 < (count := len(format.choices.texts)) <= MAX_FORMAT_CHOICES:
        raise RequestError(
            f"format.choices has {count} entries; it must have from 1 to {MAX_FORMAT_CHOICES}"
        )
    else:
        _check_bytes("format.choices", format.choices.ByteSize())


def _check_bytes(field: str, size: int) -> None:
    if size > MAX_FORMAT_BYTES:
        raise RequestError(f"{field} has {size} bytes; the limit is {MAX_FORMAT_BYTES}")


def _check_count(field: str, count: int, most: int) -> None:
    if count > most:
        raise RequestError(f"{field} has {count} entries; the limit is {most}")


def _check_range(field: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise RequestError(f"{field} is {value}; it must be from {least} to {most}")
