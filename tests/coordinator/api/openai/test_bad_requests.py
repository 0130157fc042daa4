"""Bad input gets a 4xx in OpenAI's shape that names the field, and reaches no worker."""

import json
import math
import re

import openai
import pytest

from ggufleet_coordinator.requests.validation import MAX_REQUEST_BYTES
from tests.coordinator.api.wire import CHAT, COMPLETIONS, HELLO, RESPONSES, call
from tests.coordinator.mock_worker import CONTEXT, VOCABULARY_SIZE
from tests.ggufleet.client.fleets import WEATHER
from tests.tiny import IM_END


@pytest.fixture
def refused(coordinator, worker):
    def refused(path, body, status=400, **request):
        got, answer = call(coordinator, path, body, **request)
        error = answer["error"]
        assert (got, error["type"]) == (status, "invalid_request_error"), error
        assert set(error) == {"message", "type", "param", "code"}
        assert worker.sequences == []
        return error

    return refused


def said(content, **fields):
    return {"messages": [{"role": "user", "content": content} | fields]}


def tool(**changes):
    return {"tools": [{"type": "function", "function": WEATHER | changes}]}


def allowing(name):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": name}}]}
    return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temperature": -1}, "temperature", "is -1; it must be"),
        ({"temperature": math.nan}, None, '"temperature": NaN}\'; JSON has no NaN or Infinity'),
        ({"logit_bias": {"1": -math.inf}}, None, "JSON has no NaN or Infinity"),
        ({"temperature": 1e300}, "temperature", "finite"),
        ({"temperature": 10**400}, "temperature", "out of range"),
        ({"temperature": "hot"}, "temperature", "got `str`"),
        ({"top_k": 2**31}, "top_k", "2147483647"),
        ({"max_tokens": 1.5}, "max_tokens", "got `float`"),
        ({"max_tokens": True}, "max_tokens", "got `bool`"),
        ({"seed": 2**64}, "seed", "out of range"),
        ({"n": 0}, "n", "from 1 to"),
        ({"stop_token_ids": [-1]}, "stop_token_ids[0]", "stop_token_ids[0] is -1"),
        ({"stop": ["a", "\udc00"]}, None, "not valid JSON"),
        ({"stream": "yes"}, "stream", "got `str`"),
        ({"logit_bias": {"x": 1}}, "logit_bias", "got `str`"),
        ({"logit_bias": {"1": 101}}, "logit_bias[1]", "to 100"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "logit_bias is -1"),
        ({"logit_bias": {VOCABULARY_SIZE: 1}}, "logit_bias", f"logit_bias is {VOCABULARY_SIZE}"),
        ({"temprature": 1}, "temprature", "not a known parameter"),
        ({"\ud800": 1}, None, "not valid JSON"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "'xml'"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "must hold"),
        (schema({"const": "\ud800"}), None, "not valid JSON"),
        ({"top_k": -2}, "top_k", "is -2"),
        ({"n_predict": -3}, "n_predict", "n_predict is -3"),
        ({"repeat_penalty": 11}, "repeat_penalty", "repeat_penalty is 11"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n", "no window"),
        ({"mirostat": 2}, "mirostat", "not supported; leave it out, or send 0"),
        ({"min_tokens": 5}, "min_tokens", "not supported"),
        ({"stream_options": {"colour": 1}}, "stream_options.colour", "not a known parameter"),
        ({"guided_choice": []}, "guided_choice", "guided_choice has 0 entries"),
        ({"guided_regex": "a", "grammar": "b"}, "grammar", "beside guided_regex"),
        ({"choice_probabilities": True}, "choice_probabilities", "needs guided_choice"),
        ({"choice_probabilities": True, "guided_choice": ["a"], "n": 2}, "n", "must be 1"),
        ({"choice_probabilities": True, "guided_choice": [""]}, "guided_choice", "empty text"),
    ],
)
def test_what_both_routes_refuse(refused, fields, param, words):
    for path, valid in (
        (CHAT, {"messages": HELLO}),
        (COMPLETIONS, {"prompt": "x", "stream": True}),
    ):
        error = refused(path, valid | fields)
        assert error["param"] == param
        assert words in error["message"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": []}, "messages", "has 0 entries"),
        ({"messages": [{"content": "x"}]}, "messages[0].role", "is missing"),
        (said(None, text="x"), "messages[0].content", "is missing"),
        (said(5), "messages[0].content", "got `int`"),
        (said("a\ud800 b c d"), None, "cut within a character"),
        (said("a\ud800"), None, '"content": "a\\\\ud800"'),
        (said([{"type": "image_url"}]), "messages[0].content[0].type", "'image_url'"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs must then be true"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs", "from 0 to 20"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "must be one of none, "),
        ({"thinking_token_budget": -2}, "thinking_token_budget", "at least 0"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "continue_final_message"),
        (said("x", audio={"id": "a"}), "messages[0].audio", "not supported"),
        ({"functions": [WEATHER]}, "functions", "not supported"),
        ({"modalities": ["audio"]}, "modalities", "not supported"),
        ({"chat_template_kwargs": [1]}, "chat_template_kwargs", "JSON object"),
        ({"tool_choice": "required"}, "tools", "has 0 entries"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.function", "is missing"),
        (tool() | allowing("clock"), "tool_choice.allowed_tools.tools", "has 'clock'"),
        (
            {"tools": tool()["tools"] + tool(name="a b")["tools"]} | allowing("a b"),
            "tools[1].function.name",
            "'a b'",
        ),
        (tool(name="a b"), "tools[0].function.name", "'a b'"),
        (tool(colour=1), "tools[0].function.colour", "not a known parameter"),
    ],
)
def test_what_a_chat_refuses(refused, fields, param, words):
    error = refused(CHAT, {"messages": HELLO} | fields)
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": None}, "prompt", "got `null`"),
        ({"prompt": []}, None, "the prompt has 0 tokens"),
        ({"prompt": [1, -1]}, "prompt[1]", "is -1"),
        ({"prompt": [VOCABULARY_SIZE]}, "prompt[0]", f"to {VOCABULARY_SIZE - 1}"),
        ({"prompt": [2**40]}, "prompt[0]", "2147483647"),
        ({"prompt": [1, "a"]}, "prompt", "mixes"),
        ({"prompt": ["a"] * 65, "n": 2}, "prompt", "128 choices in all"),
        ({"prompt": ["a", "b"], "stream": True}, "prompt", "a stream takes only 1"),
        ({"prompt": ["a" * 8000] * 4, "echo": True, "logprobs": 20}, "prompt", "limit is 524288"),
        ({"logprobs": 21}, "logprobs", "from 0 to 20"),
        ({"echo": True, "n": 2}, "echo", "n must be 1"),
        ({"best_of": 2}, "best_of", "must equal n"),
        ({"suffix": "y"}, "suffix", "not supported"),
    ],
)
def test_what_a_completion_refuses(refused, fields, param, words):
    error = refused(COMPLETIONS, {"prompt": "x"} | fields)
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "x",}', "not valid JSON"),
        (b"[]", "the body is not valid: expected `object`"),
        (b"{}", "prompt is missing"),
        (b'{"prompt": "\xff"}', "in UTF-8: .* position 12"),
        (b'{"prompt": "x", "user": "\xff"}', "in UTF-8: .* position 25"),
        (b'{"user": ' + b"[" * 10**6, "nested too deeply"),
        (b'{"seed": ' + b"9" * 10**6 + b"}", "seed is not valid"),
        (json.dumps({"prompt": "x", "z" * 10**6: 1}), "zzz is not a known parameter"),
    ],
    ids=range(9),
)
def test_malformed_bodies(refused, body, words):
    assert re.search(words, refused(COMPLETIONS, body)["message"])


def test_a_huge_body_is_refused_before_it_has_come(refused):
    limit = f"the limit is {MAX_REQUEST_BYTES}"
    assert limit in refused(CHAT, b"", 413, **{"Content-Length": 10**15})["message"]
    assert limit in refused(CHAT, b" " * (MAX_REQUEST_BYTES * 2), 413)["message"]
    chunks = (b" " * MAX_REQUEST_BYTES for _ in range(2))
    assert limit in refused(CHAT, chunks, 413)["message"]


def test_an_overlong_prompt_has_the_code_on_which_clients_shorten_it(refused):
    long = "z" * (CONTEXT + 1)
    for path, body in (
        (CHAT, said(long)),
        (COMPLETIONS, {"prompt": long}),
        (RESPONSES, {"input": long}),
    ):
        assert refused(path, body)["code"] == "context_length_exceeded"


def test_unknown_routes_and_models(refused, api):
    refused("/v1/images/generations", {}, 404)
    refused(CHAT, None, 405, method="GET")
    with pytest.raises(openai.NotFoundError, match="the fleet serves mock") as failure:
        api.chat.completions.create(model="other", messages=HELLO, stream=True)
    assert (failure.value.code, failure.value.param) == ("model_not_found", "model")


@pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls one of the routes
def test_only_a_stream_may_have_more_log_probabilities_than_one_message_holds(refused, worker, api):
    chat = said("x") | {"n": 16, "logprobs": True, "top_logprobs": 20}
    completion = {"prompt": "x", "n": 16, "logprobs": 20, "max_tokens": 5000}
    assert refused(CHAT, chat)["param"] == "max_tokens"
    assert refused(COMPLETIONS, completion)["param"] == "max_tokens"

    worker.say(IM_END)
    for route, body in ((api.chat.completions, chat), (api.completions, completion)):
        chunks = route.create(model="", stream=True, **body)
        assert sum(chunk.choices[0].finish_reason == "stop" for chunk in chunks) == 16
