"""Translates the body of /v1/messages into our chat request."""

import re
from collections.abc import Iterable

import msgspec
from msgspec import Raw, Struct

from ggufleet.errors import RequestError
from ggufleet.rpc.status import UnknownSessionError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.anthropic import bodies
from ggufleet_coordinator.api.http.body import text_of
from ggufleet_coordinator.api.http.conversation import Conversation
from ggufleet_coordinator.api.http.errors import FieldNames
from ggufleet_coordinator.api.http.options import generation_options, tool_choice

_NAMES = {
    r"(tools\[\d+])\.parameters": r"\1.input_schema",
    r"stop\b": "stop_sequences",
    "template_options": "chat_template_kwargs",
    "reasoning_effort": "output_config.effort",
    "max_reasoning_tokens": "thinking.budget_tokens",
    "continue_final_message": "messages",
}

_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: *\w+=[^;\s]*;)*\s*")
"""Claude Code begins its system prompt so. It differs in each request, which defeats the cache."""


class _InvalidInput(Struct, forbid_unknown_fields=True):
    text: str = msgspec.field(name=bodies.INVALID_JSON)


def chat_request(body: bodies.MessagesBody) -> tuple[api.ChatRequest, FieldNames]:
    if body.thread and body.thread.type == "continue":
        # On this code Anthropic's client sends the whole conversation, which the cache makes cheap.
        raise UnknownSessionError.about(
            "thread", "is not kept; send the whole conversation", code="thread_not_found"
        )
    conversation = Conversation()
    system = body.system if isinstance(body.system, str) else _text(body.system or ())
    if header := _BILLING_HEADER.match(system):
        system = system[header.end() :]
    if system:
        conversation.add("system", [api.Message(role="system", content=system)])
    for index, message in enumerate(body.messages):
        add = _add_assistant if message.role == "assistant" else _add_other
        add(conversation, message, f"messages[{index}]")
    messages = conversation.messages()
    if messages and messages[-1] == api.Message(role="assistant"):
        messages.pop()  # An empty prefill is none.

    config = body.output_config or bodies.OutputConfig()
    formats = {"output_config.format": config.format, "output_format": body.output_format}
    schemas = {f"{name}.schema": text_of(each.schema) for name, each in formats.items() if each}
    options, names = generation_options(body, {}, schemas)
    options.stop.extend(filter(None, body.stop_sequences or ()))
    request = api.ChatRequest(
        model=body.model or "",
        messages=messages,
        options=options,
        tools=map(_tool, body.tools or ()),
        tool_choice=_tool_choice(body.tool_choice or bodies.ToolChoice()),
        template_options=text_of(body.chat_template_kwargs),
        continue_final_message=bool(messages) and messages[-1].role == "assistant",
        reasoning_effort=config.effort or "",
    )
    if body.thinking and body.thinking.type == "disabled":
        request.reasoning_effort = "none"
    elif body.thinking:
        # An effort is what switches thinking on in a template that has it off by default.
        request.reasoning_effort = config.effort or "medium"
        if body.thinking.budget_tokens not in (None, -1):
            request.max_reasoning_tokens = body.thinking.budget_tokens or 0
    return request, {**names, **conversation.field_names(), **_NAMES}


def _add_assistant(conversation: Conversation, message: bodies.Message, source: str) -> None:
    turn = conversation.assistant(source)
    for index, block in enumerate(_blocks(message)):
        if isinstance(block, bodies.Text):
            turn.text.append(block.text)
        elif isinstance(block, bodies.Thought):
            turn.reasoning.append(block.thinking)
        elif isinstance(block, bodies.ToolUse):
            arguments = _arguments(block.input)
            turn.calls.append(api.ToolCall(id=block.id, name=block.name, arguments=arguments))
        elif not isinstance(block, bodies.RedactedThought):
            raise _misplaced(source, index, "cannot be in an assistant's message")


def _add_other(conversation: Conversation, message: bodies.Message, source: str) -> None:
    """Tool results become messages of their own, ahead of the text that comes with them."""
    results, texts = [], []
    for index, block in enumerate(_blocks(message)):
        if isinstance(block, bodies.ToolResult):
            results.append(_tool_result(block))
        elif isinstance(block, bodies.Text | bodies.Document):
            texts.append(block)
        else:
            raise _misplaced(source, index, "can only be in an assistant's message")
    conversation.add(source, results)
    if texts or not results:
        conversation.add(source, [api.Message(role=message.role, content=_text(texts))])


def _blocks(message: bodies.Message) -> list[bodies.ContentBlock]:
    return [bodies.Text(message.content)] if isinstance(message.content, str) else message.content


def _misplaced(source: str, index: int, reason: str) -> RequestError:
    return RequestError.about(f"{source}.content[{index}]", f"is of a type that {reason}")


def _tool_result(block: bodies.ToolResult) -> api.Message:
    content = block.content if isinstance(block.content, str) else _text(block.content or ())
    # No chat template has a flag for a failed call, so the text has to say it.
    content = f"Error: {content}" if block.is_error else content
    return api.Message(role="tool", tool_call_id=block.tool_use_id, content=content)


def _text(blocks: Iterable[bodies.Text | bodies.Document | bodies.ToolReference]) -> str:
    lines: list[str] = []
    for block in blocks:
        if isinstance(block, bodies.Document):
            lines += filter(None, (block.title, block.context, block.source.data))
        else:
            lines.append(block.text if isinstance(block, bodies.Text) else block.tool_name)
    return "\n".join(lines)


def _arguments(input: Raw) -> str:
    try:
        return msgspec.json.decode(input, type=_InvalidInput).text
    except msgspec.ValidationError:
        return text_of(input)


def _tool(tool: bodies.Tool) -> api.Tool:
    examples = [f"Example input: {text_of(each)}" for each in tool.input_examples or ()]
    return api.Tool(
        name=tool.name,
        description="\n".join(filter(None, [tool.description, *examples])),
        parameters=text_of(tool.input_schema),
        strict=bool(tool.strict),
    )


def _tool_choice(choice: bodies.ToolChoice) -> api.ToolChoice:
    single = bool(choice.disable_parallel_tool_use)
    if choice.type == "tool":
        return tool_choice("any", single=single, named=("tool_choice.name", choice.name or ""))
    return tool_choice(choice.type, single=single)
