"""Builds protobuf requests from the client's keyword options."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, Required, TypedDict, TypeVar, runtime_checkable

from google.protobuf.message import Message as Proto

from ggufleet.client.messages import function_fields, json_text, message_fields
from ggufleet.client.replies import Reply, ToolCall
from ggufleet.errors import RequestError
from ggufleet.rpc.channel import MAX_MESSAGE_BYTES
from ggufleet.v1 import inference_pb2 as api

_Proto = TypeVar("_Proto", bound=Proto)


@runtime_checkable
class _PydanticModel(Protocol):
    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


class _PydanticObject(Protocol):
    def model_dump(self) -> dict[str, Any]: ...


Schema = Mapping[str, Any] | str | type[_PydanticModel]
"""A JSON Schema, its JSON text, or a Pydantic model's class."""


class Tool(TypedDict, total=False):
    """A function that the model may call. OpenAI's {"type": "function", ...} will do as well."""

    name: Required[str]
    description: str
    parameters: Schema
    strict: bool
    """Holds a call's arguments to `parameters`, even where the model was free not to call."""


class Message(TypedDict, total=False):
    """One turn of a conversation. A Reply may stand in for an assistant's."""

    role: Required[str]
    content: str
    reasoning: str
    tool_calls: Sequence[ToolCall]
    tool_call_id: str
    """In a "tool" turn, whose content is the result: the call that it answers."""
    name: str


Conversation = str | Sequence[Message | Mapping[str, Any] | Reply | _PydanticObject]
"""The turns so far, or one user's message. Turns may be OpenAI's, as dicts or its SDK's objects."""


class Options(TypedDict, total=False):
    """How tokens are chosen and when a reply ends. None is the same as leaving one out."""

    model: str | None
    """May be left out while the fleet serves only one."""
    temperature: float | None
    """Divides the logits. 0 is greedy. Default 1."""
    top_k: int | None
    """Keeps only the k likeliest tokens."""
    top_p: float | None
    """Of what top_k left, keeps the fewest likeliest tokens that reach this share."""
    min_p: float | None
    """Keeps only tokens at least this many times as likely as the likeliest."""
    repetition_penalty: float | None
    """Above 1, discourages the tokens of the prompt and the reply."""
    frequency_penalty: float | None
    """Taken from a token's logit for each time that it is in the reply."""
    presence_penalty: float | None
    """Taken from a token's logit if it is in the reply."""
    logit_bias: Mapping[int, float] | None
    """Added to logits, by token id. -inf rules a token out."""
    seed: int | None
    """Makes the reply repeatable. Without it one is drawn, and Finish reports it."""
    n: int | None
    """How many choices to generate. Those after the first are in Reply.other_choices."""
    max_tokens: int | None
    """Default: until the context is full."""
    stop: str | Sequence[str] | None
    """The reply's text ends before the first of these."""
    stop_ids: Sequence[int] | None
    """The reply ends with the first of these tokens."""
    ignore_eos: bool | None
    """Generates past end-of-turn tokens."""
    time_limit_seconds: float | None
    """Ends the reply with what it has by then, where a call's `timeout` fails it."""
    logprobs: bool | None
    """Fills Reply.logprobs."""
    top_logprobs: int | None
    """Fills Reply.tokens, each with this many top logprobs."""
    prompt_logprobs: int | None
    """Fills Reply.prompt likewise. With it, max_tokens=0 only scores the prompt."""
    json_schema: Schema | None
    """The text is JSON that fits this; {} allows any. It excludes regex, choices, lark and gbnf."""
    regex: str | None
    """The whole text matches this."""
    choices: Sequence[str] | None
    """The text is one of these."""
    choice_probabilities: bool | None
    """With `choices`, fills Reply.choice_probabilities."""
    lark: str | None
    """The text follows this grammar, in llguidance's dialect of Lark."""
    gbnf: str | None
    """The text follows this grammar, in llama.cpp's GBNF."""


class ChatOptions(Options, total=False):
    """The Options of any request, and those that only a chat has."""

    tools: Sequence[Tool | Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Tool | Mapping[str, Any] | None
    """Whether the model calls a tool, or the one that it must call. Default "auto"."""
    single_call: bool | None
    """The reply makes at most one call."""
    template_options: Mapping[str, Any] | None
    """Variables for the chat template, such as {"enable_thinking": False}."""
    stream_arguments: bool | None
    """A call comes in parts as it is made. One that is cut short may then not be valid JSON."""
    calls_with_format: bool | None
    """With tools and a format, the model may still call a tool rather than answer."""
    continue_final_message: bool | None
    """The reply goes on from the last message, which is the assistant's and is unfinished."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    """How hard the model thinks, if its template reads this."""
    max_reasoning_tokens: int | None
    """After this many tokens the reasoning is closed, and the model answers."""


_FORMATS = tuple(field.name for field in api.Format.DESCRIPTOR.fields)
_CHAT_FIELDS = "continue_final_message", "reasoning_effort", "max_reasoning_tokens"
_TOOL_SWITCHES = "single_call", "stream_arguments", "calls_with_format"
_TOOL_MODES = {
    "auto": api.TOOL_MODE_UNSPECIFIED,
    "none": api.TOOL_MODE_NONE,
    "required": api.TOOL_MODE_REQUIRED,
}


def generate_request(kind: type[_Proto], prompt: str | Sequence[int], options: Options) -> _Proto:
    if isinstance(prompt, str):
        return _request(kind, _given(options), text=prompt)
    return _request(kind, _given(options), tokens={"ids": prompt})


def chat_request(kind: type[_Proto], messages: Conversation, options: ChatOptions) -> _Proto:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    given = _given(options)
    variables = given.pop("template_options", None)
    switches = {name: given.pop(name, None) for name in _TOOL_SWITCHES}
    return _request(
        kind,
        given,
        messages=[message_fields(each, f"messages[{i}]") for i, each in enumerate(messages)],
        tools=[_tool(each, f"tools[{i}]") for i, each in enumerate(given.pop("tools", ()))],
        tool_choice=_tool_choice(given.pop("tool_choice", "auto"), switches),
        template_options=json_text("template_options", variables) if variables else None,
        **{name: given.pop(name, None) for name in _CHAT_FIELDS},
    )


def build(kind: type[_Proto], /, **fields: Any) -> _Proto:
    """Make a message one field at a time so that a refusal can name the field."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise RequestError.about(name, f"cannot be sent: {error}") from None
    if (size := message.ByteSize()) > MAX_MESSAGE_BYTES:
        raise RequestError(f"the request has {size} bytes, which is too many to send")
    return message


def _given(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _request(kind: type[_Proto], given: dict[str, Any], **fields: Any) -> _Proto:
    model = given.pop("model", None)
    if isinstance(stop := given.get("stop"), str):
        given["stop"] = [stop]
    given |= {f"{name}_is_set": True for name in ("top_k", "min_p") if given.get(name) == 0}
    probabilities = given.pop("choice_probabilities", False)
    if probabilities and "choices" not in given:
        raise RequestError.about("choice_probabilities", "is true; it needs choices")
    if formats := {name: given.pop(name) for name in _FORMATS if name in given}:
        given["format"] = _format(formats, probabilities)
    return build(kind, model=model, options=build(api.GenerationOptions, **given), **fields)


def _format(formats: dict[str, Any], probabilities: bool) -> api.Format:
    if len(formats) > 1:
        raise RequestError(f"{' and '.join(formats)} are given; a reply has only one format")
    [(name, value)] = formats.items()
    if name == "json_schema":
        value = _schema(name, value)
    elif name == "choices":
        if isinstance(value, str):  # Protobuf would make a choice of each character.
            raise RequestError.about("choices", "is a string; it must be a list of strings")
        value = {"texts": value, "probabilities": probabilities}
    return build(api.Format, **{name: value})


def _tool(tool: object, path: str) -> object:
    fields = function_fields(tool, path)
    if isinstance(fields, dict) and fields.get("parameters") is not None:
        fields["parameters"] = _schema(f"{path}.parameters", fields["parameters"])
    return fields


def _tool_choice(choice: object, switches: dict[str, Any]) -> api.ToolChoice:
    match function_fields(choice, "tool_choice"):
        case {"name": name}:
            return build(api.ToolChoice, name=name, **switches)
        case str(mode) if mode in _TOOL_MODES:
            return build(api.ToolChoice, mode=_TOOL_MODES[mode], **switches)
    raise RequestError.about(
        "tool_choice", f"is {choice!r}; it must be auto, none, required or a tool"
    )


def _schema(field: str, schema: Schema) -> str:
    if isinstance(schema, str):
        return schema
    return json_text(field, _closed(schema) if isinstance(schema, _PydanticModel) else schema)


def _closed(model: _PydanticModel) -> dict[str, Any]:
    """Forbid the extra keys that Pydantic would drop, since a model can invent them for ever."""
    schema = model.model_json_schema()
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema
