"""Tools as the official OpenAI package uses them, through a coordinator."""

import pydantic
import pytest
from openai import pydantic_function_tool

from tests.coordinator.api.wire import HELLO, openai_of
from tests.coordinator.thinker import CALL, END_CALL, END_THINK, THINK
from tests.tiny import IM_END

OSLO = CALL, b'\n{"name": "weather", "arguments": {"city": "Oslo"}}\n', END_CALL


class Place(pydantic.BaseModel):
    city: str


class Forecast(pydantic.BaseModel):
    rain: bool


ASKING = {"model": "", "tools": [pydantic_function_tool(Place, name="weather")]}


@pytest.fixture
def chats(scripted_thinker):
    with openai_of(scripted_thinker[1]) as client:
        yield client.chat.completions


def test_a_loop_with_a_strict_tool_ends_in_the_format(scripted_thinker, chats):
    worker, _ = scripted_thinker
    worker.say(THINK, b"Hm.", END_THINK, b"\n\n", *OSLO, IM_END)
    [choice] = chats.parse(messages=HELLO, response_format=Forecast, **ASKING).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == (
        "tool_calls",
        Place(city="Oslo"),
    )

    worker.say(THINK, b"So.", END_THINK, b'\n\n{"rain": true}', IM_END)
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Wet"}]
    [choice] = chats.parse(messages=messages, response_format=Forecast, **ASKING).choices
    assert (choice.message.content, choice.message.parsed) == (
        '{"rain": true}',
        Forecast(rain=True),
    )


def test_the_id_and_name_come_before_the_rest_of_the_arguments_exists(scripted_thinker, chats):
    worker, _ = scripted_thinker
    worker.sequences.clear()
    worker.say(CALL, b'\n{"name": "weather", "arguments": {')
    deltas = []
    for chunk in chats.create(messages=HELLO, stream=True, **ASKING):
        begun = bool(deltas)
        deltas += chunk.choices[0].delta.tool_calls or []
        if deltas and not begun:
            worker.go_on(worker.sequences[0], *b'"city": "Oslo"}}\n', END_CALL, IM_END)
    first, *rest = deltas
    assert (len(first.id), first.function.name) == (9, "weather")
    assert {(delta.index, delta.id, delta.function.name) for delta in rest} == {(0, None, None)}
    assert "".join(delta.function.arguments for delta in deltas) == '{"city": "Oslo"}'


def test_a_call_that_max_tokens_cut_is_taken_back_with_its_reasoning(scripted_thinker, chats):
    worker, coordinator = scripted_thinker
    worker.say(*OSLO, IM_END)
    [choice] = chats.create(messages=HELLO, max_tokens=47, **ASKING).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("length", '{"city": "Os')

    worker.sequences.clear()
    turn = {"role": "assistant", "reasoning": "Check first.", "tool_calls": [call]}
    complaint = {"role": "tool", "tool_call_id": call.id, "content": "bad JSON"}
    chats.create(messages=[*HELLO, turn, complaint], **ASKING)
    prompt = coordinator.client.detokenize(worker.sequences[0].start.tokens)
    assert "<think>Check first.</think>" in prompt
    assert "bad JSON" in prompt
