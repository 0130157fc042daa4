"""/v1/chat/completions and /v1/models, through the official package."""

import json
from typing import Literal

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from ggufleet.sampling import noise_key
from tests.coordinator.api.wire import CHAT, HELLO, send
from tests.coordinator.mock_worker import CACHED_TOKENS, CONTEXT
from tests.ggufleet.client.fleets import THOUGHT_AND_CALLS, WEATHER, last_prompt
from tests.tiny import IM_END

TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(params=["whole", "streamed"])
def chat(request):
    """The completion, joined by the package if streamed, and held to the package's types."""

    def whole(api, messages=HELLO, **options):
        completion = api.chat.completions.create(model="", messages=messages, **options)
        return ChatCompletion.model_validate(completion.to_dict())

    def streamed(api, messages=HELLO, **options):
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        state = ChatCompletionStreamState()
        for chunk in api.chat.completions.create(model="", messages=messages, **options):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        return state.current_completion_snapshot

    return whole if request.param == "whole" else streamed


def test_models(api):
    [model] = api.models.list()
    assert (model.id, model.object, model.context_length) == ("mock", "model", CONTEXT)
    assert api.models.retrieve("mock") == model
    with pytest.raises(openai.NotFoundError, match="model is 'a/b'"):
        api.models.retrieve("a/b")


def test_an_answer_and_its_usage(chat, api, worker):
    worker.say(b"Hi", IM_END)
    completion = chat(api, user="me", store=False, metadata={"a": "b"}, audio=None, seed=None)
    [choice], usage = completion.choices, completion.usage
    assert (completion.model, completion.id[:9]) == ("mock", "chatcmpl-")
    assert (choice.message.role, choice.message.content) == ("assistant", "Hi")
    assert (choice.finish_reason, choice.logprobs) == ("stop", None)
    prompt = len(worker.sequences[-1].start.tokens)
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 3)
    assert usage.total_tokens == prompt + 3
    assert usage.prompt_tokens_details.cached_tokens == CACHED_TOKENS


def test_the_events_on_the_wire(coordinator, worker):
    worker.say("a\n\n\u2028b".encode(), IM_END)
    with send(coordinator, CHAT, {"messages": HELLO, "stream": True}) as connection:
        response = connection.getresponse()
        assert response.headers.get_content_type() == "text/event-stream"
        *events, done, rest = response.read().split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events]
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert not any("usage" in chunk for chunk in chunks)
    assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == "a\n\n\u2028b"


def test_sampling_reaches_the_worker(api, worker):
    usual = {"temperature": 0.5, "top_p": 0.75, "frequency_penalty": 1, "presence_penalty": -1}
    extra = {"top_k": 3, "min_p": 0.25, "repetition_penalty": 1.5}
    worker.say(b"a", IM_END, b"bc")
    completion = api.chat.completions.create(
        model="mock",
        messages=HELLO,
        logit_bias={"7": -100},
        seed=-1,
        max_completion_tokens=3,
        extra_body=extra | {"ignore_eos": True},
        **usual,
    )
    [choice], start = completion.choices, worker.sequences[-1].start
    assert (choice.message.content, choice.finish_reason) == ("ab", "length")
    assert {name: getattr(start, name) for name in usual | extra} == usual | extra
    assert (start.logit_bias, start.noise_key) == ({7: -100}, noise_key(2**64 - 1))


def test_parts_roles_and_template_variables(api, worker):
    worker.say(IM_END)
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    api.chat.completions.create(
        model="mock",
        messages=[{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}],
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    expected = "system\nBe kind.\nuser\none\ntwo\nassistant\n<think>\n\n</think>\n\n"
    assert last_prompt(worker) == expected


def test_reasoning_and_calls_come_out_and_go_back(chat, api, worker):
    worker.say(*THOUGHT_AND_CALLS)
    [choice] = chat(api, tools=TOOLS).choices
    message = choice.message
    assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", "Hmm.")
    assert not message.content
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
    assert calls == [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
    assert len({call.id for call in message.tool_calls}) == 2

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Wet."}
    chat(api, [*HELLO, message, result], tools=TOOLS)
    assert THOUGHT_AND_CALLS[0].decode() + "\nuser\n<tool_response>Wet." in last_prompt(worker)


def test_one_call_or_none(chat, api, worker):
    worker.say(*THOUGHT_AND_CALLS)
    assert len(chat(api, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert not chat(api, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls
    assert "weather" not in last_prompt(worker)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_required_call(chat, real_api, choice):
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    completion = chat(real_api, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    [call] = completion.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Lima"})


def test_choices_and_logprobs_equal_those_of_grpc(chat, real_api, real):
    options = {"seed": 5, "n": 3, "max_tokens": 20, "top_logprobs": 2}
    first = real.client.chat(HELLO, ignore_eos=True, **options)
    completion = chat(real_api, logprobs=True, extra_body={"ignore_eos": True}, **options)
    assert completion.usage.prompt_tokens == first.finish.prompt_tokens
    assert completion.usage.completion_tokens == 60
    for choice, reply in zip(completion.choices, [first, *first.other_choices], strict=True):
        assert (choice.index, choice.message.content) == (reply.choice, reply.text)
        for theirs, ours in zip(choice.logprobs.content, reply.tokens, strict=True):
            assert [
                (each.token, bytes(each.bytes), each.logprob)
                for each in (theirs, *theirs.top_logprobs)
            ] == [(each.text, each.utf8, each.logprob) for each in (ours, *ours.alternatives)]


def test_structured_output(real_api):
    class Order(BaseModel):
        size: Literal["small", "large"]
        paid: bool

    completions = real_api.chat.completions
    parsed = completions.parse(model="", messages=HELLO, response_format=Order, seed=1)
    assert isinstance(parsed.choices[0].message.parsed, Order)
    anything = completions.create(
        model="", messages=HELLO, response_format={"type": "json_object"}, max_tokens=1, n=8
    )
    assert {choice.message.content for choice in anything.choices} == {"{"}
