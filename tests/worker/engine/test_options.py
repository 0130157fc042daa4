"""Penalties, bias, masks, alternatives and scores, through real workers."""

import math

import numpy as np
import pytest

from ggufleet.modelfile import read_model
from ggufleet.sampling import ALTERNATIVE, SHORTLIST, make_sampling
from ggufleet_kernels.devices import open_backend
from ggufleet_worker.model import load_model
from tests.driver import drive, log_softmax
from tests.ggufleet.test_sampling import plain_adjust, plain_draw
from tests.tiny import TOKENS
from tests.worker.faults import UNUSED
from tests.worker.peer import SAMPLED, alternatives_of, guess_of, prompt, shortlist_of

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.3}
# The bias makes a few tokens come up again and again, so that their counts matter.
BIAS = dict.fromkeys(range(100, 106), 9.0) | {106: -math.inf}
EVERYTHING = PENALTIES | {"logit_bias": BIAS, "min_p": 0.02, "alternatives": 3}


def allow(position):
    return [token for token in range(len(TOKENS)) if (token + position) % 3]


@pytest.fixture(scope="module")
def logits_of(faulty_model):
    model = load_model(read_model(faulty_model), np.arange(len(TOKENS)) >= len(UNUSED))
    with drive(open_backend("cpu"), model) as driver:
        yield lambda tokens: driver.logits([tokens])[0]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("penalties", [PENALTIES, {"frequency_penalty": 2}, {}])
def test_a_reply_is_the_plain_samplers(peer, logits_of, penalties, masked):
    question = [*prompt(6, seed=600), 100, 101]
    options = {"logit_bias": BIAS, "min_p": 0.02, "alternatives": 20, **penalties}
    (records,) = peer.generate([question], 25, allow=allow if masked else None, **options)
    reply = [guess_of(record) for record in records]
    assert len(set(reply)) < len(reply) - 3
    rows = logits_of(question + reply[:-1])[len(question) - 1 :]
    limits = {name: SAMPLED[name] for name in ("temperature", "top_k", "top_p")}
    for index, (record, logits) in enumerate(zip(records, rows, strict=True)):
        position = len(question) + index
        (settings,) = make_sampling(key=SAMPLED["noise_key"], position=position, **limits)
        allowed = allow(position) if masked else None
        adjusted = plain_adjust(logits, question, reply[:index], BIAS, allowed, **penalties)
        assert reply[index] == plain_draw(adjusted, settings, min_p=0.02)
        shortlist, logprobs = shortlist_of(record), log_softmax(logits)
        assert shortlist["logit"][1] == adjusted[reply[index]]
        assert shortlist["logprob"][1] == pytest.approx(logprobs[reply[index]], abs=1e-5)
        likeliest = np.argsort(-logits, kind="stable")[:20]
        assert alternatives_of(record)["token"].tolist() == likeliest.tolist()


@pytest.mark.parametrize("allow", [None, allow])
def test_the_same_bits_in_a_crowd_that_runs_ahead_is_overruled_and_is_preempted(
    worker, peer, oracle, allow
):
    prompts = [prompt(40, seed=610 + seed) for seed in range(9)]
    overrule = {41: 100, 47: 256, 48: 101, 60: 100}
    preemptions = worker.metric("num_preemptions_total")
    bystander = peer.start([70], 8)
    found = peer.generate(prompts, 42, overrule, allow, **EVERYTHING)
    assert worker.metric("num_preemptions_total") > preemptions
    peer.send(releases=[bystander])
    assert found == oracle(prompts, 42, overrule, allow=allow, **EVERYTHING)


@pytest.mark.parametrize("done", [1, 2, 17])
def test_the_same_bits_after_a_restart_on_another_worker(peer, oracle, done):
    question = [*prompt(9, seed=620), 100]
    (expected,) = oracle([question], 24, **EVERYTHING)
    tokens = question + [guess_of(record) for record in expected[:done]]
    assert peer.generate([tokens], 24 - done, reply_length=done, **EVERYTHING) == [expected[done:]]
    assert peer.generate([tokens], 24 - done, **EVERYTHING) != [expected[done:]]


def test_only_rows_that_ask_carry_top_logprobs(peer):
    counts = {peer.start([70], 4, alternatives=count): count for count in (0, 5, 0, 20)}
    for id, _, _, record in [peer.row() for _ in range(16)]:
        assert len(record) == SHORTLIST.itemsize + counts[id] * ALTERNATIVE.itemsize


@pytest.mark.parametrize(("score_from", "cached"), [(1, 0), (20, 16)])
def test_a_prompt_is_scored_by_the_models_own_logits(peer, oracle, logits_of, score_from, cached):
    tokens = [*prompt(44, seed=630), UNUSED[-1], 70]
    peer.generate([tokens], 1)
    found = peer.generate([tokens], 3, score_from=score_from, score_alternatives=4, **EVERYTHING)
    assert found == oracle([tokens], 3, **EVERYTHING)
    assert peer.last_cached == [cached]
    logprobs = log_softmax(logits_of(tokens))
    (scores,) = peer.last_scores
    assert [position for position, _, _ in scores] == list(range(score_from, len(tokens)))
    for position, logprob, packed in scores:
        row, alternatives = logprobs[position - 1], np.frombuffer(packed, ALTERNATIVE)
        assert logprob == pytest.approx(row[tokens[position]], abs=1e-5)
        assert alternatives["token"].tolist() == np.argsort(-row, kind="stable")[:4].tolist()
        np.testing.assert_allclose(alternatives["logprob"], row[alternatives["token"]], atol=1e-5)
    assert scores[-2][1] == -math.inf


def test_a_prompt_that_fills_the_context_can_be_scored(worker, peer):
    context, read = peer.hello.context_length, worker.metric("prompt_tokens_total")
    id = peer.start(prompt(context, seed=640), 0, score_from=context - 20)
    while len(peer.scores[id]) < 20:
        peer.listen()
    peer.sync()
    assert not peer.rows
    assert worker.metric("prompt_tokens_total") == read + context
