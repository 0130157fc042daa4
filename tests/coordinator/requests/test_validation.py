"""Bad input gets its status and a message with the field, the value and the limit."""

import math

import grpc
import pytest

from ggufleet import RequestError, ServerError, UnknownModelError
from tests.coordinator.mock_worker import CONTEXT, VOCABULARY_SIZE, vocabulary
from tests.tiny import CHATML, END_OF_TEXT, IM_END

LAST_ID = VOCABULARY_SIZE - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -0.5}, "temperature is -0.5; .* at least 0"),
        ({"temperature": math.nan}, "temperature is nan"),
        ({"temperature": math.inf}, "temperature is inf"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_p": 0}, "top_p is 0; .* at most 1"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"top_p": math.nan}, "top_p is nan"),
        ({"max_tokens": 0}, "max_tokens is 0; .* at least 1"),
        ({"time_limit_seconds": 0}, "time_limit_seconds is 0; .* above 0"),
        ({"time_limit_seconds": math.nan}, "time_limit_seconds is nan"),
        ({"stop": ["a", ""]}, r"stop\[1\] is empty"),
        ({"stop": ["a"] * 65}, "stop has 65 strings; the limit is 64"),
        ({"stop": ["a" * 4000, "b" * 97]}, "stop has 4097 characters in all; the limit is 4096"),
        ({"min_p": 1.5}, "min_p is 1.5; it must be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0; it must be from 0.1 to 10"),
        ({"frequency_penalty": math.nan}, "frequency_penalty is nan"),
        ({"presence_penalty": 3}, "presence_penalty is 3; it must be from -2 to 2"),
        ({"logit_bias": {-1: 1}}, f"token id in logit_bias is -1; .* to {LAST_ID}"),
        ({"logit_bias": {LAST_ID + 1: 1}}, f"token id in logit_bias is {LAST_ID + 1}"),
        ({"logit_bias": {1: math.inf}}, r"logit_bias\[1\] is inf; it must be from -100 to 100"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "logit_bias has 4097 entries; .* 4096"),
        ({"stop_ids": [1, -1]}, rf"stop_ids\[1\] is -1; it must be from 0 to {LAST_ID}"),
        ({"stop_ids": [LAST_ID + 1]}, rf"stop_ids\[0\] is {LAST_ID + 1}"),
        ({"stop_ids": [1] * 257}, "stop_ids has 257 entries; the limit is 256"),
        ({"n": 0}, "n is 0; it must be from 1 to 128"),
        ({"n": 129}, "n is 129; it must be from 1 to 128"),
        ({"top_logprobs": 21}, "top_logprobs is 21; it must be from 0 to 20"),
        ({"prompt_logprobs": -1}, "prompt_logprobs is -1; it must be from 0 to 20"),
        ({"prompt_logprobs": 0, "max_tokens": -1}, "max_tokens is -1; it must be at least 0"),
        ({"seed": -1}, "seed cannot be sent.*-1"),
        ({"max_tokens": "many"}, "max_tokens cannot be sent"),
        ({"temprature": 1}, "temprature cannot be sent"),
    ],
)
def test_bad_options(worker, client, options, message):
    with pytest.raises(RequestError, match=message):
        client.generate("x", **options)
    with pytest.raises(RequestError, match=message):
        client.stream_chat("x", **options).result()
    assert worker.sequences == []


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        pytest.param([1, -1], rf"tokens.ids\[1\] is -1; it must be from 0 to {LAST_ID}", id="-1"),
        pytest.param([LAST_ID + 1], rf"tokens.ids\[0\] is {LAST_ID + 1};", id="size"),
        pytest.param([], "the prompt has 0 tokens", id="no ids"),
        pytest.param("", "the prompt has 0 tokens", id="no text"),
        pytest.param([1] * (CONTEXT + 1), f"{CONTEXT + 1} tokens.* {CONTEXT}$", id="long ids"),
        pytest.param("z" * (CONTEXT + 1), f"{CONTEXT + 1} tokens.* {CONTEXT}$", id="long text"),
        pytest.param("z" * 2**21, r"has 209\d+ bytes; the limit is 2097152", id="bytes"),
        pytest.param("\ud800", "text cannot be sent", id="surrogate"),
    ],
)
def test_bad_prompts(worker, client, prompt, message):
    with pytest.raises(RequestError, match=message):
        client.generate(prompt)
    assert worker.sequences == []


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages has 0 entries"),
        ([{"role": "user"}] * 4097, "messages has 4097 entries; .* 4096"),
        ([{"content": "hi"}], r"messages\[0\].role is empty"),
        ([{"role": "user", "text": "hi"}], "content is missing; is 'text' meant"),
    ],
)
def test_bad_messages(client, messages, message):
    with pytest.raises(RequestError, match=message):
        client.chat(messages)


def test_a_whole_reply_that_could_outgrow_a_message_is_refused_at_once(worker, client):
    many = {"n": 128, "top_logprobs": 20}
    with pytest.raises(RequestError, match="max_tokens is 586; it must be at most 585 for a whole"):
        client.generate("x", max_tokens=586, **many)
    with pytest.raises(RequestError, match="max_tokens is not set; it must be at most 585"):
        client.chat("x", **many)
    assert worker.sequences == []

    worker.say(IM_END)
    assert len(client.generate("x", max_tokens=585, **many).other_choices) == 127
    assert len(client.generate([1] * (CONTEXT - 585), **many).other_choices) == 127
    assert len(client.stream_chat("x", **many).result().other_choices) == 127


def test_values_at_the_limits_are_served(worker, client):
    worker.say(IM_END)
    stop = [f"{number:064}" for number in range(64)]
    options = {"temperature": 1e-40, "max_tokens": 2**31 - 1, "time_limit_seconds": 1e300}
    assert client.generate([0, LAST_ID], stop=stop, **options).finish.reason == "end_of_turn"


@pytest.mark.parametrize("name", ["other", "🦊" * 10_000], ids=["short", "long"])
def test_an_unknown_model_is_told_the_names(coordinator, client, name):
    with pytest.raises(UnknownModelError, match=f"model is '{name[:5]}.*the fleet serves mock$"):
        client.tokenize("x", model=name)
    assert {sample.labels.get("model_name") for sample in coordinator.samples()} == {None, "mock"}


@pytest.mark.parametrize(
    ("payload", "message"),
    [(b"", "prompt is not set"), (b"\x12\x01\xff", "not a valid GenerateRequest")],
)
def test_what_only_another_client_can_send(coordinator, payload, message):
    with grpc.insecure_channel(coordinator.address) as channel:
        call = channel.unary_unary("/ggufleet.v1.InferenceService/Generate").future(payload)
        assert call.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert message in call.details()


def test_a_template_writes_one_bos_and_may_refuse_a_chat(launch):
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{% if messages[-1].content == 'taboo' %}{{ raise_exception('Not that') }}{% endif %}"
        "{{ bos_token }}"
    ) + CHATML
    worker = launch.mock(vocabulary=vocabulary(chat_template=template, add_bos=True))
    worker.say(IM_END)
    client = launch.coordinator(worker).client
    with pytest.raises(RequestError, match="Not that"):
        client.chat("taboo")
    client.chat([{"role": "system", "content": "x"}])  # The user says it instead.
    client.chat("x")
    folded, plain = (each.start.tokens for each in worker.sequences)
    assert folded == plain
    client.generate("x")
    client.generate("<|endoftext|>x")
    for prompt in (list(each.start.tokens) for each in worker.sequences):
        assert (prompt[0], prompt.count(END_OF_TEXT)) == (END_OF_TEXT, 1)
    assert client.tokenize("x", add_bos=True) == [END_OF_TEXT, ord("x")]


FAULTY_TOKENIZER = """
import asyncio
from ggufleet_coordinator.text.tokenizer import Tokenizer
def encode(self, text, sound=Tokenizer.encode, **flags):
    if fault := {"cancel": asyncio.CancelledError, "raise": KeyError}.get(text):
        raise fault("a secret")
    return sound(self, text, **flags)
Tokenizer.encode = encode
"""


def test_a_fault_of_the_coordinator_is_a_status_without_its_text(launch):
    worker = launch.mock()
    coordinator = launch.coordinator(worker, prelude=FAULTY_TOKENIZER)
    hidden = "^internal error; the coordinator's log has the cause$"
    for fault in ("raise", "cancel"):
        with pytest.raises(ServerError, match=hidden):
            coordinator.client.generate(fault, timeout=20)
        with pytest.raises(ServerError, match=hidden):
            coordinator.client.stream_generate(fault, timeout=20).result()
    assert "a secret" in coordinator.log()

    worker.say(VOCABULARY_SIZE)
    with pytest.raises(ServerError, match=hidden):
        coordinator.client.generate([1])
    worker.say(b"a", IM_END)
    assert coordinator.client.generate([1]).text == "a"
    assert "lost worker" not in coordinator.log()
