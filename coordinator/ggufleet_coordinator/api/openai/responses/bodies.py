"""The JSON of /v1/responses."""

from typing import Any, ClassVar, Literal

from msgspec import Raw, Struct

from ggufleet_coordinator.api.http.body import NULL, Int32, Strict
from ggufleet_coordinator.api.http.options import GenerationBody
from ggufleet_coordinator.api.openai.bodies import Function, Reasoning


class Part(Struct, gc=False):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = ""
    refusal: str = ""


class ItemHead(Struct, gc=False):
    """The fields that tell an item's kind. A message, or a reference, may leave out its type."""

    type: (
        Literal["message", "reasoning", "function_call", "function_call_output", "item_reference"]
        | None
    ) = None
    role: str | None = None
    id: str | None = None


class MessageItem(Struct, gc=False):
    role: str
    content: str | list[Part]


class ReasoningItem(Struct, gc=False):
    content: list[Part] | None = None
    summary: list[Part] | None = None


class CallItem(Struct, gc=False):
    call_id: str
    name: str
    arguments: Raw = NULL


class CallOutputItem(Struct, gc=False):
    output: str | list[Part]
    call_id: str | None = None
    name: str | None = None


class ItemReference(Struct, gc=False):
    id: str


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem | ItemReference


class FunctionTool(Function, kw_only=True):
    # With defer_loading ignored, the model is shown the tool from the start.
    IGNORED = frozenset({"defer_loading", "output_schema"})
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "allowed_callers": (["direct"],),
        "async": (False,),
    }

    type: Literal["function"]


class NamedTool(Strict, kw_only=True, tag="function"):
    name: str


class AllowedTools(Strict, kw_only=True, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class TextFormat(Strict, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Raw = NULL
    description: str | None = None
    strict: bool | None = None


class TextOptions(Strict, kw_only=True):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(GenerationBody, kw_only=True):
    # max_tool_calls limits only hosted tools. Whatever `truncation` says, no prompt is ever cut.
    IGNORED = GenerationBody.IGNORED | (
        {"client_metadata", "max_tool_calls", "storage_routing", "stream_options", "truncation"}
    )
    UNSUPPORTED = GenerationBody.UNSUPPORTED | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: str | list[Raw] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Int32 | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: Raw = NULL
