"""Tools in each style: into the prompt, out of the reply, and forced by a grammar."""

import json
import random
from functools import cache

import jsonschema
import llguidance
import pytest

from ggufleet.errors import RequestError
from ggufleet_coordinator.tool_calls.styles import Syntax
from tests.coordinator.text.vocabularies import controls_in, plain
from tests.coordinator.tool_calls.styles import (
    CHATML,
    HERMES,
    QUESTION,
    SCHEMAS,
    STYLES,
    TOOLS,
    Model,
    Turn,
    assistant,
    model,
)

each_style = pytest.mark.parametrize("style", STYLES)
OSLO = ("weather", '{"city": "Oslo \\"}]\u00e9", "days": 7}')
NOW = ("weather.now", "{}")


def calling(*calls):
    return assistant(*((f"call0000{i}", *call) for i, call in enumerate(calls)))


@each_style
def test_the_style_is_recognised(style):
    expected = {"llama": Syntax.LLAMA, "mistral": Syntax.MISTRAL_ARGS}.get(style.split("-")[0])
    expected = Syntax.MISTRAL_LIST if style == "mistral-list" else expected or Syntax.HERMES
    assert model(style).style.syntax is expected
    assert model(style).style.several == (expected is not Syntax.LLAMA)


@each_style
def test_a_call_comes_out_and_its_result_goes_in_as_transformers_renders_it(style):
    oracle = pytest.importorskip("transformers.utils.chat_template_utils")
    m = model(style)
    calls = [OSLO, NOW] if m.style.several else [OSLO]
    parser = m.parser()
    assert "".join(map(parser.push, m.written(calling(*calls)))) + parser.flush() == ""
    assert [(c.index, (c.name, c.arguments)) for c in parser.calls] == list(enumerate(calls))

    def chat(arguments):
        turn = assistant(*((c.id, c.name, arguments(c.arguments)) for c in parser.calls))
        results = [{"role": "tool", "tool_call_id": c.id, "content": "Wet"} for c in parser.calls]
        return [*QUESTION, turn, *results]

    options = {"enable_thinking": False, "date_string": "Today"}
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    (text,), _ = oracle.render_jinja_template(
        [chat(json.loads)], TOOLS, chat_template=m.source, **options, **tokens
    )
    for arguments in (str, json.loads):
        assert m.template.encode(chat(arguments), TOOLS, options) == m.ids(text)


def chat_full_of(text):
    schema = {"properties": {text: {"enum": [text]}}}
    tools = [{"function": {"name": text, "description": text, "parameters": schema}}]
    call = ("call00000", text, json.dumps({text: [{"a": text}]}))
    turn = assistant(call, content=text, reasoning_content=text)
    result = {"role": "tool", "tool_call_id": text, "content": text}
    return [*QUESTION, turn, result], tools, {"date_string": text}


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
        (calling(("f", json.dumps({"a": [MARKED]}))), [], {}),
        (calling(("f", json.dumps({MARKED: 1}))), [], {}),
        (calling((MARKED, "{}")), [], {}),
        (assistant(reasoning_content=MARKED), [], {}),
        (assistant(), [{"function": {"name": "f", "parameters": {"enum": (MARKED,)}}}], {}),
        (assistant(), TOOLS, {"date_string": {"a": MARKED}}),
    ],
)
def test_a_lone_surrogate_is_refused_wherever_it_is(turn, tools, options):
    with pytest.raises(RequestError, match="not valid Unicode"):
        model("qwen").template.encode([*QUESTION, turn], tools, options)


@pytest.mark.parametrize("arguments", ["{", "[1]", '"a"', "[" * 100_000], ids=len)
def test_arguments_that_are_no_object_are_refused(arguments):
    with pytest.raises(RequestError, match="call of 'f' are not a JSON object"):
        model("qwen").template.encode([*QUESTION, calling(("f", arguments))])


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
        HERMES.replace("{{ tool | tojson }}", ""),
        HERMES.replace("m.tool_calls", "[]"),
        HERMES.replace('{"name": "{{ call.function.name }}"', "<function={{ call.function.name }}"),
    ],
    ids=["plain", "hides tools", "hides calls", "unknown style"],
)
def test_a_template_that_cannot_take_tools_refuses_them(source):
    encode = Model(source, CHATML).template.encode
    assert encode(QUESTION)
    for chat, tools in ((QUESTION, TOOLS), ([*QUESTION, calling(NOW)], [])):
        with pytest.raises(RequestError, match="does not take tools"):
            encode(chat, tools)


PLAIN = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def test_a_separate_template_serves_the_chats_with_tools():
    looping = "{% for tool in tools %}{% endfor %}" + HERMES
    both, hermes = Model(PLAIN, CHATML, tool_source=looping), Model(HERMES, CHATML)
    assert both.style.syntax is Syntax.HERMES
    assert both.template.encode(QUESTION) == Model(PLAIN, CHATML).template.encode(QUESTION)
    for chat, tools in ((QUESTION, TOOLS), ([*QUESTION, calling(NOW)], [])):
        assert both.template.encode(chat, tools) == hermes.template.encode(chat, tools)


def test_a_broken_template_for_tools_costs_only_the_tools(caplog):
    encode = Model(PLAIN, CHATML, tool_source="{% if").template.encode
    assert "template for tools cannot be used" in caplog.text
    assert encode(QUESTION)
    with pytest.raises(RequestError, match="does not take tools"):
        encode(QUESTION, TOOLS)


@cache
def guide(style):
    tokenizer = model(style).tokenizer

    class Tokens:
        eos_token_id, bos_token_id = tokenizer.vocabulary.eos_id, None
        special_token_ids = sorted(tokenizer.control_ids.values())
        tokens = tuple(
            data or spelling.encode()
            for data, spelling in zip(
                tokenizer.token_bytes, tokenizer.vocabulary.tokens, strict=True
            )
        )

        def __call__(self, text):
            return plain(tokenizer, text)

    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(Tokens()))


def matcher(style, schemas=SCHEMAS, **keys):
    made = llguidance.LLMatcher(guide(style), model(style).style.grammar(schemas, **keys))
    assert made.get_error() == ""
    return made


def allowed(made):
    return [token for token, bias in enumerate(made.compute_logit_bias()) if bias]


def accepts(style, ids, schemas=SCHEMAS, **keys):
    made = matcher(style, schemas, **keys)
    in_masks = all(token in allowed(made) and made.consume_token(token) for token in ids)
    return in_masks and made.is_accepting()


@each_style
def test_the_grammar_takes_valid_calls_as_the_template_writes_them_and_no_others(style):
    m = model(style)
    oslo, now = m.written(calling(OSLO)), m.written(calling(NOW))
    assert accepts(style, oslo)
    assert accepts(style, m.ids("\n\n") + now, single=True)
    assert not accepts(style, oslo, {"weather.now": {}})
    for ids in ([], oslo[:-1], m.ids("Hi") + oslo, oslo + m.ids("Hi")):
        assert not accepts(style, ids)
    for call in (("weather", "{}"), ("weather", '{"city": 1}'), (NOW[0], OSLO[1]), ("sun", "{}")):
        assert not accepts(style, m.written(calling(call)))
    if m.style.several:
        assert accepts(style, m.written(calling(OSLO, NOW, OSLO)))
        assert not accepts(style, m.written(calling(OSLO, NOW)), single=True)


@each_style
@pytest.mark.parametrize("single", [False, True])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(style, single):
    m, rng, counts = model(style), random.Random(0), set()
    for _ in range(25):
        made, ids = matcher(style, single=single), []
        while (token := rng.choice(allowed(made))) != m.tokenizer.vocabulary.eos_id:
            assert made.consume_token(token)
            ids.append(token)
        turn = m.read(ids, constrained=True)
        assert turn == Turn("", "", turn.calls)
        for name, arguments in turn.calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
        counts.add(min(len(turn.calls), 2))
    assert counts == ({1, 2} if m.style.several and not single else {1})


def test_a_schema_cannot_switch_off_its_own_checks():
    schema = {"not": {"required": ["a"]}, "x-guidance": {"lenient": True}}
    grammar = model("qwen").style.grammar({"f": schema})
    assert '"not"' in llguidance.LLMatcher.validate_grammar(grammar, guide("qwen"))


@pytest.mark.parametrize(
    ("schemas", "message"), [({}, "no tools"), ({"f": {"type": "array"}}, "'f' are not an object")]
)
def test_a_call_that_cannot_be_made_is_refused(schemas, message):
    with pytest.raises(RequestError, match=message):
        model("qwen").style.grammar(schemas)
