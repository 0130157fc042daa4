"""What models write in each kind of format, beyond what their templates show."""

import json

import pytest

from tests.coordinator.tool_calls.models import Turn, assistant, model

OSLO = ("weather", '{"city": "Oslo"}')
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}


def xml(**values):
    members = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function=f>\n{members}</function>\n</tool_call>"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        *(({"type": "string"}, text, json.dumps(text)) for text in ("3", "true", '"a"', "[1]", "")),
        ({"type": "string"}, "\n  a\n", '"\\n  a\\n"'),
        ({"type": "string"}, "a\n</parameter>b", '"a\\n</parameter>b"'),
        ({"type": "integer"}, " 3 ", "3"),
        ({"type": "integer"}, "three", '"three"'),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "array"}, "[0.10,2]", "[0.10,2]"),
        ({"type": "object"}, "{'a': [None, 'b\\'c']}", '{"a": [null, "b\'c"]}'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"enum": [1, 2]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "7", '"7"'),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "7", '"7"'),
        ({"$ref": "#/properties/a"}, "7", "7"),
        (OPTIONAL, "None", "null"),
        (OPTIONAL, "nul", '"nul"'),
        (OPTIONAL, "nullable", '"nullable"'),
        (OPTIONAL, "7", '"7"'),
        ({"type": ["string", "integer"]}, "7", "7"),
        ({"type": ["string", "integer"]}, "7.5", '"7.5"'),
        ({}, "7", "7"),
        ({}, "Oslo", '"Oslo"'),
        ({"type": 3, "anyOf": "x", "enum": {}, "$ref": [], "required": 1}, "7", "7"),
    ],
)
def test_a_bare_value_is_typed_as_its_schema_says(schema, text, expected, stream):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    turn = model("xml").read("</think>" + xml(a=text), tools=tools, stream_arguments=stream)
    assert turn == Turn("", "", [("f", f'{{"a": {expected}}}')])


def test_a_schema_whose_unions_multiply_is_no_burden():
    levels = {
        f"{i}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 9}] * 9} for i in range(99)
    }
    tools = {"f": {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels}}
    assert model("xml").read("</think>" + xml(a=1), tools=tools).calls == [("f", '{"a": 1}')]


@pytest.mark.parametrize(("flag", "expected"), [("true", '"7"'), ("false", "7")])
def test_a_format_may_say_itself_what_is_a_string(flag, expected):
    reply = (
        f'<|M|calls><|M|invoke name="f"><|M|value name="a" string="{flag}">7</|M|value>'
        "</|M|invoke></|M|calls>"
    )
    assert model("typed").read(reply, tools={"f": {}}).calls == [("f", f'{{"a": {expected}}}')]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (r"'\u00e9\x41\ud83e\udd99\n'", "\u00e9A\U0001f999\n"),
        (r"'C:\dir\ud800\u12'", r"C:\dir\ud800\u12"),
        ("'it's'", "it's"),
        ('{"b": [True, null,], c: -1.5}', {"b": [True, None], "c": -1.5}),
    ],
)
def test_python_s_literals(written, expected):
    reply = f"<|calls_begin|>[f( a = {written} )]<|calls_end|>"
    [(_, arguments)] = model("pythonic").read(reply, tools={"f": {}}).calls
    assert json.loads(arguments.encode()) == {"a": expected}


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "Oslo", "[1 2]", ""], ids=len)
def test_a_malformed_literal_is_content(value):
    reply = f"<|tool_call>call:weather{{city:{value}}}<tool_call|>"
    assert model("gemma").read(reply) == Turn("", reply, [])


def test_gemma_s_thought_and_call():
    reply = "<|channel>thought\nHm.\n<channel|>"
    reply += '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
    assert model("gemma").read(reply) == Turn("Hm.", "", [OSLO])


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>commentary to=functions.weather json",
        "<|channel|>analysis to=functions.weather",
        " to=functions.weather<|channel|>commentary json",
    ],
)
def test_harmony_s_calls(header):
    call = f"{header}<|message|>{OSLO[1]}"
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    assert model("harmony").read(call) == Turn("", "", [OSLO])
    assert model("harmony").read(THOUGHT + preamble + call) == Turn("Hm.", "Wait.", [OSLO])


@pytest.mark.parametrize("tools", [{}, {"weather": {}}])
def test_harmony_s_answer(tools):
    text = "Write to=functions.weather <|chan"
    reply = f"{THOUGHT}{THOUGHT}<|channel|>final<|message|>{text}"
    assert model("harmony").read(reply, tools=tools) == Turn("Hm.Hm.", text, [])


def test_a_prefilled_answer_goes_on():
    m = model("qwen")
    assert m.read(f" <think>a {CALL}", continues=True) == Turn("", " <think>a", [OSLO])
    bare = '{"name": "weather", "parameters": {}}'
    assert model("llama").read(bare, continues=True) == Turn("", bare, [])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"<think>\nHm.\n{CALL}", Turn("Hm.", "", [OSLO])),
        (f"<think>Hm.{CALL}\n{CALL} So.", Turn("Hm.So.", "", [OSLO, OSLO])),
        (f"<think>A <tool_call> then {CALL}", Turn("A <tool_call> then", "", [OSLO])),
        (f"<think>Hm. {CALL} No.</think>Yes", Turn(f"Hm. {CALL} No.", "Yes", [])),
        (f"<think>Hm. {CALL}</think>{CALL}", Turn(f"Hm. {CALL}", "", [OSLO])),
        ('<think>Hm. <tool_call>{"name": "sun"}', Turn('Hm. <tool_call>{"name": "sun"}', "", [])),
    ],
)
def test_a_call_within_reasoning_counts_if_the_turn_ends_there(reply, expected, stream):
    assert model("qwen").read(reply, stream_arguments=stream) == expected


def test_a_call_within_reasoning_that_a_limit_cuts_stays_a_thought():
    assert model("qwen").read(f"<think>Hm. {CALL}", cut=True) == Turn(f"Hm. {CALL}", "", [])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "marker"), [("granite-3.1", "<tool_call>"), ("granite-3.3", "<|tool_call|>")]
)
def test_granite_3_writes_a_list_and_may_put_the_arguments_first(name, marker, stream):
    calls = '[{"arguments": {"city": "Oslo"}, "name": "weather"}, {"name": "weather.now"}]'
    turn = model(name).read(marker + calls, stream_arguments=stream)
    assert turn == Turn("", "", [("weather", '{"city": "Oslo"}'), ("weather.now", "{}")])


def test_in_a_granite_3_call_only_the_marker_becomes_a_control_token():
    m = model("granite-3.3")
    call = assistant(("weather", {"city": "<|tool_call|><|im_end|>"}))
    plain, quoting = (m.template.encode([message]) for message in (assistant(), call))
    marker = m.tokenizer.control_ids["<|tool_call|>"]
    assert sorted(t for t in quoting if t > 255) == sorted([marker, *(t for t in plain if t > 255)])
