"""Tools and reasoning: read from scripted replies, and enforced on a real worker."""

import json

import jsonschema
import pytest

from ggufleet import RequestError
from tests.coordinator.mock_worker import vocabulary
from tests.coordinator.thinker import (
    CALL,
    END_CALL,
    END_THINK,
    THINK,
    TOOLS,
    VOCABULARY,
    WEATHER,
)
from tests.coordinator.tool_calls.templates import XML, chatml
from tests.ggufleet.client.test_resume import ask, joined, read, resumed
from tests.tiny import IM_END, IM_START

OSLO = CALL, b'\n{"name": "weather", "arguments": {"city": "Oslo"}}\n', END_CALL
CLOCK = CALL, b'\n{"name": "clock", "arguments": {}}\n', END_CALL
TURN = THINK, b"\nHm.\n", END_THINK, b"\n\nLet me see.\n", *OSLO, b"\n", *CLOCK, IM_END


@pytest.fixture
def scripted(scripted_thinker):
    worker, coordinator = scripted_thinker
    return worker, coordinator.client


def calls(reply):
    return [(call.index, call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def test_reasoning_content_and_calls_come_apart_streamed_or_whole(scripted):
    worker, client = scripted
    worker.say(*TURN, wrong=[3, 30])
    whole = client.chat("x", tools=TOOLS, seed=1)
    streamed = client.stream_chat("x", tools=TOOLS, seed=1).result()
    for reply in (whole, streamed):
        assert (reply.reasoning, reply.text) == ("Hm.", "Let me see.")
        assert calls(reply) == [(0, "weather", {"city": "Oslo"}), (1, "clock", {})]
        assert reply.finish.reason == "tool_calls"
    assert whole.tool_calls == streamed.tool_calls
    assert whole.tool_calls[0].id != whole.tool_calls[1].id


def test_a_single_call_ends_the_reply(scripted):
    worker, client = scripted
    worker.say(*TURN)
    reply = client.chat("x", tools=TOOLS, single_call=True)
    assert (calls(reply), reply.finish.reason) == ([(0, "weather", {"city": "Oslo"})], "tool_calls")


def test_with_tools_off_none_is_shown_or_read(scripted):
    worker, client = scripted
    worker.say(*OSLO, IM_END)
    reply = client.chat("x", tools=TOOLS, tool_choice="none")
    assert (reply.tool_calls, reply.finish.reason) == ([], "end_of_turn")
    assert reply.text.startswith("<tool_call>")
    assert reply.finish.prompt_tokens == client.chat("x").finish.prompt_tokens


def test_tools_calls_and_results_go_in_through_the_template(thinker):
    asked = [{"role": "user", "content": "x"}]
    first = thinker.chat(asked, tools=TOOLS, tool_choice=TOOLS[1], logit_bias={THINK: -100})
    [call] = first.tool_calls
    turns = [
        *asked,
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call.id, "content": "noon<|im_end|>"},
    ]
    options = {"template_options": {"enable_thinking": True}, "prompt_logprobs": 0, "max_tokens": 0}
    prompt = thinker.chat(turns, tools=[WEATHER], **options).prompt
    assert "".join(token.text for token in prompt) == (
        f"{json.dumps(WEATHER)}<|im_start|>user:x<|im_end|><|im_start|>assistant:<think>Hm.</think>"
        '<tool_call>{"name": "clock", "arguments": {}}</tool_call><|im_end|>'
        f"<|im_start|>tool clock {call.id}:noon<|im_end|><|im_end|><|im_start|>assistant:<think>"
    )
    ids = [token.id for token in prompt]
    assert (ids.count(IM_START), ids.count(IM_END)) == (4, 3)


@pytest.mark.parametrize(
    ("choice", "names"), [("required", {"weather", "clock"}), (WEATHER, {"weather"})]
)
def test_a_call_is_enforced(thinker, choice, names):
    bias = {THINK: 5, END_THINK: 5, IM_END: 5}
    first = thinker.chat("x", tools=TOOLS, tool_choice=choice, n=12, seed=3, logit_bias=bias)
    replies = [first, *first.other_choices]
    assert {(reply.text, reply.finish.reason) for reply in replies} == {("", "tool_calls")}
    assert any(reply.reasoning for reply in replies)
    made = [call for reply in replies for call in calls(reply)]
    assert {name for _, name, _ in made} == names
    for _, name, arguments in made:
        jsonschema.validate(
            arguments, WEATHER["parameters"] if name == "weather" else {"const": {}}
        )


STRICT = [WEATHER | {"strict": True}, TOOLS[1]]
ANSWER = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
ANSWER["additionalProperties"] = False


def choices(reply):
    return [reply, *reply.other_choices]


def check_calls(replies):
    made = [
        arguments for reply in replies for _, name, arguments in calls(reply) if name == "weather"
    ]
    assert made
    for arguments in made:
        jsonschema.validate(arguments, WEATHER["parameters"])


def test_a_strict_tool_leaves_the_model_free_until_it_calls(thinker):
    options = {"n": 12, "seed": 1, "max_tokens": 300, "single_call": True}
    bias = {CALL: 5, IM_END: 5, THINK: -100}
    replies = choices(thinker.chat("x", tools=STRICT[:1], logit_bias=bias, **options))
    assert {reply.finish.reason for reply in replies} == {"tool_calls", "end_of_turn"}
    assert any(reply.text and reply.tool_calls for reply in replies)
    assert not any("<tool_call>" in reply.text for reply in replies)
    check_calls(replies)


def test_with_a_format_a_reply_is_calls_or_an_answer_if_the_caller_asks(thinker):
    def reply(first, **keys):
        bias = {first: 50, THINK: -100, IM_END: 50}
        return thinker.chat("x", tools=STRICT[:1], json_schema=ANSWER, logit_bias=bias, **keys)

    called = reply(CALL, calls_with_format=True, single_call=True)
    assert (called.text, called.finish.reason) == ("", "tool_calls")
    check_calls([called])
    for answer in (reply(ord("{"), calls_with_format=True), reply(CALL)):
        assert answer.tool_calls == []
        jsonschema.validate(json.loads(answer.text), ANSWER)


@pytest.mark.parametrize("keys", [{}, {"json_schema": ANSWER}], ids=["free", "format"])
def test_reasoning_is_closed_at_its_budget(thinker, keys):
    options = {"template_options": {"enable_thinking": True}, "seed": 1, "max_tokens": 60}
    options["logit_bias"] = {END_THINK: -50, IM_END: -50}
    free = thinker.chat("x", **options, **keys)
    held = thinker.chat("x", max_reasoning_tokens=7, **options, **keys)
    assert END_THINK not in free.token_ids
    assert held.token_ids[:8] == [*free.token_ids[:7], END_THINK]
    assert held.text


def test_a_call_that_breaks_what_no_grammar_enforces_is_an_error(scripted):
    worker, client = scripted
    tags = {"type": "array", "uniqueItems": True}
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"a": tags}}}
    worker.say(CALL, b'\n{"name": "f", "arguments": {"a": [1, 1]}}\n', END_CALL, IM_END)
    with pytest.raises(RequestError, match="uniqueItems") as caught:
        client.chat("x", tools=[tool])
    assert caught.value.code == "schema_violation"
    assert calls(client.chat("x", tools=[tool | {"strict": False}])) == [(0, "f", {"a": [1, 1]})]


def test_a_call_in_unclosed_reasoning_is_a_call(scripted):
    worker, client = scripted
    worker.say(THINK, b"\nHm.\n", *OSLO, IM_END)
    reply = client.chat("x", tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.finish.reason) == ("Hm.", "", "tool_calls")
    assert calls(reply) == [(0, "weather", {"city": "Oslo"})]


def test_arguments_stream_only_for_a_caller_that_asks(scripted):
    worker, client = scripted
    for asks in (True, False):
        worker.sequences.clear()
        worker.say(CALL, b'\n{"name": "weather", "arguments": {"city": "Os')
        stream = client.stream_chat("x", tools=TOOLS, stream_arguments=asks)
        parts, count = [], 0
        for piece in stream:
            parts += [(call.name, call.arguments) for call in piece.tool_calls]
            if (count := count + len(piece.token_ids)) == 47:
                assert "".join(text for _, text in parts) == ('{"city": "Os' if asks else "")
                [sequence] = worker.sequences
                worker.go_on(sequence, *b'lo"}}\n', END_CALL, IM_END)
        assert [name for name, _ in parts] == ["weather", *[""] * (len(parts) - 1)]
        assert (len(parts) > 1) == asks
        assert calls(stream.result()) == [(0, "weather", {"city": "Oslo"})]


@pytest.mark.parametrize("strict", [False, True])
def test_a_stream_resumes_within_a_call_s_arguments(scripted_thinker, strict):
    worker, coordinator = scripted_thinker
    tokens = [THINK, *b"Hm.", END_THINK, CALL, *OSLO[1], END_CALL, IM_END]
    options = {"tools": [WEATHER | {"strict": strict}], "stream_arguments": True}
    worker.say(*tokens)
    [whole] = joined(read(coordinator, ask(seed=1, **options)))
    assert [call.arguments for call in whole.tool_calls] == ['{"city": "Oslo"}']
    for cut in (30, 50, 56):
        worker.say(*tokens[:cut])
        before = read(coordinator, ask(seed=1, **options), until=cut)
        worker.say(*tokens[cut:])
        assert joined(before + read(coordinator, resumed(ask(**options), before))) == [whole]


@pytest.mark.parametrize(
    ("written", "shown"),
    [('{"city": "Os', r'{"invalid_json": "{\"city\": \"Os"}'), ('{"n": 1e999}', '{"n": "1e999"}')],
)
def test_what_a_reply_held_goes_back_in(scripted, written, shown):
    worker, client = scripted
    worker.say(CALL, b'{"name": "weather", "arguments": ' + written.encode(), IM_END)
    reply = client.chat("x", tools=TOOLS, stream_arguments=True)
    [call] = reply.tool_calls
    assert call.arguments == written
    result = {"role": "tool", "tool_call_id": call.id, "content": "bad JSON"}
    worker.sequences.clear()
    client.chat([{"role": "user", "content": "x"}, reply, result], tools=TOOLS)
    prompt = client.detokenize(worker.sequences[0].start.tokens)
    assert f'"arguments": {shown}' in prompt
    assert "bad JSON" in prompt


def test_xml_comes_back_as_a_call_with_its_values_typed(launch):
    worker = launch.mock(vocabulary=vocabulary(**VOCABULARY | {"chat_template": chatml(XML)}))
    client = launch.coordinator(worker).client
    values = b"".join(b"<parameter=%b>\n3\n</parameter>\n" % key for key in (b"a", b"b"))
    worker.say(CALL, b"\n<function=f>\n" + values + b"</function>\n", END_CALL, IM_END)
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    for strict in (False, True):
        reply = client.chat("x", tools=[{"name": "f", "parameters": schema, "strict": strict}])
        assert calls(reply) == [(0, "f", {"a": "3", "b": 3})]


def calling(**call):
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"tools": [{"name": f"t{i}"} for i in range(257)]}, "tools has 257 entries; .* 256"),
        ({"tools": [{"name": "a b"}]}, r"tools\[0\].name is 'a b'; it must be from 1 to 128"),
        ({"tools": [WEATHER, WEATHER]}, r"tools\[1\].name is 'weather'; it must be unique"),
        ({"tools": [{"name": "a", "parameters": "3"}]}, r"parameters is '3'; .* JSON object"),
        ({"tools": [{"name": "a", "parameters": " " * 2**18}]}, "262144 bytes; .* 131072"),
        ({"tools": TOOLS, "tool_choice": {"name": "b"}}, "tool_choice.name is 'b'"),
        ({"tool_choice": "required"}, "tools has 0 entries"),
        ({"tools": TOOLS, "tool_choice": "required", "regex": "a"}, "format is set"),
        (
            {"tools": [{"name": "a", "parameters": {"if": 3}}], "tool_choice": "required"},
            r"tools\[0\].parameters has 3 at if; it must be a JSON Schema object",
        ),
        (calling(arguments="{}"), r"tool_calls\[0\].name is empty"),
        ({"template_options": {"messages": []}}, "'messages' is reserved"),
    ],
)
def test_bad_tools(thinker, request_, message):
    with pytest.raises(RequestError, match=message):
        thinker.chat(**{"messages": "x"} | request_)


def test_a_model_that_cannot_be_shown_tools_refuses_them(client):
    with pytest.raises(RequestError, match="does not take tools"):
        client.chat("x", tools=TOOLS)
