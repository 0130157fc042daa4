"""Structured output, on real workers. A random model follows a format only if it is made to."""

import json
import re

import jsonschema
import pytest

from benchmarks.schemas import SCHEMAS
from ggufleet import RequestError
from tests.coordinator.mock_worker import vocabulary
from tests.coordinator.thinker import END_THINK, THINK
from tests.tiny import IM_END

CLOSING = dict.fromkeys(b'"]}', 4) | {THINK: -100}


@pytest.mark.parametrize("name", SCHEMAS)
def test_replies_fit_their_schema(thinker, name):
    schema = SCHEMAS[name]
    first = thinker.chat("x", json_schema=schema, n=4, seed=1, max_tokens=150, logit_bias=CLOSING)
    ended = [each for each in [first, *first.other_choices] if each.finish.reason != "length"]
    assert ended
    for reply in ended:
        assert reply.finish.reason == "end_of_turn"
        jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize(
    ("format", "pattern"),
    [
        ({"regex": r"^\d{3}/[é😀]\n$"}, r"[0-9]{3}/[é😀]\n"),
        ({"regex": ""}, ""),
        ({"regex": "<think>a"}, "<think>a"),
        ({"choices": ["yes", "yes, sir", 'a "b"\\', "😀", ""]}, r'yes|yes, sir|a "b"\\|😀|'),
        ({"choices": ["<|im_end|>"]}, r"<\|im_end\|>"),
        ({"lark": 'start: "(" start ")" | "stop=%json {" // stop='}, r"\(*stop=%json \{\)*"),
        ({"lark": 'start: "n=" %json {"enum": [1, 2], "title": "n"} ";"'}, r"n=\s*[12]\s*;"),
        ({"gbnf": 'root ::= item ("," item){2}\nitem ::= [a-c]'}, "[a-c],[a-c],[a-c]"),
        (
            {"json_schema": {"$schema": "http://json-schema.org/draft-04/schema#", "const": 3}},
            "3",
        ),
    ],
)
def test_other_formats(thinker, format, pattern):
    first = thinker.stream_generate("x", n=4, seed=2, **format).result()
    for reply in [first, *first.other_choices]:
        assert re.fullmatch(pattern, reply.text)
        assert reply.finish.reason == "end_of_turn"


def test_the_end_of_the_grammar_ends_the_reply_even_at_the_limit(thinker):
    for max_tokens, reason in [(2, "length"), (3, "end_of_turn"), (4, "end_of_turn")]:
        reply = thinker.generate("x", regex=r"\d{3}", max_tokens=max_tokens)
        assert (len(reply.token_ids), reply.finish.reason) == (min(max_tokens, 3), reason)


def test_white_space_cannot_go_on_for_ever(thinker):
    blanks = dict.fromkeys(b" \n\t\r", 100)
    schema = SCHEMAS["matrix"]
    reply = thinker.generate("x", json_schema=schema, logit_bias=blanks, max_tokens=600, seed=0)
    jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize("opened", [False, True], ids=["by the model", "by the template"])
def test_a_format_begins_after_the_reasoning(thinker, opened):
    reply = thinker.chat(
        "x",
        regex=r"\d{5}",
        template_options={"enable_thinking": True} if opened else None,
        logit_bias={IM_END: 100, THINK: 20, END_THINK: 17, ord("a"): 19, ord("b"): 19},
        frequency_penalty=1,
        temperature=0,
    )
    assert END_THINK in reply.token_ids
    assert "a" in reply.reasoning
    assert re.fullmatch(r"\d{5}", reply.text)


def test_with_thinking_off_a_format_begins_at_once(thinker):
    options = {"template_options": {"enable_thinking": False}, "logit_bias": {THINK: 100}}
    reply = thinker.chat("x", regex="[0-9]", **options)
    assert (reply.reasoning, len(reply.token_ids), reply.text.isdigit()) == ("", 1, True)


def nested(levels):
    return '{"type": "array", "items": ' * (levels - 1) + "{}" + "}" * (levels - 1)


CHAIN = "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(9000)) + 'a9000: "a"'


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ({"json_schema": {"items": {"anyOf": [3]}}}, r"has 3 at items.anyOf\[0\]; it must"),
        ({"json_schema": {"type": "text"}}, "Invalid type: text"),
        ({"json_schema": {"pattern": "^(?!(a)b)[z-a]"}}, "cannot be used.*range"),
        ({"json_schema": {"not": {"pattern": "[z-a]"}}}, "it cannot be checked"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "it allows no text"),
        (
            {"json_schema": {"minLength": "é" * 70, "type": "string"}},
            "at minLength; it must be a whole number$",
        ),
        ({"json_schema": "false"}, "Unsatisfiable"),
        ({"json_schema": "[]"}, r"json_schema is \[\]; it must be a JSON Schema object"),
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": "{} {}"}, "must be one JSON value"),
        ({"json_schema": '{"const": 1e999}'}, "json_schema is not valid JSON"),
        ({"json_schema": '{"const": "\\ud800"}'}, "lone surrogate"),
        ({"json_schema": nested(65)}, "the limit of 64 levels"),
        ({"json_schema": "[" * 100_000}, "the limit of 64 levels"),
        ({"json_schema": " " * 2**17 + "{}"}, "has 131074 bytes; the limit is 131072"),
        ({"regex": "(?=a)"}, "format.regex cannot be used.*look-around"),
        ({"regex": "a?" * 60_000}, "it takes over 1 s to compile"),
        ({"choices": []}, "choices has 0 entries; it must have from 1 to 4096"),
        ({"lark": "start: missing"}, "format.lark cannot be used.*missing"),
        ({"lark": 'start: %json {"not": {}}'}, "Unimplemented.*not"),
        (
            {"lark": 'start: %json {"minProperties": 2}'},
            "'minProperties', which cannot be enforced",
        ),
        ({"lark": "start: a\na[temperature=0.1]: /a/"}, "'temperature', which cannot be enforced"),
        ({"lark": CHAIN}, "nest too deeply"),
        ({"gbnf": 'start ::= "a"'}, "format.gbnf cannot be used: No 'root' rule"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos is true; it must be false with a format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_format_is_refused_in_one_line_and_harms_no_other(thinker, format, message):
    with pytest.raises(RequestError, match=message) as refusal:
        thinker.generate("x", **format)
    assert "\n" not in str(refusal.value)
    word = f"new {len(message)} {hash(message)}"
    assert thinker.generate("x", choices=[word]).text == word


def test_formats_at_the_limits_are_served(thinker):
    assert thinker.generate("x", json_schema=nested(64), max_tokens=1).text == "["
    words = [f"label {number}." for number in range(4096)]
    assert thinker.generate("x", choices=words).text in words
    keywords_as_names = {"properties": {"not": {"const": {"if": 1}}}, "type": "object"}
    assert thinker.generate("x", json_schema=keywords_as_names, max_tokens=1).text == "{"


def test_others_are_served_while_a_grammar_compiles(thinker):
    thinker.generate("x", regex="known")
    slow = thinker.stream_generate("x", regex="b?" * 60_000)
    assert thinker.generate("x", regex="known").text == "known"
    assert len(thinker.generate("x", max_tokens=5, ignore_eos=True).token_ids) == 5
    assert not slow._call._call.done()
    with pytest.raises(RequestError, match="to compile"):
        slow.result()


def test_forced_text_neither_gains_nor_loses_a_space_in_sentencepiece(launch):
    tokens = ["<unk>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = vocabulary(
        kind="llama",
        pre_tokenizer="",
        tokens=tokens,
        token_types=[2, 3, 1, 1, 1] + [6] * 256,
        scores=[0] * len(tokens),
        merges=[],
        bos_id=1,
        eos_id=1,
        end_of_turn_ids=[1],
        add_space_prefix=True,
    )
    worker = launch.mock(vocabulary=pieces)
    worker.say(3, 3, 4)
    client = launch.coordinator(worker).client
    assert client.generate([3], regex="aa a").text == "aa a"
    assert worker.sequences[0].masks == [1 << 3, 1 << 3, 1 << 4]
    worker.say(4, 3)
    assert client.generate([3, 1], regex=" aa").text == " aa"


def test_forced_text_is_not_normalized(launch):
    worker = launch.mock(vocabulary=vocabulary(normalize_nfc=True))
    worker.say(*"e\u0301!".encode())
    assert launch.coordinator(worker).client.generate("x", choices=["e\u0301!"]).text == "e\u0301!"
    assert worker.sequences[0].masks[0] == 1 << ord("e")


def test_a_real_model_fills_in_a_schema(launch, smollm2):
    client = launch.coordinator(launch.worker(smollm2, context=256, max_sequences=2)).client
    greedy = {"temperature": 0, "max_tokens": 40}
    reply = client.chat("Ada is 36. Give her as JSON.", json_schema=SCHEMAS["person"], **greedy)
    assert json.loads(reply.text).items() >= {"name": "Ada", "age": 36}.items()
    cities = ["Berlin", "Paris", "Rome"]
    reply = client.generate("The capital of France is", choices=[f" {c}" for c in cities], **greedy)
    assert reply.text == " Paris"
    scored = client.generate("The capital of France is Paris", prompt_logprobs=5, max_tokens=0)
    assert scored.prompt[-1].text == scored.prompt[-1].alternatives[0].text == " Paris"
