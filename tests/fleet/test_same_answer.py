"""A request's tokens and log-probabilities depend on nothing else that the fleet does.

Each test compares with the plainest run: alone, in one chunk, with no cache and no run-ahead.
"""

import asyncio
import random
import signal
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
from gguf import GGMLQuantizationType

from ggufleet import AsyncClient
from ggufleet.step import PAGE_TOKENS
from tests.coordinator.processes import Server, eventually
from tests.families import write_variant
from tests.fleet.mishaps import WRONG_EVERY
from tests.tiny import write_tiny_model

REPLY_TOKENS = 64
OTHERS = 127
SCHEMA = {"type": "array", "items": {"enum": ["é", "no", "maybe so"]}, "minItems": 100}

_VARIANT = {"type": GGMLQuantizationType.Q8_0, "max_position_embeddings": 8192}
MODELS = {
    "dense": partial(
        write_tiny_model, type=GGMLQuantizationType.Q8_0, width=256, ffn=256, context=8192
    ),
    "windowed-experts": partial(write_variant, name="gemma-4-moe", **_VARIANT),
    "hybrid-experts": partial(write_variant, name="qwen3.5-moe", **_VARIANT),
}

# Each is a worker, which serves the one file under this name.
WORKERS = {
    "plain": {"prefix_cache": False, "kv_tokens": 2**20},
    "caching": {"max_batch_tokens": 5, "kv_tokens": 4096},
    "cramped": {
        "prelude": "from tests.fleet import mishaps; mishaps.guess_wrongly()",
        "prefix_cache": False,
        "max_batch_tokens": 37,
        "kv_tokens": 704,
        "context": 704,
    },
}

DIE_MID_STREAM = f"from tests.fleet import mishaps; mishaps.die_after({REPLY_TOKENS // 2})"


def request(length, **options):
    prompt = random.Random(length).choices(range(256), k=length)
    common = {"seed": length, "max_tokens": REPLY_TOKENS, "logprobs": True, "top_logprobs": 3}
    return {"prompt": prompt, **common, **options}


FREE = [
    request(1, ignore_eos=True),
    request(PAGE_TOKENS, ignore_eos=True, temperature=0),
    request(PAGE_TOKENS + 1, ignore_eos=True, temperature=0.8, top_p=0.9),
    request(3 * PAGE_TOKENS - 1, ignore_eos=True, top_k=20, min_p=0.05),
    request(600, ignore_eos=True, temperature=1.3),
]
"""Their draws are the same wherever the prompt ends and the reply begins."""

REQUESTS = [
    *FREE,
    request(70, ignore_eos=True, repetition_penalty=1.2, frequency_penalty=0.3),
    request(50, json_schema=SCHEMA),
    request(PAGE_TOKENS - 2, regex="[^a-k]{200}", temperature=0, frequency_penalty=0.3),
    request(2 * PAGE_TOKENS, regex="[^a-k]{200}", temperature=0.6, top_p=0.9),
    request(90, ignore_eos=True, prompt_logprobs=2),
]


@pytest.fixture(scope="module", params=MODELS)
def fleet(request, device, tmp_path_factory):
    path = MODELS[request.param](tmp_path_factory.mktemp("same") / "model.gguf")
    with ExitStack() as stack:

        def start(role, **settings):
            server = Server(role, **settings)
            stack.callback(server.stop)
            return server

        # A busy machine must not pass for a worker that hangs.
        common = {"model": path, "device": device, "threads": 1, "step_stall_seconds": 60}
        workers = {name: start("worker", name=name, **common, **WORKERS[name]) for name in WORKERS}
        addresses = tuple(worker.address for worker in workers.values())
        lockstep = start("coordinator", workers=addresses, run_ahead=0)
        ahead = start("coordinator", workers=addresses)
        doomed = start("worker", prelude=DIE_MID_STREAM, name="plain", **common, kv_tokens=4096)
        frail = start("coordinator", workers=(doomed.address, workers["plain"].address))
        yield SimpleNamespace(**workers, lockstep=lockstep, ahead=ahead, doomed=doomed, frail=frail)


@pytest.fixture(scope="module")
def expected(fleet):
    replies = in_turn(fleet.lockstep, "plain")
    for reply in replies:
        assert len(reply.token_ids) == len(reply.logprobs) == len(reply.tokens) == REPLY_TOKENS
    return answers(replies)


def answers(replies):
    """Floats compare exactly."""
    return [(each.token_ids, each.logprobs, each.tokens, each.prompt) for each in replies]


def in_turn(coordinator, model):
    return [coordinator.client.generate(model=model, **each) for each in REQUESTS]


async def at_once(coordinator, model, requests):
    async with AsyncClient(coordinator.address) as client:
        return await asyncio.gather(*(client.generate(model=model, **each) for each in requests))


def test_with_run_ahead(fleet, expected):
    assert answers(in_turn(fleet.ahead, "plain")) == expected
    assert fleet.ahead.metric("grammar_misses_total") > 0


@pytest.mark.parametrize("pace", ["ahead", "lockstep"])
def test_among_127_others(fleet, expected, pace):
    coordinator = getattr(fleet, pace)

    def running():
        return fleet.plain.metric("num_requests_running")

    async def in_a_crowd():
        async with AsyncClient(coordinator.address) as client:
            others = [
                asyncio.create_task(
                    client.generate([seed] * (1 + seed % 40), model="plain", ignore_eos=True)
                )
                for seed in range(OTHERS)
            ]
            await asyncio.to_thread(eventually, lambda: running() == OTHERS, 60)
            replies = await at_once(coordinator, "plain", REQUESTS)
            assert not any(other.done() for other in others)
            for other in others:
                other.cancel()
            return replies

    assert answers(asyncio.run(in_a_crowd())) == expected
    assert fleet.plain.metric("num_preemptions_total") == 0
    eventually(lambda: running() == 0)


def test_in_chunks_of_five_with_a_cold_cache_and_then_a_warm_one(fleet, expected):
    cold, warm = in_turn(fleet.ahead, "caching"), in_turn(fleet.ahead, "caching")
    assert answers(cold) == answers(warm) == expected
    assert not any(reply.finish.cached_tokens for reply in cold)
    for asked, reply in zip(REQUESTS, warm, strict=True):
        pages = 0 if "prompt_logprobs" in asked else (len(asked["prompt"]) - 1) // PAGE_TOKENS
        assert reply.finish.cached_tokens == pages * PAGE_TOKENS


def test_in_chunks_of_37_with_wrong_guesses_rewound(fleet, expected):
    assert answers(in_turn(fleet.ahead, "cramped")) == expected
    assert fleet.ahead.metric("rewinds_total") >= len(REQUESTS) * (REPLY_TOKENS // WRONG_EVERY - 2)


def test_after_being_preempted_and_recomputed(fleet, expected):
    def preemptions():
        return fleet.cramped.metric("num_preemptions_total")

    def crowd_it():
        replies = asyncio.run(at_once(fleet.ahead, "cramped", REQUESTS * 4))
        assert answers(replies) == expected * 4
        return preemptions() >= before + len(REQUESTS)

    before = preemptions()
    eventually(crowd_it, 120)


def test_with_part_of_the_reply_read_as_a_prompt(fleet, expected):
    """This is what a worker is given when another has died."""
    for asked, (tokens, logprobs, _, _) in zip(FREE, expected, strict=False):
        rest = asked | {"prompt": asked["prompt"] + tokens[:41], "max_tokens": REPLY_TOKENS - 41}
        reply = fleet.ahead.client.generate(model="plain", **rest)
        assert (reply.token_ids, reply.logprobs) == (tokens[41:], logprobs[41:])


def test_when_a_worker_is_killed_mid_stream(fleet, expected):
    assert answers(asyncio.run(at_once(fleet.frail, "plain", REQUESTS * 2))) == expected * 2
    assert fleet.doomed.process.wait(20) == -signal.SIGKILL
    assert fleet.frail.metric("failovers_total") > 0
