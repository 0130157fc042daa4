"""The chat templates that llama.cpp ships. They are outside files, so these tests may skip."""

import random
import re

import pytest

from ggufleet_coordinator.tool_calls.parser_options import Mode
from ggufleet_coordinator.tool_calls.samples import KEYS, TEXT, Samples
from tests.coordinator.tool_calls import round_trips
from tests.coordinator.tool_calls.models import Model, Turn, assistant

# The templates come without vocabularies. These are the tokens with which their models end a turn.
ENDS = [
    *["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|END_OF_TURN_TOKEN|>"],
    *["<\uff5cend\u2581of\u2581sentence\uff5c>", "<\uff5chy_eos:opensource\uff5c>", "<seed:eos>"],
    *["<|ifm|im_end|>", "<|end_of_msg|>", "<end_of_sentence>", "[e~[", "<SPECIAL_12>", "<sep>"],
    *["<turn|>", "<|tool_response>", "<|call|>", "<|return|>", "<|calls|>", "<|role_end|>"],
    *["<|eot|>", "</assistant>", "<|content_model_end_sampling|>", "<|message_sep|>"],
]
CONTROL = re.compile(r"<\|[\w:\"|]+\|?>|<\w+\|>|<\uff5c[^<>\s\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]")

UNSUPPORTED = {
    "GigaChat3-10B-A1.8B": "a call is a second turn, after the token that ends the first",
    "MiniMax-M3": "nested values are nested XML elements",
    "meetkai-functionary-medium-v3.2": "its calls are not learned from the samples",
}
"""These can render a call, and we refuse tools for them."""

# LFM's templates write strings between quotes without escaping them, so that not all can be read.
UNESCAPED = {"LFM2.5-8B-A1B", "LFM2.5-VL"}


@pytest.fixture(scope="module")
def models(shared):
    paths = sorted((shared / "chat-templates").glob("*.jinja"))
    if not paths:
        pytest.skip(f"{shared} has no chat-templates: copy llama.cpp's models/templates there")
    made = {}
    for path in paths:
        source = path.read_text()
        ends = [end for end in ENDS if end in source]
        if path.stem == "tencent-Hy3":  # It builds its tokens from pieces.
            ends = [ENDS[6]]
        controls = sorted({*CONTROL.findall(source), *ends, "<|flush|>"})
        made[path.stem] = Model(source, controls, ends=ends)
    return made


@pytest.fixture(scope="module")
def supported(models):
    return {name: model for name, model in models.items() if model.format}


def words_for(name):
    return round_trips.HARD_WORDS[:13] if name in UNESCAPED else round_trips.HARD_WORDS


def test_nine_in_ten_of_those_that_render_a_call_are_supported(models, supported):
    rendering = {n for n, m in models.items() if TEXT in Samples(m.template).calls({KEYS[0]: TEXT})}
    assert rendering - supported.keys() <= UNSUPPORTED.keys()
    assert not UNSUPPORTED.keys() & supported.keys()
    assert len(supported) >= 0.9 * len(rendering | UNSUPPORTED.keys())


def each(supported, check):
    failures = {}
    for name, model in supported.items():
        try:
            check(name, model, random.Random(name))
        except Exception as error:
            failures[name] = repr(error)[:700]
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())


def test_calls_are_read_back(supported):
    def check(name, model, rng):
        # This template ends the turn after the second call, even if a third follows.
        most_calls = 2 if name == "deepseek-ai-DeepSeek-R1-Distill-Llama-8B" else 3
        for _ in range(4):
            round_trips.check_round_trip(model, rng, words_for(name), most_calls)

    each(supported, check)


def test_an_answer_is_read_back(supported):
    def check(name, model, rng):
        if name == "NVIDIA-Nemotron-Nano-v2":  # It renders a last answer as an unclosed thought.
            return
        message = assistant(content="Yes <b>.", reasoning_content="Hm.")
        prompt, reply = model.exchange(message, round_trips.TOOLS)
        thought = "Hm." if "Hm." in model.tokenizer.decode(reply) else ""
        turn = model.read(reply, prompt=prompt)
        assert Turn(turn.reasoning, turn.content.strip(), turn.calls) == Turn(
            thought, "Yes <b>.", []
        )

    each(supported, check)


def test_the_grammar_allows_only_calls_that_are_read_and_valid(supported):
    def check(name, model, rng):
        assert any(round_trips.check_grammar(model, rng, Mode.REQUIRED) for _ in range(3))
        assert any(round_trips.check_grammar(model, rng, Mode.STRICT) for _ in range(8))

    each(supported, check)
