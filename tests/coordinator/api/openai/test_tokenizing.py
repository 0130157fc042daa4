"""/tokenize and /detokenize."""

import pytest

from tests.coordinator.api.wire import CHAT, HELLO, call
from tests.coordinator.mock_worker import CONTEXT, VOCABULARY_SIZE
from tests.ggufleet.client.fleets import WEATHER
from tests.tiny import IM_END

TEXT = "the 🦊<|im_end|>"


@pytest.mark.parametrize("field", ["prompt", "content"])
def test_text_goes_there_and_back(coordinator, client, field):
    ids = client.tokenize(TEXT, parse_control=True)
    answer = {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids}
    assert call(coordinator, "/tokenize", {field: TEXT}) == (200, answer)
    assert call(coordinator, "/detokenize", {"tokens": ids})[1][field] == TEXT
    plain = call(coordinator, "/tokenize", {field: TEXT, "parse_special": False})[1]
    assert IM_END not in plain["tokens"]


def test_a_chat_has_the_tokens_of_its_prompt(coordinator, worker):
    worker.say(IM_END)
    body = {"messages": HELLO, "tools": [{"type": "function", "function": WEATHER}]}
    call(coordinator, CHAT, body)
    assert call(coordinator, "/tokenize", body)[1]["tokens"] == worker.sequences[-1].start.tokens
    long = {"messages": [{"role": "user", "content": "z" * CONTEXT}]}
    assert call(coordinator, "/tokenize", long)[1]["count"] > CONTEXT


def test_half_a_character_and_no_tokens(coordinator):
    assert call(coordinator, "/detokenize", {"tokens": [97, 0xF0]})[1]["prompt"] == "a\ufffd"
    assert call(coordinator, "/detokenize", {"tokens": []})[1]["prompt"] == ""


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/tokenize", {}, "exactly one of"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "exactly one of"),
        ("/detokenize", {"tokens": [1, VOCABULARY_SIZE]}, f"tokens[1] is {VOCABULARY_SIZE}"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0] is -1"),
    ],
)
def test_refusals(coordinator, path, body, words):
    status, answer = call(coordinator, path, body)
    assert (status, words in answer["error"]["message"]) == (400, True)
