"""OpenAI's messages and tools make the same request as the client's own."""

import pytest
from openai import pydantic_function_tool
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel

from ggufleet import RequestError, ToolCall
from ggufleet.client.options import chat_request
from ggufleet.v1 import inference_pb2 as api
from tests.ggufleet.client.fleets import WEATHER

FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
ANSWER = {
    "role": "assistant",
    "content": None,
    "refusal": None,
    "annotations": [],
    "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}],
}


def request(messages="x", **options):
    return chat_request(api.ChatRequest, messages, options)


@pytest.mark.parametrize(
    "answer",
    [
        ANSWER | {"reasoning_content": "Hmm."},
        ChatCompletionMessage(**ANSWER, reasoning="Hmm."),
        {
            "role": "assistant",
            "thinking": "Hmm.",
            "tool_calls": [{"id": "c1", "function": FUNCTION | {"arguments": {"city": "Oslo"}}}],
        },
    ],
)
def test_a_tool_loop(answer):
    parts = [{"type": "text", "text": "Rain"}, {"type": "text", "text": "today?"}]
    result = {"role": "tool", "tool_call_id": "c1", "content": "Wet."}
    theirs = request(
        [{"role": "user", "content": parts}, answer, result],
        tools=[{"type": "function", "function": WEATHER | {"strict": None}}],
        tool_choice={"type": "function", "function": {"name": "weather"}},
    )
    own = {"role": "assistant", "reasoning": "Hmm.", "tool_calls": [ToolCall(id="c1", **FUNCTION)]}
    history = [{"role": "user", "content": "Rain\ntoday?"}, own, result]
    assert theirs == request(history, tools=[WEATHER], tool_choice=WEATHER)
    assert theirs.messages[1].tool_calls[0].arguments == FUNCTION["arguments"]


def test_the_sdks_strict_tool_and_a_flat_one():
    class Order(BaseModel):
        size: int

    strict, flat = request(
        tools=[pydantic_function_tool(Order), {"type": "function", **WEATHER}]
    ).tools
    assert (strict.name, strict.strict, '"size"' in strict.parameters) == ("Order", True, True)
    assert flat == request(tools=[WEATHER]).tools[0]


def test_a_chats_own_options_reach_their_fields():
    chat = {"continue_final_message": True, "reasoning_effort": "low", "max_reasoning_tokens": 0}
    switches = {"stream_arguments": True, "calls_with_format": True}
    assert request(
        [], choices=["a"], choice_probabilities=True, **chat, **switches
    ) == api.ChatRequest(
        options={"format": {"choices": {"texts": ["a"], "probabilities": True}}},
        tool_choice=switches,
        **chat,
    )


@pytest.mark.parametrize(
    ("message", "options", "field"),
    [
        ({"content": [{"type": "image_url", "image_url": {}}]}, {}, "messages[0].content[0]"),
        ({"content": [7]}, {}, "messages[0].content[0]"),
        ({"contents": "Hi"}, {}, "messages[0].content"),
        ({"content": "", "function_call": FUNCTION}, {}, "messages[0].function_call"),
        ({"tool_calls": [{"type": "custom"}]}, {}, "messages[0].tool_calls[0].type"),
        ({}, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({}, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
        ({}, {"choice_probabilities": True}, "choice_probabilities"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(message, options, field):
    with pytest.raises(RequestError) as refusal:
        request([{"role": "user", **message}], **options)
    assert (refusal.value.code, refusal.value.field) == ("invalid_request", field)


def test_a_bare_string_is_a_text_part_as_it_is_over_http():
    chat = [{"role": "user", "content": ["One", {"type": "text", "text": "two"}]}]
    assert chat_request(api.ChatRequest, chat, {}).messages[0].content == "One\ntwo"
