"""Arguments as they are made, and calls that are cut or go wrong after their first piece."""

import pytest

from tests.coordinator.tool_calls.models import Turn, model

HERMES = '<tool_call>\n{"name": "weather", "arguments": '
XML = "</think><tool_call>\n<function=weather>\n<parameter=city>\n"
GEMMA = "<|tool_call>call:weather{city:"


def deltas(style, reply):
    """What each token adds to the calls, for those that add anything."""
    m = model(style)
    parser, seen = m.parser(stream_arguments=True), []
    for token in m.ids(reply):
        assert parser.push(token) == ""
        seen += [(delta.name, delta.arguments) for delta in parser.take_calls()]
    return seen


@pytest.mark.parametrize(
    ("style", "start", "end", "first"),
    [
        ("qwen", HERMES + '{"city": "', '"}}\n</tool_call>', "{"),
        ("llama", '{"name": "weather", "parameters": {"city": "', '"}}', "{"),
        ("mistral-list", '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "', '"}}]', "{"),
        ("xml", XML, "\n</parameter>\n</function>\n</tool_call>", "{"),
        ("gemma", GEMMA + '<|"|>', '<|"|>}<tool_call|>', "{"),
        ("pythonic", "<|calls_begin|>[weather(city='", "')]<|calls_end|>", "{"),
        ("harmony", ' to=functions.weather<|channel|>commentary<|message|>{"city": "', '"}', "{"),
    ],
)
def test_the_name_comes_first_and_a_string_as_it_is_written(style, start, end, first):
    before, within = deltas(style, start), deltas(style, start + "Oslo")
    assert before[0] == ("weather", first)
    assert [text.lstrip('"') for _, text in within[len(before) :]] == list("Oslo")
    assert "".join(text for _, text in deltas(style, start + "Oslo" + end)) == '{"city": "Oslo"}'


@pytest.mark.parametrize(
    ("style", "reply", "arguments", "content"),
    [
        ("qwen", HERMES + '{"city": "Os', '{"city": "Os', ""),
        ("qwen", HERMES + '{"city": "Oslo"}}\n</tool', '{"city": "Oslo"}', ""),
        ("qwen", HERMES + '{"city": "a\nb"}}\n</tool_call> c', '{"city": "a\nb"}', "c"),
        ("qwen", HERMES + "{'city': 'a'}}\n</tool_call>", "{'city': 'a'}", ""),
        ("qwen", HERMES + '{"city": "a}}\n</tool_call>b', '{"city": "a}}', "b"),
        ("qwen", HERMES + '{"city": "a"}\n</tool_call>', '{"city": "a"}', ""),
        ("qwen", HERMES + '{"city": "a"}} and', '{"city": "a"}', "and"),
        ("xml", XML + "Os", '{"city": "Os', ""),
        ("xml", XML + "a\n</parameter>\n<parameter=days>\n[7", '{"city": "a", "days": [7', ""),
        ("xml", XML + "a\n</parameter>\n</tool_call>", '{"city": "a"}', ""),
        ("gemma", GEMMA + '<|"|>Os', '{"city": "Os', ""),
        ("gemma", GEMMA + "New York}<tool_call|>", '{"city": New York}', ""),
    ],
)
def test_a_call_that_has_begun_ends_with_the_arguments_as_written(style, reply, arguments, content):
    turn = model(style).read(reply, stream_arguments=True)
    assert turn == Turn("", content, [("weather", arguments)])
    assert model(style).read(reply).calls == []


@pytest.mark.parametrize(
    ("style", "reply"),
    [
        ("qwen", '<tool_call>{"name": "sun", "arguments": {}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "weather", "arguments": 3}</tool_call>'),
        ("llama", '{"name": "weather", "age": 3}'),
        ("key-value", "<tool_call>weather is fine"),
        ("gemma", "<|tool_call>call:weather"),
    ],
)
def test_what_goes_wrong_before_the_arguments_is_content(style, reply):
    assert model(style).read(reply, stream_arguments=True) == Turn("", reply, [])


def test_a_call_whose_name_comes_last_is_sent_whole():
    reply = '<tool_call>{"arguments": {"city": "a"}, "name": "weather"}</tool_call>'
    assert deltas("qwen", reply) == [("weather", '{"city": "a"}')]


def test_a_single_call_is_complete_only_at_its_end():
    m = model("qwen")
    parser, states = m.parser(stream_arguments=True, single_call=True), []
    for token in m.ids(HERMES + "{}}\n</tool_call>"):
        parser.push(token)
        states.append(parser.complete)
    assert states.index(True) == len(states) - 1
