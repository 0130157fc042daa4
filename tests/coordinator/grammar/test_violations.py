"""A reply that breaks a checked keyword never ends as a success, whole or streamed."""

import json

import pytest

from ggufleet import RequestError
from tests.coordinator.mock_worker import vocabulary
from tests.coordinator.thinker import CALL, END_CALL, END_THINK, THINK, VOCABULARY
from tests.coordinator.tool_calls.templates import XML, chatml
from tests.tiny import IM_END

UNIQUE = {"type": "array", "uniqueItems": True}
TAGS = {"type": "object", "properties": {"tags": UNIQUE}}


@pytest.fixture(scope="module")
def scripted(module_launch):
    worker = module_launch.mock(vocabulary=vocabulary(**VOCABULARY))
    return worker, module_launch.coordinator(worker).client


def violation(ask):
    with pytest.raises(RequestError) as caught:
        ask()
    assert caught.value.code == "schema_violation"
    return caught.value


def test_an_answer_is_checked_without_its_reasoning(scripted):
    worker, client = scripted
    worker.say(THINK, b"Hm.", END_THINK, b"[1, 2]")
    assert client.chat("x", json_schema=UNIQUE).text == "[1, 2]"
    worker.say(THINK, b"Hm.", END_THINK, b"[1, 1]")
    error = violation(lambda: client.chat("x", json_schema=UNIQUE))
    assert error.field == "format.json_schema"
    assert "'uniqueItems'" in str(error)


def test_a_stream_has_its_text_and_then_the_error(scripted):
    worker, client = scripted
    worker.say(b"[1, 1]")
    pieces = []
    violation(lambda: pieces.extend(client.stream_generate("x", json_schema=UNIQUE)))
    assert "".join(piece.text for piece in pieces) == "[1, 1]"
    assert not any(piece.finish for piece in pieces)


def test_a_reply_that_is_cut_short_is_not_checked(scripted):
    worker, client = scripted
    worker.say(b"[1, 1]")
    assert client.generate("x", json_schema=UNIQUE, max_tokens=5).finish.reason == "length"


@pytest.mark.parametrize("strict", [True, False])
def test_the_arguments_of_a_strict_tool_are_checked(scripted, strict):
    worker, client = scripted
    tools = [{"name": "other"}, {"name": "tag", "parameters": TAGS, "strict": strict}]
    worker.say(CALL, b'\n{"name": "tag", "arguments": {"tags": [1, 1]}}\n', END_CALL, IM_END)
    if strict:
        error = violation(lambda: client.chat("x", tools=tools))
        assert error.field == "tools[1].parameters"
        assert "'uniqueItems' at /tags" in str(error)
    else:
        assert client.chat("x", tools=tools).finish.reason == "tool_calls"


def test_arguments_in_xml_are_checked_for_what_only_json_s_grammar_enforces(launch):
    worker = launch.mock(vocabulary=vocabulary(**VOCABULARY | {"chat_template": chatml(XML)}))
    client = launch.coordinator(worker).client
    day = {"anyOf": [{"type": "null"}, {"type": "string", "format": "date"}]}
    tools = [{"name": "book", "parameters": {"properties": {"day": day}}}]

    def ask(value):
        call = f"\n<function=book>\n<parameter=day>\n{value}\n</parameter>\n</function>\n"
        worker.say(CALL, call.encode(), END_CALL, IM_END)
        return client.chat("x", tools=tools, tool_choice="required")

    assert json.loads(ask("2026-01-02").tool_calls[0].arguments) == {"day": "2026-01-02"}
    # The grammar holds a date to its shape, but knows no calendar.
    assert "'format' at /day" in str(violation(lambda: ask("2026-02-31")))
