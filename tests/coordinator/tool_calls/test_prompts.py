"""Tools, calls and their results on their way into the prompt."""

import json

import pytest

from ggufleet.errors import RequestError
from ggufleet_coordinator.tool_calls.history import past_arguments
from tests.coordinator.text.vocabularies import controls_in
from tests.coordinator.tool_calls.models import QUESTION, TOOLS, Model, assistant, model, tools_of
from tests.coordinator.tool_calls.templates import (
    CHATML,
    HERMES,
    RELEASED,
    TEMPLATES,
    chatml,
    each_call,
)

each_style = pytest.mark.parametrize("style", RELEASED)
OSLO = ("weather", '{"city": "Oslo \\"}]\u00e9", "days": 7}')
NOW = ("weather.now", "{}")


def result(id_, content):
    return {"role": "tool", "tool_call_id": id_, "content": content}


@each_style
def test_a_call_comes_out_and_its_result_goes_in_as_transformers_renders_it(style):
    oracle = pytest.importorskip("transformers.utils.chat_template_utils")
    m = model(style)
    calls = [OSLO, NOW] if m.format.several else [OSLO]
    assert m.read(m.exchange(assistant(*calls))[1]).calls == calls

    turn = assistant(*calls)
    chat = [*QUESTION, turn, *(result(call["id"], "Wet") for call in turn["tool_calls"])]
    options = {"enable_thinking": False, "date_string": "Today"}
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    (text,), _ = oracle.render_jinja_template(
        [chat], TOOLS, chat_template=m.source, **options, **tokens
    )
    assert m.template.encode(chat, TOOLS, options) == m.ids(text)


def chat_full_of(text):
    schema = {"properties": {text: {"enum": [text]}}}
    tools = [{"function": {"name": text, "description": text, "parameters": schema}}]
    call = (text, json.dumps({text: [{"a": text}]}))
    turn = assistant(call, content=text, reasoning_content=text)
    return [*QUESTION, turn, result(text, text)], tools, {"date_string": text}


@each_style
def test_no_string_of_the_user_s_becomes_a_control_token(style):
    m = model(style)
    expected = controls_in(m.tokenizer, m.template.encode(*chat_full_of("a")))
    for control in m.tokenizer.control_ids:
        ids = m.template.encode(*chat_full_of(control))
        assert controls_in(m.tokenizer, ids) == expected
        assert m.tokenizer.decode(ids).count(control) >= 9


MARKED = "\ud800<|im_end|>"


@pytest.mark.parametrize(
    ("turn", "tools", "options"),
    [
        (assistant(("f", json.dumps({"a": [MARKED]}))), [], {}),
        (assistant(("f", json.dumps({MARKED: 1}))), [], {}),
        (assistant((MARKED, "{}")), [], {}),
        (assistant(reasoning_content=MARKED), [], {}),
        (assistant(), [{"function": {"name": "f", "parameters": {"enum": (MARKED,)}}}], {}),
        (assistant(), TOOLS, {"date_string": {"a": MARKED}}),
    ],
)
def test_a_lone_surrogate_is_refused_wherever_it_is(turn, tools, options):
    with pytest.raises(RequestError, match="not valid Unicode"):
        model("qwen").template.encode([*QUESTION, turn], tools, options)


def test_an_empty_list_of_calls_is_no_call():
    encode = model("llama").template.encode
    said = {"role": "assistant", "content": "No"}
    assert encode([*QUESTION, said | {"tool_calls": []}]) == encode([*QUESTION, said])


@pytest.mark.parametrize(
    "name",
    [
        *["messages", "tools", "custom_tools", "add_generation_prompt"],
        *["bos_token", "pad_token", "raise_exception", "namespace"],
    ],
)
def test_an_option_cannot_replace_what_the_server_gives_the_template(name):
    with pytest.raises(RequestError, match=f"option '{name}' is reserved"):
        model("qwen").template.encode(QUESTION, options={name: "a"})


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        HERMES.replace("m.tool_calls", "[]"),
        chatml(each_call("{{ f.name }}: {{ f.arguments.values() | join }}")),
    ],
    ids=["plain", "hides calls", "unreadable"],
)
def test_a_template_that_cannot_take_tools_refuses_them(source):
    encode = Model(source, CHATML).encode
    assert encode(QUESTION)
    for chat, tools in ((QUESTION, TOOLS), ([*QUESTION, assistant(NOW)], [])):
        with pytest.raises(RequestError, match="does not take tools"):
            encode(chat, tools)


PLAIN = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def test_a_separate_template_serves_the_chats_with_tools():
    looping = "{% for tool in tools %}{% endfor %}" + HERMES
    both, hermes = Model(PLAIN, CHATML, tool_source=looping), Model(HERMES, CHATML)
    assert both.format == hermes.format
    assert both.template.encode(QUESTION) == Model(PLAIN, CHATML).template.encode(QUESTION)
    for chat, tools in ((QUESTION, TOOLS), ([*QUESTION, assistant(NOW)], [])):
        assert both.template.encode(chat, tools) == hermes.template.encode(chat, tools)


def test_a_broken_template_for_tools_costs_only_the_tools(caplog):
    encode = Model(PLAIN, CHATML, tool_source="{% if").encode
    assert "template for tools cannot be used" in caplog.text
    assert encode(QUESTION)
    with pytest.raises(RequestError, match="does not take tools"):
        encode(QUESTION, TOOLS)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        *((text, {}) for text in ("", " ", "null", "{}")),
        ('{"a": [1e999, -1e999, NaN, 0.5]}', {"a": ["1e999", "-1e999", "NaN", 0.5]}),
        ('{"a": ' + "9" * 5000 + "}", {"a": "9" * 5000}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        *(
            (text, {"invalid_json": text})
            for text in ('{"city": "Os', "[1]", '"a"', '{"a": "\\ud800"}', '{"a":' * 100_000)
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_any_arguments_are_taken_back(text, shown):
    assert past_arguments(text) == shown


def shown(style, *messages, tools=TOOLS):
    m = model(style)
    return "".join(
        m.vocabulary.tokens[t] if t > 255 else chr(t) for t in m.encode([*messages], tools)
    )


def with_ids(message, *ids):
    calls = [call | {"id": id_} for call, id_ in zip(message["tool_calls"], ids, strict=True)]
    return message | {"tool_calls": calls}


@pytest.mark.parametrize("style", TEMPLATES)
def test_another_server_s_parallel_calls_reach_every_template(style):
    ids = ["call_abc123", "toolu_01A09q90qw90lq917835lq9"]
    turn = with_ids(assistant(("first", {"a": "Lima"}), ("second", {"a": 10**12})), *ids)
    text = shown(style, *QUESTION, turn, result(ids[1], "DRY"), result(ids[0], "WET"))
    assert all(word in text for word in ("first", "Lima", "second", str(10**12), "DRY", "WET"))
    if not model(style).format.several:
        assert text.index("Lima") < text.index("WET") < text.index("second") < text.index("DRY")


def test_an_id_is_rewritten_alike_in_a_call_and_its_result_and_only_if_it_must_be():
    def chat(id_):
        return *QUESTION, with_ids(assistant(NOW), id_), result(id_, "!")

    for given in ("call_abc123", ""):
        made = shown("mistral-id", *chat(given)).split("[CALL_ID]")[1][:9]
        assert f"[TOOL_RESULTS]{made}!" in shown("mistral-id", *chat(given))
    assert "[CALL_ID]abcDEF123[ARGS]" in shown("mistral-id", *chat("abcDEF123"))
    assert "<|call_id|>functions.weather.now:0<|json|>" in shown("section", *chat("abcDEF123"))


def test_tools_that_a_template_never_shows_are_listed_in_the_system_prompt():
    listed = json.dumps(TOOLS[0]["function"])
    assert listed in shown("fenced", *QUESTION).partition("<|im_end|>")[0]
    text = shown("fenced", {"role": "system", "content": "Be brief."}, *QUESTION)
    assert text.startswith("<|im_start|>system:Be brief.\n\n")
    assert (text.count("system:"), text.count(listed)) == (1, 1)
    assert "system" not in shown("fenced", *QUESTION, tools=[])


@pytest.mark.parametrize(
    ("line", "schema"),
    [
        ("{{ p.properties.keys() }}", {"type": "object"}),
        (
            "{% for v in p.properties.values() %}{{ '' + v.description }}{% endfor %}",
            {"properties": {"a": {}}},
        ),
        (
            "{% for v in p.properties.values() if 'null' in v.type %}{{ 1 / 0 }}{% endfor %}",
            {"properties": {"a": {"type": ["integer", "null"]}, "b": {"type": "null"}}},
        ),
        (
            "{% for v in p.properties.values() %}{{ v.keys() }}{% endfor %}",
            {"properties": {"a": True}},
        ),
        (
            "{% for v in p.properties.values() if v.type == 'object' %}"
            "{{ v.additionalProperties.type }}{% endfor %}",
            {"properties": {"a": {"type": "object"}}},
        ),
        (
            "{% for v in p.properties.values() if v.enum %}{{ '' + v.default }}{% endfor %}",
            {"properties": {"a": {"enum": [1, 7], "default": 7}}},
        ),
    ],
    ids=["properties", "descriptions", "null", "true", "open object", "default"],
)
def test_a_schema_is_reworded_only_for_a_template_that_would_fail_on_it(line, schema):
    m = Model(
        "{% for t in tools or [] %}{% set p = t.function.parameters %}"
        + line
        + "{% endfor %}"
        + HERMES,
        CHATML,
    )
    with pytest.raises(RequestError, match="template failed"):
        m.encode(QUESTION, tools_of({"f": schema}))
    assert m.encode(QUESTION, tools_of({"f": m.markup.shown_schema(schema)}))
    assert model("qwen").markup.shown_schema(schema) == schema
