"""The chat templates that llama.cpp ships."""

import re

import pytest

from ggufleet.errors import RequestError
from ggufleet_coordinator.text.template import ChatTemplate
from tests.coordinator.text.vocabularies import (
    byte_level_file,
    controls_in,
    shared_length,
    tokenizer_of,
)

# Speech models' templates call llama.cpp's own functions. The translator has a test of its own.
NO_CHATS = re.compile("-tts|translategemma")
CONTROL = re.compile(r"<[|\uff5c][^\s<>{}'\"]+[|\uff5c]>|\[/?[A-Z_]{4,}\]")
BUILT_FROM_PIECES = ["<\uff5chy_User:opensource\uff5c>", "<\uff5chy_Assistant:opensource\uff5c>"]
BUILT_FROM_PIECES += ["<ifm|think>", "</ifm|think>", "<|system|>", "<|user|>"]
SYSTEM = {"role": "system", "content": "Answer in Norwegian."}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [SYSTEM, said("user", "First?"), said("assistant", "Yes."), said("user", "Second?")]


@pytest.fixture(scope="module")
def templates(shared):
    loaded = {}
    for path in sorted((shared / "chat-templates").glob("*.jinja")):
        if not NO_CHATS.search(path.name):
            source = path.read_text()
            controls = ["<s>", "</s>", *sorted({*CONTROL.findall(source), *BUILT_FROM_PIECES})]
            keys = {"bos_token_id": 256, "eos_token_id": 257}
            tokenizer = tokenizer_of(byte_level_file((), controls, template=source, **keys))
            loaded[path.stem] = tokenizer, ChatTemplate(tokenizer)
    return loaded or pytest.skip("chat-templates is absent: copy llama.cpp's models/templates")


def failing(templates, check):
    """What went wrong, by the name of each template for which `check` does not hold."""
    failures = {}
    for name, loaded in templates.items():
        try:
            check(*loaded)
        except (RequestError, AssertionError) as error:
            failures[name] = str(error)[:120]
    return failures


@pytest.mark.parametrize(
    "chat",
    [
        CHAT[1:],
        CHAT,
        [said("System", "Be brief."), said("developer", "Be kind."), said("human", "First?")],
        [*CHAT[:3], said("developer", "Now be brief."), CHAT[3]],
        [CHAT[2], CHAT[1], CHAT[3], said("assistant", ""), said("user", "Well?")],
    ],
    ids=["plain", "system", "other roles", "late instruction", "out of turn"],
)
def test_every_message_is_in_the_prompt(templates, chat):
    def check(tokenizer, template):
        text = tokenizer.decode(template.encode(chat))
        assert all(message["content"] in text for message in chat)

    assert failing(templates, check) == {}


def test_quoted_control_tokens_stay_text(templates):
    def check(tokenizer, template):
        quoting = [each | {"content": " ".join(tokenizer.control_ids)} for each in CHAT[1:]]
        expected = controls_in(tokenizer, template.encode(CHAT[1:]))
        assert controls_in(tokenizer, template.encode(quoting)) == expected

    assert failing(templates, check) == {}
    tokenizer, template = templates["tencent-Hy3"]
    assert BUILT_FROM_PIECES[0] in controls_in(tokenizer, template.encode(CHAT))


def test_a_prefill_ends_the_prompt(templates):
    def check(tokenizer, template):
        ids = template.encode([CHAT[1], said("assistant", "Dear")], continue_final_message=True)
        assert bytes(ids[-4:]) == b"Dear"

    assert failing(templates, check) == {}


def test_every_reasoning_effort_is_taken(templates):
    def check(tokenizer, template):
        for effort in ("none", "minimal", "medium", "high", "max"):
            assert template.encode(CHAT[1:2], (), {"reasoning_effort": effort})

    assert failing(templates, check) == {}
    _, template = templates["openai-gpt-oss-120b"]
    assert "Reasoning: low\n" in template.layout(CHAT, (), {"reasoning_effort": "low"})


@pytest.mark.parametrize(
    "name",
    [
        *["Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"],
        *["mistralai-Ministral-3-14B-Reasoning-2512", "upstage-Solar-Open-100B"],
    ],
)
def test_the_reasoning_before_a_call_is_shown(templates, name):
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
    calling = said("assistant", "One moment.", reasoning_content="Check first.", tool_calls=[call])
    result = said("tool", "Wet", tool_call_id=call["id"], name="f")
    text = templates[name][1].layout([CHAT[1], calling, result])
    assert text.count("Check first.") == 1


def test_the_translator_takes_its_languages_as_options(templates, shared):
    source = (shared / "chat-templates/google-translategemma-4b-it.jinja").read_text()
    tokenizer = tokenizer_of(byte_level_file(template=source))
    languages = {"source_lang_code": "de", "target_lang_code": "fr"}
    text = tokenizer.decode(ChatTemplate(tokenizer).encode([said("user", "Hallo")], (), languages))
    assert re.search(r"German .* into French.*Hallo", text, re.DOTALL)


def test_branch_points_are_never_late(templates):
    def check(tokenizer, template):
        ids = template.encode(CHAT)
        other_chat = template.encode([SYSTEM, said("user", "Other?")])
        next_turn = template.encode([*CHAT, said("assistant", "No."), said("user", "Third?")])
        shared = [shared_length(ids, later) for later in (other_chat, next_turn)]
        points = template.branch_points(ids, CHAT)
        assert all(any(0 <= length - point <= 2 for point in points) for length in shared)

    assert failing(templates, check) == {}
