"""The JSON of /v1/chat/completions and /v1/completions."""

from typing import Any, ClassVar, Literal

from msgspec import Raw, Struct

from ggufleet_coordinator.api.http.body import NULL, Int32, Strict
from ggufleet_coordinator.api.http.options import GenerationBody


class TextPart(Struct, tag="text", gc=False):
    text: str


class RefusalPart(Struct, tag="refusal", gc=False):
    refusal: str


class ThinkingPart(Struct, tag="thinking", gc=False):
    thinking: str | list[TextPart]


class CalledFunction(Struct, gc=False):
    name: str
    arguments: Raw = NULL
    """OpenAI writes a string of JSON here, and Ollama the object itself."""


class ToolCall(Struct, gc=False):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class Message(Struct, gc=False):
    role: str
    content: str | list[str | TextPart | RefusalPart | ThinkingPart] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    audio: Raw = NULL
    function_call: Raw = NULL

    # Each server has its own name for reasoning, and some clients hang objects on these.
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_text: Any = None
    thinking: Any = None


class Function(Strict, kw_only=True):
    name: str
    description: str | None = None
    parameters: Raw = NULL
    strict: bool | None = None


class Tool(Strict, kw_only=True):
    IGNORED = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class AllowedTools(Strict, kw_only=True):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Strict, kw_only=True):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class JsonSchema(Strict, kw_only=True):
    IGNORED = frozenset({"name", "description", "strict"})

    schema: Raw


class ResponseFormat(Strict, kw_only=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    schema: Raw = NULL
    """llama-server takes a schema here too."""


class StreamOptions(Strict, kw_only=True):
    IGNORED = frozenset({"include_obfuscation"})

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Reasoning(Strict, kw_only=True):
    """The Responses API's options, which OpenRouter and Ollama also take in a chat."""

    IGNORED = frozenset({"summary", "generate_summary"})
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "context": ("auto",),
        "exclude": (False,),
        "mode": ("standard",),
    }

    effort: str | None = None
    max_tokens: Int32 | None = None


class Body(GenerationBody, kw_only=True):
    """The fields that both kinds of completion take."""

    stream_options: StreamOptions | None = None
    n: Int32 | None = None
    best_of: Int32 | None = None
    response_format: ResponseFormat | None = None
    choice_probabilities: bool | None = None


class CompletionBody(Body, kw_only=True):
    UNSUPPORTED = GenerationBody.UNSUPPORTED | {"add_special_tokens": (True,), "suffix": ("",)}

    prompt: str | list[Int32 | str | list[Int32]]
    max_tokens: Int32 | None = 16
    logprobs: Int32 | Literal[False] | None = None
    echo: bool | None = None


class ChatBody(Body, kw_only=True):
    IGNORED = GenerationBody.IGNORED | {"prediction", "store", "verbosity"}
    UNSUPPORTED = GenerationBody.UNSUPPORTED | {
        "add_special_tokens": (False,),
        "audio": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"], []),
        "moderation": (),
        "reasoning_format": ("auto", "deepseek"),
        "web_search_options": (),
    }

    messages: list[Message]
    max_completion_tokens: Int32 | None = None
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required", "any"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Raw = NULL
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    think: bool | str | None = None
    max_reasoning_tokens: Int32 | None = None
    thinking_token_budget: Int32 | None = None
    thinking_budget_tokens: Int32 | None = None
    reasoning_budget_tokens: Int32 | None = None
