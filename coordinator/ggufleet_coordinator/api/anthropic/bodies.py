"""The JSON of /v1/messages and /v1/messages/count_tokens."""

from typing import Any, ClassVar, Literal

from msgspec import Raw, Struct

from ggufleet_coordinator.api.http.body import NULL, Int32, Strict
from ggufleet_coordinator.api.http.options import GenerationBody

INVALID_JSON = "INVALID_JSON"
"""A call's input must be an object. Arguments that are none travel as the text under this key."""


class Text(Struct, tag="text", gc=False):
    text: str


class PlainText(Struct, gc=False):
    type: Literal["text"]
    data: str


class Document(Struct, tag="document", gc=False):
    source: PlainText
    title: str | None = None
    context: str | None = None


class ToolReference(Struct, tag="tool_reference", gc=False):
    tool_name: str


class Thought(Struct, tag="thinking", gc=False):
    thinking: str


class RedactedThought(Struct, tag="redacted_thinking", gc=False):
    pass


class ToolUse(Struct, tag="tool_use", gc=False):
    id: str
    name: str
    input: Raw = NULL


class ToolResult(Struct, tag="tool_result", gc=False):
    tool_use_id: str
    content: str | list[Text | Document | ToolReference] | None = None
    is_error: bool | None = None


ContentBlock = Text | Document | Thought | RedactedThought | ToolUse | ToolResult


class Message(Struct, gc=False):
    role: str
    content: str | list[ContentBlock]


class Tool(Strict, kw_only=True):
    # With defer_loading ignored, the model is shown the tool from the start.
    IGNORED = frozenset({"cache_control", "defer_loading", "eager_input_streaming"})
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"allowed_callers": (["direct"],)}

    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Raw = NULL
    input_examples: list[Raw] | None = None
    strict: bool | None = None


class ToolChoice(Strict, kw_only=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Strict, kw_only=True):
    IGNORED = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Int32 | None = None


class OutputFormat(Strict, kw_only=True):
    type: Literal["json_schema"]
    schema: Raw


class OutputConfig(Strict, kw_only=True):
    effort: str | None = None
    format: OutputFormat | None = None


class ContextEdit(Struct, gc=False):
    """Only the edit that drops old thinking is taken, since chat templates decide that anyway."""

    type: Literal["clear_thinking_20251015"]


class ContextManagement(Strict, kw_only=True):
    edits: list[ContextEdit] | None = None


class Thread(Strict, kw_only=True):
    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class MessagesBody(GenerationBody, kw_only=True):
    IGNORED = GenerationBody.IGNORED | {"cache_control", "diagnostics", "inference_geo", "speed"}
    UNSUPPORTED = GenerationBody.UNSUPPORTED | {"container": (), "mcp_servers": ([],)}

    messages: list[Message]
    system: str | list[Text] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    thread: Thread | None = None
    chat_template_kwargs: Raw = NULL
