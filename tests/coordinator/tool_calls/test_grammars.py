"""What the masks allow: required calls, strict tools, calls or a format, and reasoning before."""

import json

import pytest

from ggufleet.errors import RequestError
from ggufleet_coordinator.tool_calls.parser_options import Mode
from tests.coordinator.tool_calls.models import SCHEMAS, Turn, assistant, model, tools_of
from tests.coordinator.tool_calls.templates import TEMPLATES

each_template = pytest.mark.parametrize("name", TEMPLATES)
OSLO = ("weather", {"city": "Oslo }]\u00e9", "days": 7})
NOW = ("weather.now", {})
WRONG = [
    *(("weather", each) for each in ({}, {"city": "a" * 21}, {"city": "a", "days": 2})),
    *[("weather", {"city": "a", "b": 1}), (NOW[0], OSLO[1]), ("sun", {})],
]
ANSWER = '{"name": "a <tool_call> b"}'
FORMAT = 'start: %json {"properties": {"name": {"type": "string"}}, "type": "object"}'


def accepts(name, message, mode, tools=SCHEMAS, **keys):
    """Whether the masks allow a message as the template writes it."""
    m = model(name)
    prompt, reply = m.exchange({"reasoning_content": "Hm."} | message, tools_of(tools))
    # An exact grammar begins right after the reasoning, and a spelled-out tag opens none.
    if mode.exact and (name in ("qwen", "hermes-control") or not m.markup.reasoning_start_ids):
        prompt, reply = m.exchange(message, tools_of(tools))
    return m.constrained(mode, tools, prompt=prompt, **keys).accepts(reply)


@each_template
@pytest.mark.parametrize("mode", [Mode.REQUIRED, Mode.STRICT, Mode.FORMAT])
def test_valid_calls_are_allowed_as_the_template_writes_them_and_no_others(name, mode):
    keys = {}
    if mode is Mode.FORMAT:
        keys = {"format": FORMAT.replace("string", "null"), "padded": True}
    assert accepts(name, assistant(OSLO), mode, **keys)
    assert accepts(name, assistant(NOW), mode, single_call=True, **keys)
    for call in WRONG:
        assert not accepts(name, assistant(call), mode, **keys), call
    if model(name).format.several:
        assert accepts(name, assistant(OSLO, NOW, OSLO), mode, **keys)
        assert not accepts(name, assistant(OSLO, NOW), mode, single_call=True, **keys)


@each_template
def test_text_is_allowed_unless_a_call_is_required(name):
    text = assistant(content="No {rain} <today>\n")
    assert accepts(name, text, Mode.STRICT)
    assert not accepts(name, text, Mode.REQUIRED)
    if not name.startswith("llama"):  # whose template writes text or a call
        assert accepts(name, assistant(OSLO, content="Wait."), Mode.STRICT)
        assert not accepts(name, assistant(WRONG[0], content="Wait."), Mode.STRICT)


@each_template
def test_an_answer_in_the_format_is_content_whatever_it_holds(name):
    m = model(name)
    assert accepts(name, assistant(content='{"name": "a"}'), Mode.FORMAT, format=FORMAT)
    assert not accepts(name, assistant(content='{"name": 1}'), Mode.FORMAT, format=FORMAT)
    assert not accepts(name, assistant(content="No"), Mode.FORMAT, format=FORMAT)
    prompt, reply = m.exchange(assistant(content="SLOT"))
    at = reply.index(ord("S"))
    reply[at : at + 4] = ANSWER.encode()
    turn = m.read(reply, prompt=prompt, mode=Mode.FORMAT)
    assert (turn.content or turn.reasoning, turn.calls) == (ANSWER, [])


@pytest.mark.parametrize("name", ["hermes-control", "mistral-args", "gemma"])
def test_a_marker_that_is_spelled_out_cannot_slip_a_call_past_the_grammar(name):
    m = model(name)
    _, reply = m.exchange(assistant(WRONG[0]))
    spelled = b"".join(m.markup.token_bytes_with_calls[token] for token in reply)
    assert m.read(list(spelled)).calls
    assert not m.constrained(Mode.STRICT).accepts(list(spelled))


@pytest.mark.parametrize("mode", [Mode.STRICT, Mode.FORMAT])
def test_a_call_within_reasoning_ends_it_and_is_held(mode):
    m = model("xml")

    def reply(call):
        return m.ids("Hm.\n") + m.exchange(assistant(call))[1]

    assert m.constrained(mode).accepts(reply(OSLO))
    assert not m.constrained(mode).accepts(reply(WRONG[0]))
    arguments = json.dumps(OSLO[1], ensure_ascii=False)
    assert m.read(reply(OSLO), mode=mode) == Turn("Hm.", "", [("weather", arguments)])


@pytest.mark.parametrize("padded", [False, True])
def test_white_space_does_not_decide_between_a_call_and_the_format(padded):
    m = model("xml")
    keys = {"mode": Mode.FORMAT, "padded": padded}
    for answer in (m.ids("{}"), m.exchange(assistant(NOW))[1]):
        reply = m.ids("Hm.</think>\n\n") + answer
        assert m.constrained(format=FORMAT, **keys).accepts(reply) == padded
    assert m.read("Hm.</think>\n\n{}", **keys).content == ("{}" if padded else "\n\n{}")


def test_a_turn_cannot_end_within_reasoning():
    m = model("xml")
    assert not m.constrained(Mode.STRICT).accepts(m.ids("Hm."))
    assert m.constrained(Mode.STRICT).accepts(m.ids("Hm.</think>"))


@pytest.mark.parametrize("name", ["qwen", "harmony"])
def test_a_prefilled_answer_needs_no_opening(name):
    m = model(name)
    assert m.constrained(Mode.STRICT, continues=True).accepts(m.ids(" Sir"))
    assert m.constrained(Mode.FORMAT, {}, FORMAT, continues=True).accepts(m.ids("{}"))


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("xml", "", "</think>"),
        ("qwen", "<think>", "</think>"),
        ("hermes-spelled", "<think>", "</think>"),
        ("gemma", "<|channel>thought", "<channel|>"),
        ("harmony", "<|channel|>analysis<|message|>", "<|end|>"),
    ],
)
@pytest.mark.parametrize("budget", [0, 3])
def test_reasoning_is_closed_at_its_budget(name, opening, closing, budget):
    m = model(name)

    def allows(count):
        reply = m.ids(f"{opening}{'a' * count}{closing}and so on")
        return m.constrained(Mode.FREE, {}, budget=budget).accepts(reply)

    assert allows(budget)
    assert not allows(budget + 1)


NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
    "required": ["next"],
    "additionalProperties": False,
}
PAIR = {"type": "array", "prefixItems": [{"const": "x"}], "items": {"type": "integer"}}


@pytest.mark.parametrize("name", ["xml", "key-value", "typed", "gemma"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "\u65e5\n<"], ["a", "abcd"]),
        ({"type": "string", "pattern": r"^\d+(a|b)$"}, ["12a"], ["12", "x1a", "1ab"]),
        ({"type": "string", "pattern": "b/+"}, ["ab//c"], ["abc"]),
        ({"type": "string", "pattern": "^a|b$"}, ["ax", "xb"], []),
        ({"type": "string", "format": "date-time"}, ["2026-01-31T09:30:00Z"], ["2026-01-31"]),
        ({"enum": ["a", "ab", 3, None]}, ["a", "ab", 3, None], ["b", 4, True]),
        ({"type": "integer", "minimum": 5}, [5, 120], [4, 5.5, "x"]),
        ({"type": "boolean"}, [True, False], [1, None]),
        ({"const": {"k": [1, "v"]}}, [{"k": [1, "v"]}], [{"k": [1]}, {}]),
        ({"$ref": "#/$defs/node"}, [{"next": {"next": None}}], [{"next": {}}]),
        (PAIR | {"minItems": 2, "maxItems": 3}, [["x", 1], ["x", 1, 2]], [["x"], ["x", 1, 2, 3]]),
        ({"type": "object", "additionalProperties": {"type": "null"}}, [{"k l": None}], [{"k": 1}]),
        ({}, ["", "a", 1, [{"k": "v"}]], []),
    ],
)
def test_values_are_held_to_their_schemas(name, schema, good, bad):
    root = {"type": "object", "properties": {"a": schema}, "$defs": {"node": NODE}}
    for value in good + bad:
        allowed = accepts(name, assistant(("f", {"a": value})), Mode.REQUIRED, {"f": root})
        assert allowed == any(value is each for each in good), value


@pytest.mark.parametrize("name", ["xml", "pythonic", "gemma"])
def test_arguments_that_are_not_json_may_come_in_any_order(name):
    keys = [f"k{i}" for i in range(70)]
    root = {"type": "object", "properties": dict.fromkeys(keys, {"type": "integer"})}  # noqa: RUF024
    tools = {"f": root | {"required": ["k69", "k1"]}}

    def allows(*given):
        return accepts(name, assistant(("f", dict.fromkeys(given, 1))), Mode.REQUIRED, tools)

    assert allows("k1", "k69")
    assert allows("k68", "k69", "k0", "k1")
    assert not allows("k68", "k1", "k0")


def test_an_argument_cannot_come_twice():
    m = model("gemma")
    call = '<|tool_call>call:weather{city:<|"|>a<|"|>,days:1%s}<tool_call|>'
    assert m.constrained(Mode.REQUIRED).accepts(m.ids(call % ""))
    assert not m.constrained(Mode.REQUIRED).accepts(m.ids(call % ",days:7"))


@each_template
def test_a_tool_that_is_not_strict_takes_any_arguments(name):
    tools = {"f": {"type": "object"}}
    for arguments in ({}, {"a": "b", "c": 1}):
        message = assistant(("f", arguments))
        assert accepts(name, message, Mode.STRICT, tools)


def test_a_grammar_that_would_be_huge_is_refused():
    refs = {f"k{i}": {"$ref": "#/$defs/n", "minimum": i} for i in range(1000)}
    tools = {"f": {"type": "object", "properties": refs, "$defs": {"n": {"type": "integer"}}}}
    with pytest.raises(RequestError, match="tools make too large a grammar"):
        model("xml").constrained(Mode.REQUIRED, tools)
