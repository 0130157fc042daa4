"""Requests as the clients of vLLM, llama-server and Ollama write them."""

import math

import pytest

from tests.coordinator.api.wire import CHAT, COMPLETIONS, HELLO, call, events
from tests.ggufleet.client.fleets import WEATHER, last_prompt
from tests.tiny import IM_END

TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture
def start_of(coordinator, worker):
    """The Start that a chat with these fields becomes."""

    def start_of(**fields):
        worker.say(IM_END)
        body = {"messages": HELLO, "seed": 1} | fields
        status, answer = call(coordinator, CHAT, body, **{"x-request-id": "same"})
        assert status == 200, answer
        worker.sequences[-1].start.ClearField("id")
        return worker.sequences[-1].start

    return start_of


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ({"top_k": -1}, {}),
        ({"max_tokens": -1}, {}),
        ({"max_completion_tokens": -1, "n_predict": -1, "num_predict": -2}, {}),
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"stop": ""}, {}),
        ({"stop": ["", "<|im_start|>"]}, {"stop": "<|im_start|>"}),
        ({"top_p": 0, "top_k": 40}, {"top_k": 1}),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, {}),
        ({"repeat_penalty": 1, "repeat_last_n": 64}, {}),
        ({"logit_bias": [[7, 1.5]]}, {"logit_bias": {"7": 1.5}}),
        ({"cache_prompt": True, "keep_alive": "5m", "verbosity": "low"}, {}),
        ({"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "min_tokens": 0}, {}),
        ({"colour": None, "stream_options": {"colour": None}}, {}),
        ({"grammar": "", "response_format": {}, "functions": [], "tools": []}, {}),
        ({"thinking_budget_tokens": -1}, {}),
        ({"think": False}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
    ids=lambda fields: ",".join(fields),
)
def test_a_spelling_asks_the_worker_for_the_same(start_of, spelling, plain):
    assert start_of(**spelling) == start_of(**plain)


def test_content_may_be_a_list_of_strings(start_of):
    parts, joined = ([{"role": "user", "content": each}] for each in (["a", "b"], "a\nb"))
    assert start_of(messages=parts) == start_of(messages=joined)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_that_the_model_has(start_of, api, worker, mode):
    expected = start_of(tools=TOOLS, tool_choice=mode)
    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "weather"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert start_of(tools=[clock, *TOOLS], tool_choice=choice) == expected

    tools = [{"type": "function", "name": "clock"}, {"type": "function", **WEATHER}]
    choice = {"type": "allowed_tools", "mode": mode}
    choice["tools"] = [{"type": "function", "name": "weather"}]
    response = api.responses.create(model="", input="Hello", tools=tools, tool_choice=choice)
    start = worker.sequences[-1].start
    assert (start.tokens, start.masked) == (expected.tokens, mode == "required")
    assert response.tool_choice.to_dict() == choice


def test_stop_token_ids_and_a_banned_token(start_of):
    start = start_of(stop_token_ids=[9], logit_bias=[[7, False]])
    assert (9 in start.stop_ids, start.logit_bias) == (True, {7: -math.inf})


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Check first."},
        {"reasoning_text": "Check first.", "reasoning": {"id": "theirs"}},
        {"thinking": "Check first."},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Check first."}]}]},
    ],
)
def test_history_as_other_servers_emit_it(start_of, fields):
    def history(arguments, **fields):
        calls = [{"id": "call:0", "function": {"name": "weather", "arguments": arguments}}]
        result = {"role": "tool", "tool_call_id": "call:0", "content": "Wet."}
        return [*HELLO, {"role": "assistant", "tool_calls": calls} | fields, result]

    usual = history('{"city": "Oslo"}', reasoning_content="Check first.")
    theirs = history({"city": "Oslo"}, **fields)
    assert start_of(messages=theirs, tools=TOOLS) == start_of(messages=usual, tools=TOOLS)


def test_prefill(coordinator, worker):
    worker.say(b" Ann", IM_END)
    messages = [*HELLO, {"role": "assistant", "content": "Dear"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    _, answer = call(coordinator, CHAT, {"messages": messages} | fields)
    assert last_prompt(worker).endswith("Dear")
    assert answer["choices"][0]["message"]["content"] == " Ann"


def test_continuous_usage(coordinator, worker):
    worker.say(b"abc", IM_END)
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(coordinator, CHAT, {"messages": HELLO, "stream_options": options})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts == sorted(counts), counts[-1]) == (True, 4)
    prompt = len(worker.sequences[-1].start.tokens)
    assert {chunk["usage"]["prompt_tokens"] for chunk in chunks} == {prompt}


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_choice": ['"\x7f" | /.*/']}, '"\x7f" | /.*/'),
        ({"guided_regex": "a{3}"}, "aaa"),
        ({"guided_json": {"const": "x"}}, '"x"'),
        ({"guided_json": '{"const": "x"}'}, '"x"'),
        ({"guided_grammar": 'root ::= "gbnf"'}, "gbnf"),
        ({"guided_grammar": 'start: "lark"'}, "lark"),
        ({"structured_outputs": {"choice": ["yes"]}}, "yes"),
        ({"structured_outputs": {"regex": "a{3}"}}, "aaa"),
        ({"structured_outputs": {"json": {"const": "x"}}}, '"x"'),
        ({"structured_outputs": {"grammar": 'root ::= "gbnf"'}}, "gbnf"),
        ({"grammar": 'root ::= "a"'}, "a"),
        ({"json_schema": {"const": "x"}}, '"x"'),
        ({"response_format": {"type": "json_object", "schema": {"const": "x"}}}, '"x"'),
    ],
)
def test_formats(real, fields, text):
    _, chat = call(real, CHAT, {"messages": HELLO, "think": False, "seed": 0} | fields)
    _, completion = call(real, COMPLETIONS, {"prompt": "x", "max_tokens": -1, "seed": 0} | fields)
    assert chat["choices"][0]["message"]["content"].strip() == text
    assert completion["choices"][0]["text"].strip() == text


def test_the_probabilities_of_choices_are_those_of_scoring_each(real):
    texts = ["a", "b", "a!", "hello", *"cdefghij"]

    def probability(text):
        prompt = real.client.tokenize("x") + real.client.tokenize(text)
        tokens = real.client.generate(prompt, prompt_logprobs=0, max_tokens=0).prompt
        return math.exp(sum(token.logprob for token in tokens[1:]))

    masses = {text: probability(text) for text in texts}
    masses["a"] -= masses["a!"]
    expected = {text: mass / sum(masses.values()) for text, mass in masses.items()}
    body = {"prompt": "x", "guided_choice": [*texts, "b"], "choice_probabilities": True}
    [choice] = call(real, COMPLETIONS, body)[1]["choices"]
    assert choice["choice_probabilities"] == pytest.approx(expected, rel=1e-9)
    [streamed] = events(real, COMPLETIONS, body)[-1]["choices"]
    assert streamed["choice_probabilities"] == choice["choice_probabilities"]


def test_a_budget_closes_the_reasoning_and_choices_are_scored_after_it(real):
    def ask(seed):
        body = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": "opened"}}
        body |= {"guided_choice": ["a", "b"], "choice_probabilities": True, "seed": seed}
        return call(real, CHAT, body | {"thinking_token_budget": 5})[1]

    one, other = ask(1), ask(2)
    [choice], usage = one["choices"], one["usage"]
    assert choice["message"]["content"] in ("a", "b")
    assert usage["completion_tokens_details"]["reasoning_tokens"] == usage["completion_tokens"] - 1
    assert 5 < usage["completion_tokens"] <= 5 + len("\n</think>\n\n") + 1
    assert choice["choice_probabilities"] != other["choices"][0]["choice_probabilities"]
