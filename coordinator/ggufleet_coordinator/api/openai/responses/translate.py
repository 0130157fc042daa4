"""Translates the body of /v1/responses into our chat request."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw

from ggufleet.errors import RequestError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.body import embedded_json, refusal_of, text_of
from ggufleet_coordinator.api.http.conversation import Conversation
from ggufleet_coordinator.api.http.errors import FieldNames
from ggufleet_coordinator.api.http.options import ANY_OBJECT, generation_options, tool_choice
from ggufleet_coordinator.api.openai.bodies import Reasoning
from ggufleet_coordinator.api.openai.responses import bodies
from ggufleet_coordinator.api.openai.translate import keep_allowed_tools, tool_of

_ITEM_KINDS: dict[str, type[bodies.Item]] = {
    "message": bodies.MessageItem,
    "reasoning": bodies.ReasoningItem,
    "function_call": bodies.CallItem,
    "function_call_output": bodies.CallOutputItem,
    "item_reference": bodies.ItemReference,
}

_NAMES = {
    "messages": "input",
    "template_options": "chat_template_kwargs",
    "reasoning_effort": "reasoning.effort",
    "max_reasoning_tokens": "reasoning.max_tokens",
}


def input_items(body: bodies.ResponsesBody) -> list[bodies.Item]:
    if isinstance(body.input, str):
        return [bodies.MessageItem("user", body.input)]
    return [parse_item(raw, f"input[{index}]") for index, raw in enumerate(body.input or ())]


def parse_item(raw: Raw, field: str) -> bodies.Item:
    try:
        head = msgspec.json.decode(raw, type=bodies.ItemHead)
        kind = head.type or ("item_reference" if head.id and not head.role else "message")
        return msgspec.json.decode(raw, type=_ITEM_KINDS[kind])
    except msgspec.ValidationError as error:
        raise refusal_of(error, field) from None


def chat_request(
    body: bodies.ResponsesBody, earlier: Sequence[api.Message], items: Sequence[bodies.Item]
) -> tuple[api.ChatRequest, FieldNames]:
    """`earlier` is the previous response's conversation, and `items` has no references left."""
    if "message.output_text.logprobs" in (body.include or ()):
        raise RequestError.about("include", "asks for logprobs; only completions have them")
    conversation = Conversation()
    if body.instructions:
        conversation.add("instructions", [api.Message(role="system", content=body.instructions)])
    conversation.add("previous_response_id", earlier)
    for index, item in enumerate(items):
        _add_item(conversation, item, f"input[{index}]")
    limits = {"max_output_tokens": body.max_output_tokens}
    options, names = generation_options(body, limits, _schemas(body.text))
    reasoning = body.reasoning or Reasoning()
    request = api.ChatRequest(
        model=body.model or "",
        messages=conversation.messages(),
        options=options,
        tools=map(tool_of, body.tools or ()),
        tool_choice=_tool_choice(body),
        template_options=text_of(body.chat_template_kwargs),
        reasoning_effort=reasoning.effort or "",
        max_reasoning_tokens=None if reasoning.max_tokens == -1 else reasoning.max_tokens,
    )
    if isinstance(body.tool_choice, bodies.AllowedTools):
        allowed = [each.name for each in body.tool_choice.tools]
        names = {**names, **keep_allowed_tools(request, allowed, "tool_choice.tools")}
    return request, {**names, **conversation.field_names(), **_NAMES}


def _add_item(conversation: Conversation, item: bodies.Item, source: str) -> None:
    match item:
        case bodies.MessageItem(role="assistant"):
            conversation.assistant(source).text.append(_text(item.content, ""))
        case bodies.MessageItem():
            role = "system" if item.role == "developer" else item.role
            conversation.add(source, [api.Message(role=role, content=_text(item.content, "\n"))])
        case bodies.ReasoningItem():
            # Another server's item may hold only encrypted content, which no template can show.
            if thought := _text(item.content or item.summary or "", "\n\n"):
                conversation.assistant(source).reasoning.append(thought)
        case bodies.CallItem():
            arguments = embedded_json(item.arguments)
            call = api.ToolCall(id=item.call_id, name=item.name, arguments=arguments)
            conversation.assistant(source).calls.append(call)
        case bodies.CallOutputItem():
            result = api.Message(role="tool", content=_text(item.output, "\n"))
            result.tool_call_id, result.name = item.call_id or "", item.name or ""
            conversation.add(source, [result])


def _text(content: str | list[bodies.Part], separator: str) -> str:
    if isinstance(content, str):
        return content
    return separator.join(part.text or part.refusal for part in content)


def _schemas(text: bodies.TextOptions | None) -> dict[str, str]:
    if text is None or text.format is None:
        return {}
    kind, schema = text.format.type, text_of(text.format.schema)
    if bool(schema) != (kind == "json_schema"):
        raise RequestError.about(
            "text.format.schema", "must hold a schema exactly when the type is json_schema"
        )
    return {"text.format": ANY_OBJECT} if kind == "json_object" else {"text.format.schema": schema}


def _tool_choice(body: bodies.ResponsesBody) -> api.ToolChoice:
    single = body.parallel_tool_calls is False
    if isinstance(body.tool_choice, bodies.NamedTool):
        named = "tool_choice.name", body.tool_choice.name
        return tool_choice("required", single=single, named=named)
    if isinstance(body.tool_choice, bodies.AllowedTools):
        return tool_choice(body.tool_choice.mode, single=single)
    return tool_choice(body.tool_choice, single=single)
