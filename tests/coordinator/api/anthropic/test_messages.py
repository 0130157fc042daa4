"""/v1/messages, through the official package and held to its types."""

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from ggufleet.v1.worker_pb2 import Failure
from tests.coordinator.api.wire import CHAT, HELLO, MESSAGES, anthropic_of, call, events
from tests.coordinator.mock_worker import CACHED_TOKENS, CONTEXT
from tests.ggufleet.client.fleets import THOUGHT_AND_CALLS, WEATHER, last_prompt
from tests.tiny import IM_END

TOOLS = [
    {
        "name": "weather",
        "description": WEATHER["description"],
        "input_schema": WEATHER["parameters"],
    }
]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, claude):
    def ask(messages=HELLO, max_tokens=500, **options):
        options |= {"model": "mock", "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return Message.model_validate(claude.messages.create(**options).to_dict())
        with claude.messages.stream(**options) as stream:
            return Message.model_validate(stream.get_final_message().to_dict())

    return ask


def test_an_answer_and_its_usage(ask, claude, worker):
    worker.say(b"Hi", IM_END)
    message = ask(system="Be kind.")
    assert ([block.text for block in message.content], message.stop_reason) == (["Hi"], "end_turn")
    assert last_prompt(worker) == "system\nBe kind.\nuser\nHello\nassistant\n"
    usage, prompt = message.usage, len(worker.sequences[-1].start.tokens)
    assert (usage.input_tokens, usage.output_tokens) == (prompt - CACHED_TOKENS, 3)
    assert usage.cache_read_input_tokens == CACHED_TOKENS
    count = claude.messages.count_tokens(model="mock", messages=HELLO, system="Be kind.")
    assert count.input_tokens == prompt


def test_stop_reasons(ask, worker):
    worker.say(b"abc")
    assert ask(max_tokens=2).stop_reason == "max_tokens"
    stopped = ask(stop_sequences=["bc"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "bc")
    room = CONTEXT - len(worker.sequences[-1].start.tokens)
    full = [{"role": "user", "content": "Hello" + "z" * (room - 2)}]
    assert ask(full).stop_reason == "model_context_window_exceeded"


def test_the_events_on_the_wire(coordinator, worker):
    worker.say(*THOUGHT_AND_CALLS)
    raw = events(coordinator, MESSAGES, {"messages": HELLO, "tools": TOOLS})
    seen = map(TypeAdapter(RawMessageStreamEvent).validate_python, raw)
    outline = [(e.type, getattr(e, "index", None)) for e in seen if e.type != "content_block_delta"]
    blocks = [(f"content_block_{edge}", i) for i in range(3) for edge in ("start", "stop")]
    assert outline == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_thinking_and_calls_come_out_and_go_back(ask, worker):
    worker.say(*THOUGHT_AND_CALLS)
    message = ask(tools=TOOLS, thinking={"type": "adaptive"})
    thought, *calls = message.content
    assert (message.stop_reason, thought.thinking, bool(thought.signature)) == (
        "tool_use",
        "Hmm.",
        True,
    )
    assert [each.input for each in calls] == [{"city": "Oslo"}, {"city": "Lima"}]

    results = [
        {
            "type": "tool_result",
            "tool_use_id": calls[0].id,
            "content": [{"type": "text", "text": "Wet."}],
        },
        {
            "type": "tool_result",
            "tool_use_id": calls[1].id,
            "content": "No data.",
            "is_error": True,
        },
        {"type": "text", "text": "Be brief."},
    ]
    said = {"role": "assistant", "content": message.content}
    ask([*HELLO, said, {"role": "user", "content": results}], tools=TOOLS)
    assert last_prompt(worker).endswith(
        THOUGHT_AND_CALLS[0].decode()
        + "\nuser\n<tool_response>Wet.</tool_response>"
        + "\nuser\n<tool_response>Error: No data.</tool_response>\nuser\nBe brief.\nassistant\n"
    )


def test_a_cut_call_keeps_its_arguments_and_is_taken_back(claude, coordinator, worker):
    script = b'<tool_call>\n{"name": "weather", "arguments": {"city": "Os'
    worker.say(script)
    options = {"model": "mock", "tools": TOOLS, "max_tokens": len(script)}
    message = claude.messages.create(messages=HELLO, **options)
    [cut] = message.content
    assert (message.stop_reason, cut.input) == ("max_tokens", {"INVALID_JSON": '{"city": "Os'})

    result = {"type": "tool_result", "tool_use_id": cut.id, "content": "bad JSON"}
    history = [{"role": "assistant", "content": [cut]}, {"role": "user", "content": [result]}]
    claude.messages.create(messages=[*HELLO, *history], **options)
    prompt = last_prompt(worker)
    made = [{"id": cut.id, "function": {"name": "weather", "arguments": '{"city": "Os'}}]
    history = [
        {"role": "assistant", "tool_calls": made},
        {"role": "tool", "tool_call_id": cut.id, "content": "bad JSON"},
    ]
    tools = [{"type": "function", "function": WEATHER}]
    call(coordinator, CHAT, {"messages": [*HELLO, *history], "tools": tools, "max_tokens": 1})
    assert last_prompt(worker) == prompt


def test_a_last_assistant_message_is_a_prefill(ask, worker):
    worker.say(b" Ann", IM_END)
    assert ask([*HELLO, {"role": "assistant", "content": "Dear"}]).content[0].text == " Ann"
    assert last_prompt(worker).endswith("assistant\nDear")


def test_a_request_as_a_coding_agent_sends_it(coordinator, worker):
    cached = {"cache_control": {"type": "ephemeral"}}
    billing = "x-anthropic-billing-header: cc_version=2.1.0.a1; cc_entrypoint=cli; cch=1f2e3;"
    body = {
        "model": "mock",
        "max_tokens": 32000,
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": "Code."} | cached],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"} | cached]}],
        "tools": [TOOLS[0] | cached | {"eager_input_streaming": True}],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    worker.say(b"Hi", IM_END)
    assert events(coordinator, f"{MESSAGES}?beta=true", body)[-1] == {"type": "message_stop"}
    assert last_prompt(worker).endswith("system\nCode.\nuser\nHello\nassistant\n")


def test_a_forced_tool_and_a_format(real):
    class Order(BaseModel):
        paid: bool

    options = {"model": "", "messages": HELLO, "max_tokens": 400, "thinking": {"type": "disabled"}}
    with anthropic_of(real) as claude:
        choice = {"type": "tool", "name": "weather"}
        [use] = claude.messages.create(tools=TOOLS, tool_choice=choice, **options).content
        assert use.input in ({"city": "Oslo"}, {"city": "Lima"})
        assert isinstance(
            claude.messages.parse(output_format=Order, **options).parsed_output, Order
        )


def test_models(claude):
    [model] = claude.models.list()
    assert ModelInfo.model_validate(model.to_dict()).max_input_tokens == CONTEXT
    assert claude.models.retrieve("mock").id == "mock"


def test_errors_raise_the_packages_own(ask, claude, worker):
    with pytest.raises(anthropic.NotFoundError) as failure:
        claude.messages.create(model="other", messages=HELLO, max_tokens=1)
    assert ErrorResponse.model_validate(failure.value.body).request_id == failure.value.request_id
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as failure:
        ask([{"role": "user", "content": "z" * CONTEXT}])
    assert failure.value.body["error"]["code"] == "context_length_exceeded"
    worker.say(b"a", Failure(message="the device is broken"))
    with pytest.raises(anthropic.APIStatusError, match=r"the device is broken.*api_error"):
        ask()


def said(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (said({"type": "image"}), "messages[0].content[0].type", "'image'"),
        (said({"type": "thinking", "thinking": "x"}), "messages[0].content[0]", "assistant's"),
        ({"messages": [{"role": "", "content": "x"}], "system": "x"}, "messages[0].role", "empty"),
        (
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            "tools[0].type",
            "'bash_20250124'",
        ),
        ({"tools": [{"name": "a", "input_schema": []}]}, "tools[0].input_schema", "JSON object"),
        ({"messages": HELLO * 30_000}, "messages", "has 30000 entries"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name", "is empty"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences", "the limit is 64"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens", "is -2"),
        ({"mcp_servers": [{"url": "x"}]}, "mcp_servers", "not supported"),
    ],
)
def test_refusals(coordinator, worker, fields, param, words):
    status, answer = call(coordinator, MESSAGES, {"messages": HELLO} | fields)
    error = ErrorResponse.model_validate(answer).error
    assert (status, error.type, error.param) == (400, "invalid_request_error", param)
    assert (words in error.message, worker.sequences) == (True, [])
