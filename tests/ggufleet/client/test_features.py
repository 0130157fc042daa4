"""Every feature of the API, through both clients, whole and streamed."""

import asyncio
import json
import math
import re
from dataclasses import fields
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict

from ggufleet import (
    AsyncClient,
    ChatOptions,
    Finish,
    Model,
    Piece,
    RequestError,
    Token,
    ToolCall,
    UnknownModelError,
)
from ggufleet.v1 import inference_pb2 as api
from tests.ggufleet.client.fleets import THOUGHT_AND_CALLS, WEATHER, last_prompt
from tests.tiny import IM_END


@pytest.fixture(params=["whole", "streamed", "async whole", "async streamed"])
def ask(request):
    """ask(server, "chat" or "generate", ...) is the Reply."""

    def blocking(server, method, *arguments, **options):
        if "whole" in request.param:
            return getattr(server.client, method)(*arguments, **options)
        return getattr(server.client, f"stream_{method}")(*arguments, **options).result()

    async def awaiting(server, method, *arguments, **options):
        async with AsyncClient(server.address) as client:
            if "whole" in request.param:
                return await getattr(client, method)(*arguments, **options)
            return await getattr(client, f"stream_{method}")(*arguments, **options).result()

    if "async" in request.param:
        return lambda *arguments, **options: asyncio.run(awaiting(*arguments, **options))
    return blocking


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")
    size: Literal["small", "large"]
    paid: bool


def test_the_options_cover_the_protocol():
    def names(kind):
        return set(kind.DESCRIPTOR.fields_by_name)

    known = names(api.GenerationOptions) | names(api.Format) | names(api.ChatRequest)
    known |= names(api.ToolChoice) - {"mode", "name"}
    known -= {"top_k_is_set", "min_p_is_set"}  # The client derives these.
    expected = known - {"format", "options", "messages"} | {"choice_probabilities"}
    assert set(ChatOptions.__annotations__) == expected


@pytest.mark.parametrize("kind", [Finish, Model, Piece, Token, ToolCall])
def test_the_results_cover_the_protocol(kind):
    message = api.Reply if kind is Piece else getattr(api, kind.__name__)
    assert {each.name for each in fields(kind)} == set(message.DESCRIPTOR.fields_by_name) - {
        "opening"
    }


def test_a_chats_tokens_and_their_text(real):
    chat, options = "Rain?", {"tools": [WEATHER], "template_options": {"enable_thinking": False}}
    ids = real.client.tokenize_chat(chat, **options)
    assert len(ids) == real.client.chat(chat, max_tokens=1, **options).finish.prompt_tokens
    text = real.client.detokenize(ids, spell_control=True)
    assert "Rain?<|im_end|>" in text
    assert "<|im_end|>" not in real.client.detokenize(ids)

    async def both():
        async with AsyncClient(real.address) as client:
            return await client.tokenize_chat(chat, **options), await client.detokenize(
                ids, spell_control=True
            )

    assert asyncio.run(both()) == (ids, text)


def test_the_probability_of_each_choice(ask, real):
    reply = ask(real, "generate", "x", choices=["yes", "no"], choice_probabilities=True)
    assert list(reply.choice_probabilities) == ["yes", "no"]
    assert sum(reply.choice_probabilities.values()) == pytest.approx(1)


def test_streamed_arguments_join_into_the_whole_calls(ask, coordinator, worker):
    worker.say(*THOUGHT_AND_CALLS)
    reply = ask(coordinator, "chat", "Rain?", tools=[WEATHER], stream_arguments=True)
    assert [json.loads(call.arguments)["city"] for call in reply.tool_calls] == ["Oslo", "Lima"]
    assert 0 < reply.finish.reasoning_tokens < reply.finish.completion_tokens


def test_an_error_has_its_code(ask, real):
    with pytest.raises(RequestError) as refusal:
        ask(real, "chat", "Q" * 2000)
    assert refusal.value.code == "context_length_exceeded"


def test_sampling_reaches_the_worker(ask, coordinator, worker):
    sampling = {
        "temperature": 0.5,
        "top_k": 3,
        "top_p": 0.75,
        "min_p": 0.25,
        "repetition_penalty": 1.5,
        "frequency_penalty": 1,
        "presence_penalty": -1,
        "logit_bias": {7: 2, 8: -math.inf},
    }
    worker.say(b"abc")
    reply = ask(coordinator, "generate", [1], model="mock", stop_ids=[98], n=None, **sampling)
    assert (reply.text, reply.finish.reason, reply.finish.stop_id) == ("a", "stop", 98)
    assert {name: getattr(worker.sequences[-1].start, name) for name in sampling} == sampling


def test_choices(ask, real):
    options = {"seed": 4, "max_tokens": 12, "ignore_eos": True}
    first = ask(real, "chat", "x", n=3, **options)
    choices = [first, *first.other_choices]
    assert [(each.choice, len(each.token_ids)) for each in choices] == [(0, 12), (1, 12), (2, 12)]
    assert len({tuple(each.token_ids) for each in choices}) == 3
    assert first.token_ids == real.client.chat("x", **options).token_ids


def test_scoring_a_reply_gives_its_log_probabilities(ask, real):
    options = {"temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}
    reply = ask(real, "generate", [97], max_tokens=5, **options)
    assert [(t.id, t.logprob) for t in reply.tokens] == [
        *zip(reply.token_ids, reply.logprobs, strict=True)
    ]
    assert all(len(t.alternatives) == 2 and t.alternatives[0].id == t.id for t in reply.tokens)
    scored = ask(real, "generate", [97, *reply.token_ids], max_tokens=0, prompt_logprobs=2)
    first, *rest = scored.prompt
    assert (first.text, first.utf8, first.logprob) == ("a", b"a", None)
    assert rest == reply.tokens


@pytest.mark.parametrize(
    "schema", [Order, Order.model_json_schema(), json.dumps(Order.model_json_schema())]
)
def test_a_schema_in_each_form(real, schema):
    Order.model_validate_json(real.client.chat("x", json_schema=schema, seed=1).text)


def test_a_pydantic_model_gets_no_keys_that_it_would_drop(real):
    class Inner(BaseModel):
        paid: bool

    class Outer(BaseModel):
        inner: Inner

    text = real.client.chat("x", json_schema=Outer, seed=1, logit_bias={ord(","): 50}).text
    assert json.loads(text) == Outer.model_validate_json(text).model_dump()


@pytest.mark.parametrize(
    "format",
    [
        {"regex": "yes|no"},
        {"choices": ["yes", "no"]},
        {"lark": 'start: "yes" | "no"'},
        {"gbnf": 'root ::= "yes" | "no"'},
    ],
)
def test_the_other_formats(real, format):
    assert real.client.generate("x", **format).text in ("yes", "no")


def test_an_empty_schema_is_still_a_format(real):
    texts = [real.client.generate("x", json_schema={}, seed=s, max_tokens=1).text for s in range(9)]
    assert all(re.match(r'[\s\d"{\[tfn-]', text) for text in texts)


def test_calls_come_out_and_results_go_back(ask, coordinator, worker):
    worker.say(*THOUGHT_AND_CALLS)
    reply = ask(coordinator, "chat", "Rain?", tools=[WEATHER])
    assert (reply.reasoning, reply.text, reply.finish.reason) == ("Hmm.", "", "tool_calls")
    calls = [(call.index, call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    assert calls == [(0, "weather", {"city": "Oslo"}), (1, "weather", {"city": "Lima"})]
    assert "Tells the weather." in last_prompt(worker)

    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Wet."}
    ask(coordinator, "chat", [{"role": "user", "content": "Rain?"}, reply, result], tools=[WEATHER])
    assert THOUGHT_AND_CALLS[0].decode() + "\nuser\n<tool_response>Wet." in last_prompt(worker)


@pytest.mark.parametrize("choice", ["required", {"name": "order"}])
def test_a_required_call_fits_a_pydantic_model(real, choice):
    tools = [{"name": "order", "parameters": Order}]
    [call] = real.client.chat("x", tools=tools, tool_choice=choice, single_call=True).tool_calls
    Order.model_validate_json(call.arguments)


def test_template_options_and_hidden_tools(coordinator, worker):
    worker.say(IM_END)
    options = {"tool_choice": "none", "template_options": {"enable_thinking": False}}
    coordinator.client.chat("x", tools=[WEATHER], **options)
    assert last_prompt(worker) == "user\nx\nassistant\n<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "a", "choices": ["b"]}, "regex and choices are given"),
        ({"choices": "yes"}, "choices is a string"),
        ({"json_schema": int}, "json_schema cannot be sent"),
        ({"json_schema": {"const": "\ud800"}}, "json_schema cannot be sent"),
        ({"tools": ["weather"]}, "tools cannot be sent"),
        ({"tools": [None]}, "tools cannot be sent"),
        ({"tool_choice": "weather"}, "tool_choice is 'weather'"),
        ({"template_options": {"a": math.nan}}, "template_options cannot be sent"),
        ({"temperature": 10**400}, "temperature cannot be sent"),
        ({"logit_bias": {"7": 1}}, "logit_bias cannot be sent"),
        ({"stop": "z" * 2**26}, "too many to send"),
    ],
)
def test_what_cannot_be_sent(coordinator, options, message):
    with pytest.raises(RequestError, match=message):
        coordinator.client.chat("x", **options)


def test_the_servers_errors_keep_their_kind(ask, coordinator):
    with pytest.raises(UnknownModelError, match="the fleet serves mock"):
        ask(coordinator, "chat", "x", model="other")
    with pytest.raises(RequestError, match="n is -1"):
        ask(coordinator, "generate", "x", n=-1)


def test_an_async_client_may_be_made_outside_its_loop(coordinator):
    client = AsyncClient(coordinator.address)

    async def use():
        async with client:
            return await client.models(), await client.tokenize("<|im_end|>", parse_control=True)

    assert asyncio.run(use()) == (coordinator.client.models(), [IM_END])
