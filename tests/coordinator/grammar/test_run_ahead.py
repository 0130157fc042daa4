"""A reply that runs ahead of its grammar equals one that waits for every mask."""

import asyncio
import json
import random
import time

import numpy as np
import pytest

from benchmarks.schemas import SCHEMAS
from ggufleet import AsyncClient
from ggufleet.v1.inference_pb2 import Format
from ggufleet_coordinator.grammar import constraint
from ggufleet_coordinator.grammar.compiler import Compiler
from ggufleet_coordinator.grammar.constraint import Branch, Constraint
from ggufleet_coordinator.text.tokenizer import Tokenizer
from tests.coordinator.mock_worker import vocabulary
from tests.coordinator.processes import eventually
from tests.coordinator.thinker import CALL, END_THINK, TOOLS, WEATHER
from tests.tiny import IM_END

FORMATS = [
    *(Format(json_schema=json.dumps(schema)) for schema in SCHEMAS.values()),
    Format(regex="(hello the|hell in|(?s:.){3})( or)*"),
    Format(lark=f'start: "hello" <[{IM_END - 1}]> /[^a]*/ "a"'),
]
WORDS = ['{"', '":', '",', '"}', '":"', "name", "true", "12", '\\"', "Ã©", "]}"]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(vocabulary(WORDS))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    async def compile_all():
        compiler = Compiler(tokenizer)
        return [await compiler.compile_format(format) for format in FORMATS]

    return asyncio.run(compile_all())


def test_a_check_allows_exactly_the_tokens_of_the_mask(tokenizer, grammars):
    rng, size = random.Random(0), tokenizer.size
    for grammar in grammars:
        waiting, running = Branch(grammar), Branch(grammar)
        for _ in range(24):
            bits = np.unpackbits(np.frombuffer(waiting.mask(size), np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[:size]).tolist()
            assert [token for token in range(size) if running.allows(token)] == allowed
            token = rng.choice(allowed[-8:] if rng.random() < 0.5 else allowed)
            assert waiting.consume(token)
            assert running.consume(token)
            assert running.complete == waiting.complete
            if waiting.complete:
                break


def test_only_the_first_mask_of_a_quick_grammar_needs_a_thread(tokenizer, grammars, monkeypatch):
    async def masks():
        assert quick.quick_mask() is None
        assert await quick.next_mask() == quick.quick_mask()

    monkeypatch.setattr(constraint, "_LOOP_SECONDS", 0)
    monkeypatch.setattr(constraint, "_BURST_SECONDS", 10)
    quick = Constraint([Branch(grammars[0])], tokenizer.size)
    asyncio.run(masks())


def test_a_check_that_waited_for_a_core_does_not_make_a_grammar_slow(tokenizer, monkeypatch):
    class Preempted(Branch):
        def allows(self, token):
            time.sleep(0.1)
            return super().allows(token)

    monkeypatch.setattr(constraint, "_BURST_SECONDS", 0.05)
    free = Constraint([Preempted()], tokenizer.size)
    assert [free.allows(0), free.allows(0)] == [True, True]


def test_a_slow_grammar_is_kept_off_the_event_loop(tokenizer, grammars, monkeypatch):
    async def masks():
        assert slow.quick_mask() is None
        await slow.next_mask()
        return slow.quick_mask()

    slow = Constraint([Branch(grammars[0])], tokenizer.size)
    monkeypatch.setattr(constraint, "_LOOP_SECONDS", -1)
    assert asyncio.run(masks()) is None
    assert [slow.allows(ord("{")) for _ in range(2)] == [True, False]
    monkeypatch.setattr(constraint, "_LOOP_SECONDS", 10)
    assert asyncio.run(masks()) is not None
    assert [slow.allows(ord("{")) for _ in range(2)] == [False, True]


def random_request(seed):
    rng = random.Random(seed)
    thinking = {"template_options": {"enable_thinking": True}}
    shape = rng.choice(
        [
            {"json_schema": rng.choice(list(SCHEMAS.values()))},
            {"regex": "[^a-h]{100}"},
            {"regex": '[^"]*"[0-9]{3}[^"]*"'},
            {"json_schema": SCHEMAS["free text"], **thinking},
            {"max_reasoning_tokens": 20, **thinking},
            {"tools": TOOLS, "tool_choice": "required", **thinking},
            {"tools": [WEATHER | {"strict": True}]},
        ]
    )
    scored = rng.choice([{}, {"logprobs": True}, {"top_logprobs": 2}])  # {} skips forced draws.
    return (
        shape
        | scored
        | {
            "seed": seed,
            "max_tokens": 48,
            "temperature": rng.choice([0, 0.3, 0.7, 1.2]),
            "top_k": rng.choice([0, 0, 3, 20]),
            "top_p": rng.choice([1, 0.95, 0.6]),
            "min_p": rng.choice([0, 0, 0.1]),
            "repetition_penalty": rng.choice([1, 1.3]),
            "presence_penalty": rng.choice([0, 1.5]),
            "logit_bias": rng.choice([{}, {END_THINK: 4, CALL: 4}, {IM_END: 3, ord('"'): 3}]),
        }
    )


def test_forced_tokens_take_no_step_unless_their_logprobs_are_asked_for(launch, thinker_pair):
    def ask(**options):
        before = worker.metric("step_seconds_count")
        options |= {"regex": "[0-9]Z{40}[0-9]", "seed": 1, "max_tokens": 42}
        reply = coordinator.client.generate("x", **options)
        steps = worker.metric("step_seconds_count") - before
        return reply.token_ids, steps + reply.finish.accepted_tokens  # Drafts share a step.

    worker, _ = thinker_pair
    coordinator = launch.coordinator(worker, run_ahead=4)  # That bounds the steps of a miss.
    (quick, few), (scored, many) = ask(), ask(logprobs=True)
    assert quick == scored
    assert few < 20 < 42 <= many


def test_formats_tools_and_reasoning_under_any_sampling(launch, thinker_pair):
    async def answers(coordinator):
        async with AsyncClient(coordinator.address) as client:
            asked = (client.chat("Hello", **random_request(seed)) for seed in range(80))
            replies = await asyncio.gather(*asked)
        return [(r.token_ids, r.logprobs, r.tokens, r.finish.reason) for r in replies]

    worker, ahead = thinker_pair
    waiting = launch.coordinator(worker, run_ahead=0)
    before = ahead.metric("grammar_misses_total")
    assert asyncio.run(answers(ahead)) == asyncio.run(answers(waiting))
    assert ahead.metric("grammar_misses_total") > before
    assert waiting.metric("grammar_misses_total") == 0


@pytest.mark.parametrize("processes", [1, 2])
def test_a_worker_corrects_a_miss_that_it_has_made_before(launch, thinker_pair, processes):
    def ask():
        reply = coordinator.client.generate("x", regex=pattern, **options)
        return reply.token_ids, reply.logprobs

    def is_corrected():
        assert ask() == first
        return coordinator.metric("grammar_corrections_total")

    # The model follows the pattern but for its last two tokens. Each case has a grammar of its own.
    pattern = f".([ab][ac]){{8}}[xy][0-{processes}]"
    options = {"temperature": 0, "logprobs": True, "logit_bias": {ord("a"): 100}}
    coordinator = launch.coordinator(thinker_pair[0], processes=processes)
    first = ask()
    assert coordinator.metric("grammar_corrections_total") == 0
    # With cold caches a check may use up its budget, and then that reply waits for its masks.
    eventually(is_corrected)
