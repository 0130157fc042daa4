"""The whole path, with real worker processes on the tiny model."""

import pytest

from ggufleet import RequestError
from tests.coordinator.processes import eventually

CONTEXT = 512
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def workers(module_launch, tiny_model):
    return [module_launch.worker(tiny_model, max_sequences=4) for _ in range(2)]


@pytest.fixture(scope="module")
def fleet(module_launch, workers):
    return module_launch.coordinator(*workers)


def crowd(client, max_tokens):
    return [
        client.stream_chat(f"question {seed}", seed=seed, max_tokens=max_tokens, **SAMPLED)
        for seed in range(4)
    ]


def contents(streams):
    replies = [stream.result() for stream in streams]
    return [(reply.text, reply.token_ids, reply.logprobs) for reply in replies]


def test_running_ahead_over_two_workers_equals_waiting_on_one(launch, workers, fleet):
    oracle = launch.coordinator(workers[0], run_ahead=0)
    assert contents(crowd(fleet.client, 60)) == contents(crowd(oracle.client, 60))
    assert workers[1].metric("generation_tokens_total") > 0


def test_a_seed_repeats_a_reply_and_no_seed_varies(fleet):
    def sample(seed):
        return fleet.client.generate("hello", seed=seed, max_tokens=16, **SAMPLED)

    first, second = sample(None), sample(None)
    assert first.token_ids != second.token_ids
    assert sample(first.finish.seed).token_ids == first.token_ids
    assert sample(0).token_ids == sample(0).token_ids != sample(1).token_ids


def test_the_edges_of_sampling(fleet):
    def tokens(**options):
        return fleet.client.generate("hello", max_tokens=12, ignore_eos=True, **options).token_ids

    assert tokens(temperature=0) == tokens(temperature=1e-40) == tokens(top_k=1) != tokens(seed=1)
    assert tokens(seed=1, top_k=10**6) == tokens(seed=1)


def test_prompts_at_the_context(fleet):
    for room in (1, 0):
        finish = fleet.client.generate([5] * (CONTEXT - room), ignore_eos=True).finish
        assert (finish.reason, finish.limit, finish.completion_tokens) == (
            "length",
            "context",
            room,
        )
    with pytest.raises(RequestError, match=f"{CONTEXT + 1} tokens.* {CONTEXT}"):
        fleet.client.generate([5] * (CONTEXT + 1))


def test_cancels_at_every_stage_return_the_counts_to_their_start(workers, fleet):
    streams = [fleet.client.stream_generate([n] * 100, ignore_eos=True) for n in range(12)]
    eventually(lambda: workers[0].metric("num_requests_waiting") > 0)
    for stream in reversed(streams):
        stream.cancel()
    for max_tokens in (1, 2, 300):
        fleet.client.stream_generate([max_tokens % 7] * 400, max_tokens=max_tokens).cancel()
        next(iter(fleet.client.stream_generate("x", max_tokens=max_tokens, ignore_eos=True)))
    eventually(lambda: all(server.in_flight() == 0 for server in (fleet, *workers)))
    eventually(lambda: all(worker.metric("kv_cache_usage_perc") == 0 for worker in workers))
    assert fleet.metric("request_success_total", finished_reason="cancelled") >= 4


def test_killing_a_worker_mid_stream_changes_no_token(launch, tiny_model, workers, fleet):
    doomed = launch.worker(tiny_model, max_sequences=4)
    calm = contents(crowd(fleet.client, 100))
    coordinator = launch.coordinator(doomed, workers[0])
    streams = crowd(coordinator.client, 100)
    eventually(lambda: doomed.metric("generation_tokens_total") > 0)
    doomed.process.kill()
    assert contents(streams) == calm
    assert coordinator.metric("failovers_total") > 0
    assert coordinator.metric("generation_tokens_total") == 4 * 100
