"""A turn's reasoning, content and calls, however its text is cut into tokens."""

import random
import re
import sys

import pytest

from ggufleet_coordinator.text.reply import ReplyText
from ggufleet_coordinator.text.template import ChatTemplate
from ggufleet_coordinator.tool_calls.markup import Markup
from ggufleet_coordinator.tool_calls.parser_options import Mode, ParserOptions
from ggufleet_coordinator.tool_calls.reply_parser import ReplyParser
from tests.coordinator.text.vocabularies import plain
from tests.coordinator.tool_calls.models import Model, Turn, model
from tests.coordinator.tool_calls.templates import CHATML, MISTRAL, NEWER, TEMPLATES
from tests.tiny import CHATML as CHATML_TEMPLATE

OPENED, CLOSED = {"enable_thinking": "opened"}, {"enable_thinking": False}
ARGUMENTS = '{"city":"</tool_call>}\\"\\\\\u00e9" , "n": [1e999, 0.10]}'
OSLO, NOW = ("weather", ARGUMENTS), ("weather.now", "{}")
OSLO_JSON = '{"name": "weather", "arguments": ' + ARGUMENTS + "}"
NOW_JSON = '{"name": "weather.now", "parameters": {}}'
TAGGED = f"<tool_call>\n{OSLO_JSON}\n</tool_call>"
HERMES_STYLES = ["qwen", "hermes-control", "hermes-spelled"]


@pytest.mark.parametrize("style", HERMES_STYLES)
@pytest.mark.parametrize(
    ("options", "reply", "reasoning", "content"),
    [
        ({}, "<think>\na\n\n<b\n</think>\n\nc \n", "a\n\n<b", "c \n"),
        ({}, "\n<think></think>c</think>", "", "c</think>"),
        ({}, " a <think>b</think>", "", " a <think>b</think>"),
        ({}, "<think>a</thi", "a</thi", ""),
        ({}, "<thi", "", "<thi"),
        ({}, f"<think>{TAGGED}</think>", TAGGED, ""),
        (OPENED, "a\n</think>\n\nb", "a", "b"),
        (OPENED, "<think>a</think>b", "a", "b"),
        (OPENED, "a", "a", ""),
        (CLOSED, "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning(style, options, reply, reasoning, content):
    assert model(style).read(reply, options=options) == Turn(reasoning, content, [])


def test_mistral_s_think_tags():
    assert model("mistral-args").read("[THINK]a[/THINK]b") == Turn("a", "b", [])


def test_a_message_that_ends_with_a_think_tag_opens_nothing():
    m = Model(MISTRAL, NEWER)
    prompt = m.template.encode([{"role": "user", "content": "[THINK]"}])
    assert not m.parser(prompt=prompt).thinking


@pytest.mark.parametrize(
    ("style", "reply", "content", "calls"),
    [
        *((style, f"Hi \n{TAGGED}\n{TAGGED}\n", "Hi", [OSLO, OSLO]) for style in HERMES_STYLES),
        ("qwen", f"<tool_call>{{{TAGGED} b", "<tool_call>{b", [OSLO]),
        ("qwen", '<tool_call>{"name": "weather.now"}</tool_call>', "", [NOW]),
        ("llama", f" {NOW_JSON}; {OSLO_JSON}", "", [NOW, OSLO]),
        ("llama", f"Hi<|python_tag|>{NOW_JSON}", "Hi", [NOW]),
        ("llama", '{"type": "function", ' + NOW_JSON[1:], "", [NOW]),
        ("mistral-list", f"Hi[TOOL_CALLS] [{OSLO_JSON} ,{NOW_JSON}]", "Hi", [OSLO, NOW]),
        ("mistral-args", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}" * 2, "", [OSLO, OSLO]),
        ("mistral-args", "[TOOL_CALLS]weather.now[CALL_ID]abc[ARGS]{}", "", [NOW]),
    ],
)
def test_calls(style, reply, content, calls):
    assert model(style).read(reply) == Turn("", content, calls)


@pytest.mark.parametrize(
    ("style", "reply"),
    [
        *(
            ("hermes-control", f"a <tool_call>{inside}</tool_call> b")
            for inside in (
                '{"name": "sun", "arguments": {}}',
                '{"name": ["weather"]}',
                '{"name": "weather", "arguments": [1]}',
                '{"name": "weather", "arguments": {"a": NaN}}',
                '{"name": "weather", "arguments": {"a": "\n"}}',
                '{"name": "weather", "arguments": {"a": ' + "[" * 20_000 + "]" * 20_000 + "}}",
                f"{NOW_JSON} and",
            )
        ),
        ("llama", '{"name": "weather", "age": 3}'),
        ("llama", f"Write {NOW_JSON}"),
        ("llama", "<|python_tag|>print(1)"),
        ("mistral-list", f"[TOOL_CALLS][{NOW_JSON}, 1]"),
        ("mistral-list", "[TOOL_CALLS][]"),
        ("mistral-args", "[TOOL_CALLS]sun[ARGS]{}"),
        ("mistral-args", "[TOOL_CALLS]weather[ARGS]{a}"),
    ],
    ids=lambda value: value[:60],
)
def test_what_is_no_valid_call_is_content(style, reply):
    assert model(style).read(reply) == Turn("", reply, [])


WHOLE_CALLS = {
    "llama": f"<|python_tag|>{OSLO_JSON}",
    **dict.fromkeys(HERMES_STYLES, TAGGED),
    "mistral-list": f"[TOOL_CALLS][{OSLO_JSON}]",
    "mistral-args": f"[TOOL_CALLS]weather[CALL_ID]a[ARGS]{ARGUMENTS}",
}


@pytest.mark.parametrize(("style", "call"), WHOLE_CALLS.items(), ids=WHOLE_CALLS)
def test_a_call_that_is_cut_off_anywhere_is_content(style, call):
    for length in range(len(call)):
        assert model(style).read(f"a {call[:length]}") == Turn("", f"a {call[:length]}", [])
    assert model(style).read(f"a {call}") == Turn("", "a", [OSLO])


def test_without_tools_a_call_is_content():
    assert model("qwen").read(TAGGED, tools=()) == Turn("", TAGGED, [])


OTHER_CALLS = {
    "xml": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
    "</tool_call>",
    "pythonic": "<|calls_begin|>[weather(city='Os\\x6co', days=7)]<|calls_end|>",
    "gemma": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    "harmony": ' to=functions.weather<|channel|>commentary<|message|>{"city": "Oslo"}',
}


@pytest.mark.parametrize(
    ("style", "call"), (WHOLE_CALLS | OTHER_CALLS).items(), ids=lambda v: v[:9]
)
def test_the_cut_changes_nothing_and_no_text_is_lost(style, call):
    m, rng, calls = model(style), random.Random(0), 0
    tags = m.markup.framing.literals()
    words = [
        *tags,
        *tags,
        call,
        call,
        *filter(str.strip, m.format.literals()),
        *'~~ \n<[{}"\\;\u65e5',
    ]
    for _ in range(200):
        parts = [rng.choice([*words, call[: rng.randrange(len(call))]]) for _ in range(8)]
        data = "".join(parts).encode()
        cuts = sorted(rng.sample(range(len(data)), rng.randrange(len(data))))
        pieces = [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        stops, options = rng.choice([[], [], ["~\n", "<["]]), rng.choice([{}, OPENED])
        stream = rng.random() < 0.5
        keys = {"stops": stops, "options": options, "stream_arguments": stream}
        turn, stop = whole = m.read_pieces([data], **keys)
        assert m.read_pieces(pieces, **keys) == whole
        kept = turn.reasoning + turn.content + "".join(arguments for _, arguments in turn.calls)
        # A streamed call drops what its envelope holds after the arguments.
        assert stop or stream or kept.count("~") == data.count(b"~")
        calls += len(turn.calls)
    assert calls > 5


def test_content_and_reasoning_are_not_held_longer_than_they_must_be():
    m = model("qwen")
    parser = m.parser()
    seen = [(parser.push(t), parser.take_reasoning()) for t in m.ids("<think>a b</think>c<d")]
    assert ["+".join(pair) for pair in seen] == ["+", "+a", "+", "+ b", "+", "c+", "+", "<d+"]


@pytest.mark.parametrize(
    ("reply", "stop", "expected"),
    [
        ("<think>a.b</think>c.d", ".", Turn("a.b", "c", [])),
        (f"{TAGGED}a\nb{TAGGED}", "\n", Turn("", "a", [OSLO])),
        ("a<tool_call>{", "call", Turn("", "a<tool_", [])),
        ("<think>a<|im_start|>b", "<|im_start|>", Turn("a", "", [])),
    ],
)
def test_stops_are_sought_in_the_content(reply, stop, expected):
    assert model("qwen").read(reply, stops=[stop]) == expected


def test_a_stop_in_what_was_held_back_is_reported():
    pieces = [b"a<tool_call>{"]
    assert model("qwen").read_pieces(pieces, stops=["call"])[1] == "call"


@pytest.mark.parametrize("style", HERMES_STYLES)
def test_a_grammar_starts_at_the_token_after_reasoning(style):
    m = model(style)
    parser = m.parser(OPENED, tools=(), stops=[">>"], mode=Mode.FORMAT)
    assert not parser.reasoning_start_ids
    for token in m.ids("a</think>"):
        assert parser.thinking
        parser.push(token)
    assert not parser.thinking
    assert "".join(map(parser.push, m.ids(" b "))) == " b "


def test_under_a_grammar_only_the_think_token_opens_reasoning():
    m, keys = model("qwen"), {"tools": (), "mode": Mode.FORMAT}
    assert list(m.parser().reasoning_start_ids) == m.ids("<think>")
    assert not m.parser(CLOSED).reasoning_start_ids
    assert m.read("<think>a</think> b", **keys) == Turn("a", " b", [])
    assert m.read(list(b"<think>a"), **keys) == Turn("", "<think>a", [])


def test_under_a_grammar_the_rest_of_the_closing_token_is_no_content():
    pieces = [b"a</think", b">\n\n", b"b"]
    turn, _ = model("hermes-spelled").read_pieces(pieces, options=OPENED, mode=Mode.FORMAT)
    assert turn == Turn("a", "b", [])


def test_under_a_grammar_a_first_space_is_kept(llama_spm):
    markup = Markup(llama_spm, ChatTemplate(llama_spm))
    parser = ReplyParser(markup, [1], ParserOptions(mode=Mode.FORMAT))
    assert "".join(map(parser.push, plain(llama_spm, "Hello"))) == " Hello"


def test_ids_follow_from_the_prompt_the_seed_the_choice_and_the_index():
    m = model("qwen")

    def ids(**keys):
        parser = m.parser(**keys)
        for token in m.ids(TAGGED * 2):
            parser.push(token)
        return [call.id for call in parser.take_calls()]

    assert ids(seed=1) == ids(seed=1) == ids(seed=1, stream_arguments=True)
    made = [*ids(), *ids(seed=1), *ids(choice=1), *ids(options=CLOSED)]
    assert len(set(made)) == 8
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", id_) for id_ in made)


def work(reader, ids):
    """The calls and returns that reading takes, in Python and in C."""
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        for token in ids:
            reader.push(token)
        reader.flush()
    finally:
        sys.setprofile(None)
    return len(events)


def test_a_plain_chat_takes_no_more_work_a_token_than_plain_text():
    m = Model(CHATML_TEMPLATE, CHATML)
    extra = [
        work(m.parser(tools=()), ids) - work(ReplyText(m.tokenizer, ()), ids)
        for ids in (m.ids("a"), m.ids("a" * 100))
    ]
    assert extra[0] == extra[1]


@pytest.mark.parametrize("style", TEMPLATES)
@pytest.mark.parametrize("filler", [" ", '{"a": ', '"', "OPENING", 'OPENING{"a": "'])
def test_work_is_in_proportion_to_the_reply(style, filler):
    m = model(style)
    opening = OTHER_CALLS[style].partition("Os")[0] if style in OTHER_CALLS else m.format.marker
    short, long = (
        work(m.parser(), m.ids(opening + filler.replace("OPENING", opening) * count))
        for count in (20, 200)
    )
    assert long < 11 * short
