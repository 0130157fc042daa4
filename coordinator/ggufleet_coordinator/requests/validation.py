"""What a request may hold, as far as that shows before it is tokenized.

Each refusal names the field, the value and the limit.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from ggufleet.errors import RequestError
from ggufleet.sampling import MAX_ALTERNATIVES, check_bias, check_penalties, check_sampling
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.text.conventions import REASONING_EFFORTS

MAX_REQUEST_BYTES = 2 * 2**20
"""This is about 500,000 tokens of prose. Tokenizing takes a second and 150 MB for each MiB."""
MAX_MESSAGES = 4096
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 4096
"""This limit is on all stop strings together."""
MAX_STOP_IDS = 256
MAX_CHOICES = 128
MAX_FORMAT_BYTES = 2**17
MAX_FORMAT_CHOICES = 4096
MAX_SCORED_CHOICES = 128
MAX_INPUTS = 2048
"""This limit is on the texts to embed, or the documents to rank."""
MAX_TOOLS = 256
MAX_TOOL_CALLS = 4096
"""This limit is on all messages together."""


_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


def check_request_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise RequestError(f"the request has {size} bytes; the limit is {MAX_REQUEST_BYTES}")


def check_generate(
    request: api.GenerateRequest | api.StreamGenerateRequest,
    vocabulary_size: int,
    context_length: int,
) -> None:
    if not request.HasField("prompt"):
        raise RequestError.about("prompt", "is not set; give text or tokens")
    _check_options(request.options, vocabulary_size)
    # A prompt that is too long is refused for that, without the cost of reading it.
    if request.HasField("tokens") and len(request.tokens.ids) <= context_length:
        check_token_ids("tokens.ids", request.tokens.ids, vocabulary_size)


def check_chat(request: api.ChatRequest | api.StreamChatRequest, vocabulary_size: int) -> None:
    _check_options(request.options, vocabulary_size)
    check_conversation(request)


def check_embed(request: api.EmbedRequest) -> None:
    if request.texts and request.tokens:
        raise RequestError.about("tokens", "is given beside texts; give only one of them")
    field = "tokens" if request.tokens else "texts"
    if not 0 < (count := len(getattr(request, field))) <= MAX_INPUTS:
        raise RequestError.about(field, f"has {count} entries; it must have from 1 to {MAX_INPUTS}")
    if request.HasField("max_tokens"):
        _check_least("max_tokens", request.max_tokens, 1)


def check_embed_fits(request: api.EmbedRequest, dimensions: int, vocabulary_size: int) -> None:
    if request.HasField("dimensions"):
        _check_range("dimensions", request.dimensions, 1, dimensions)
    try:
        for index, row in enumerate(request.tokens):
            check_token_ids(f"tokens[{index}].ids", row.ids, vocabulary_size)
    except RequestError as error:  # LangChain sends the ids of OpenAI's tokenizer by default.
        cure = "Send text rather than another tokenizer's ids"
        raise RequestError(f"{error}. {cure}", field=error.field) from None


def check_rerank(request: api.RerankRequest) -> None:
    _check_count("documents", len(request.documents), MAX_INPUTS)
    _check_least("top_n", request.top_n, 0)
    if request.HasField("max_document_tokens"):
        _check_least("max_document_tokens", request.max_document_tokens, 1)


def check_conversation(request: api.ChatRequest | api.StreamChatRequest) -> None:
    """Check all that goes into a chat's prompt."""
    check_messages(request.messages)
    _check_tools(request)
    if (effort := request.reasoning_effort) and effort not in REASONING_EFFORTS:
        raise RequestError.about(
            "reasoning_effort",
            f"is {effort[:40]!r}; it must be one of {', '.join(REASONING_EFFORTS)}",
        )
    if (budget := request.max_reasoning_tokens) < 0:
        raise RequestError.about("max_reasoning_tokens", f"is {budget}; it must be at least 0")


def _check_options(options: api.GenerationOptions, vocabulary_size: int) -> None:
    temperature, top_p, repetition = defaulted(options)
    check_sampling(temperature, options.top_k, top_p, options.min_p)
    check_penalties(repetition, options.frequency_penalty, options.presence_penalty)
    check_bias(options.logit_bias, vocabulary_size)
    least = 0 if options.HasField("prompt_logprobs") else 1
    if options.HasField("max_tokens") and options.max_tokens < least:
        raise RequestError.about(
            "max_tokens", f"is {options.max_tokens}; it must be at least {least}"
        )
    seconds = options.time_limit_seconds
    if options.HasField("time_limit_seconds") and not 0 < seconds < math.inf:
        raise RequestError.about(
            "time_limit_seconds", f"is {seconds:g}; it must be finite and above 0"
        )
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
        if options.format.choices.probabilities:
            _check_scored_choices(options)
        if options.ignore_eos:
            raise RequestError.about("ignore_eos", "is true; it must be false with a format")


def defaulted(options: api.GenerationOptions) -> tuple[float, float, float]:
    """The options whose default is 1: temperature, top-p and the repetition penalty."""
    return (
        options.temperature if options.HasField("temperature") else 1.0,
        options.top_p if options.HasField("top_p") else 1.0,
        options.repetition_penalty if options.HasField("repetition_penalty") else 1.0,
    )


def check_messages(messages: Sequence[api.Message]) -> None:
    if not 0 < (count := len(messages)) <= MAX_MESSAGES:
        raise RequestError.about(
            "messages", f"has {count} entries; it must have from 1 to {MAX_MESSAGES}"
        )
    calls = 0
    for index, message in enumerate(messages):
        calls += len(message.tool_calls)
        if not message.role:
            raise RequestError.about(
                f"messages[{index}].role", "is empty; it must be a role such as system or user"
            )
    if calls > MAX_TOOL_CALLS:
        raise RequestError(
            f"tool_calls, in all messages together, has {calls} entries; "
            f"the limit is {MAX_TOOL_CALLS}",
            field="messages",
        )


def _check_tools(request: api.ChatRequest | api.StreamChatRequest) -> None:
    _check_count("tools", len(request.tools), MAX_TOOLS)
    names = set()
    for index, tool in enumerate(request.tools):
        if not _TOOL_NAME.fullmatch(tool.name):
            raise RequestError.about(
                f"tools[{index}].name",
                f"is {tool.name[:130]!r}; it must be from 1 to 128 ASCII "
                "letters, digits, '_', '-' or '.'",
            )
        if tool.name in names:
            raise RequestError.about(f"tools[{index}].name", f"is {tool.name!r}; it must be unique")
        names.add(tool.name)
        _check_bytes(f"tools[{index}].parameters", len(tool.parameters.encode()))

    mode, name = request.tool_choice.mode, request.tool_choice.name
    if mode not in api.ToolMode.values():
        raise RequestError.about("tool_choice.mode", f"is {mode}; it must be a ToolMode")
    if name and name not in names:
        raise RequestError.about(
            "tool_choice.name", f"is {name[:130]!r}; it must be the name of a tool"
        )
    if name and mode == api.TOOL_MODE_NONE:
        raise RequestError.about(
            "tool_choice.name", f"is {name!r}; it must be empty when the mode is none"
        )
    if name or mode == api.TOOL_MODE_REQUIRED:
        if not names:
            raise RequestError.about(
                "tools", "has 0 entries; it must have at least 1 when one is required"
            )
        if request.options.HasField("format") and not request.tool_choice.calls_with_format:
            raise RequestError.about(
                "format", "is set; it must be left out when a tool is required"
            )
        if request.options.ignore_eos:
            raise RequestError.about(
                "ignore_eos", "is true; it must be false when a tool is required"
            )
    elif (
        request.options.ignore_eos
        and mode != api.TOOL_MODE_NONE
        and any(tool.strict for tool in request.tools)
    ):
        raise RequestError.about("ignore_eos", "is true; it must be false with a strict tool")


def check_token_ids(field: str, ids: Sequence[int], vocabulary_size: int) -> None:
    array = np.asarray(ids, np.int32)
    if not len(array) or int(array[array.view(np.uint32).argmax()]) in range(vocabulary_size):
        return  # As an unsigned number, a negative id would have been the highest.
    outside = (array < 0) | (array >= vocabulary_size)
    index = int(outside.argmax())
    _check_range(f"{field}[{index}]", ids[index], 0, vocabulary_size - 1)


def _check_stops(stops: Sequence[str]) -> None:
    if len(stops) > MAX_STOPS:
        raise RequestError.about("stop", f"has {len(stops)} strings; the limit is {MAX_STOPS}")
    lengths = [len(stop) for stop in stops]
    if 0 in lengths:
        raise RequestError.about(
            f"stop[{lengths.index(0)}]", "is empty; it must have at least 1 character"
        )
    if sum(lengths) > MAX_STOP_CHARACTERS:
        raise RequestError.about(
            "stop", f"has {sum(lengths)} characters in all; the limit is {MAX_STOP_CHARACTERS}"
        )


def _check_format(format: api.Format) -> None:
    kind = format.WhichOneof("kind")
    if kind is None:
        raise RequestError.about(
            "format", "is empty; it must have a schema, a regex, choices or a grammar"
        )
    if kind != "choices":
        _check_bytes(f"format.{kind}", len(getattr(format, kind).encode()))
    elif not 0 < (count := len(format.choices.texts)) <= MAX_FORMAT_CHOICES:
        raise RequestError.about(
            "format.choices", f"has {count} entries; it must have from 1 to {MAX_FORMAT_CHOICES}"
        )
    else:
        _check_bytes("format.choices", format.choices.ByteSize())


def _check_scored_choices(options: api.GenerationOptions) -> None:
    texts = options.format.choices.texts
    if len(texts) > MAX_SCORED_CHOICES:
        raise RequestError.about(
            "format.choices",
            f"has {len(texts)} entries; with probabilities the limit is {MAX_SCORED_CHOICES}",
        )
    if "" in texts:
        raise RequestError.about("format.choices", "has an empty text, which cannot be scored")
    if options.n > 1:
        raise RequestError.about("n", f"is {options.n}; it must be 1 with choices' probabilities")


def _check_bytes(field: str, size: int) -> None:
    if size > MAX_FORMAT_BYTES:
        raise RequestError.about(field, f"has {size} bytes; the limit is {MAX_FORMAT_BYTES}")


def _check_count(field: str, count: int, most: int) -> None:
    if count > most:
        raise RequestError.about(field, f"has {count} entries; the limit is {most}")


def _check_least(field: str, value: int, least: int) -> None:
    if value < least:
        raise RequestError.about(field, f"is {value}; it must be at least {least}")


def _check_range(field: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise RequestError.about(field, f"is {value}; it must be from {least} to {most}")
