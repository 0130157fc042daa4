"""The device's proposals against ggufleet.sampling's."""

import dataclasses
import itertools

import numpy as np
import pytest

from ggufleet.sampling import (
    ADJUSTMENT,
    GREEDY_BELOW,
    MAX_ALTERNATIVES,
    NO_TOKEN,
    NONE_LEFT,
    choose,
    make_sampling,
    noise,
    noise_key,
    propose,
    survives_masks,
)
from ggufleet.step import MAX_DRAFTS
from ggufleet_kernels.cuda.layout import TILE, round_up
from ggufleet_kernels.cuda.plan import Size
from ggufleet_kernels.devices import open_backend
from tests.driver import drive, make_step
from tests.kernels.cuda.layers import Layer, Shape

SETTINGS = list(itertools.product([0, 1e-40, 0.3, 1, 50], [0, 1, 40, 10**9], [0.05, 0.95, 1]))


def select(driver, logits, sampling, inputs=None, **extras):
    """Runs a step, puts `logits` in place of its own, and runs its selection again."""
    backend, rows = driver.backend, len(logits)
    run = np.zeros(rows) if inputs is None else inputs, 0, driver.page_tables([rows])[0]
    step = dataclasses.replace(make_step([run], sampling=sampling), **extras)
    padded = np.full((rows, round_up(logits.shape[1], TILE)), -np.inf, np.float32)
    padded[:, : logits.shape[1]] = logits
    backend.submit(step)
    backend.gpu.write(backend.plan.logits.buffer.address, padded)
    backend.gpu.run(backend.plan.launches[Size.of(step)][-2:])
    backend.gpu.stream.synchronize()
    return backend.collect()


def selecting(cuda, tokens):
    return drive(open_backend(cuda), Layer(Shape(64, 64, 1, 1, 64, tokens=tokens)), batch_tokens=64)


def assert_same(found, expected, sampling):
    for field in "guess", "token", "logit":
        np.testing.assert_array_equal(found[field], expected[field], field)
    np.testing.assert_allclose(found["logprob"], expected["logprob"], atol=1e-5)
    by_mass = sampling["top_p"] < 1
    by_rank = by_mass | (sampling["top_k"] == 40)
    np.testing.assert_array_equal(found["rank"][by_rank], expected["rank"][by_rank])
    masses = found["mass_above"][by_mass], expected["mass_above"][by_mass]
    np.testing.assert_allclose(*masses, rtol=1e-4)
    totalled = by_mass & (sampling["temperature"] >= GREEDY_BELOW)
    np.testing.assert_allclose(found["total"][totalled], expected["total"][totalled], rtol=1e-4)

    drawn = found["guess"] >= 0
    np.testing.assert_array_equal(choose(found[drawn], sampling[drawn])[0], found["guess"][drawn])
    asked = (np.arange(MAX_ALTERNATIVES) < sampling["alternatives"][:, None]) & drawn[:, None]
    ours, theirs = found["alternatives"][asked], expected["alternatives"][asked]
    np.testing.assert_array_equal(ours["token"], theirs["token"])
    np.testing.assert_allclose(ours["logprob"], theirs["logprob"], atol=1e-5)


def distributions(random, rows, tokens):
    """Peaked, flat, full of ties, and with nearly all ruled out."""
    normal = random.standard_normal((rows, tokens), np.float32)
    sparse = np.where(random.random(normal.shape) < 0.98, -np.inf, normal)
    sparse[:, : tokens // 2], sparse[:, -1] = -np.inf, 0
    return 5 * normal, normal / 100, normal.round(), sparse


@pytest.mark.parametrize("tokens", [301, 128256])
def test_proposals_match_the_definition(cuda, tokens):
    random = np.random.default_rng(tokens)
    rows, (temperature, top_k, top_p) = np.arange(len(SETTINGS)), zip(*SETTINGS, strict=True)
    sampling = make_sampling(
        len(rows), position=7 * rows, temperature=temperature, top_k=top_k, top_p=top_p
    )
    sampling["key"] = [noise_key(row) for row in rows]
    with selecting(cuda, tokens) as driver:
        for logits in distributions(random, len(sampling), tokens):
            assert_same(select(driver, logits, sampling), propose(logits, sampling), sampling)


@pytest.mark.parametrize("tokens", [301, 128256])
def test_bias_penalties_masks_and_logprobs_match_the_definition(cuda, tokens):
    random, rows = np.random.default_rng(tokens), 64

    def some(*values):
        return random.choice(values, rows)

    counts = some(0, 1, 200, min(tokens, 3000))
    sampling = make_sampling(
        rows,
        key=range(rows),
        temperature=some(0, 0.7, 1.3),
        top_k=some(0, 40),
        top_p=some(0.9, 1),
        min_p=some(0, 0.1, 1),
        repetition_penalty=some(0, 1.3),
        frequency_penalty=some(0, -0.4),
        presence_penalty=some(0, 0.6),
        input_in_reply=some(0, 1),
        adjustment_offset=counts.cumsum() - counts,
        adjustment_count=counts,
        mask=some(0, 0, 1, 2, 3),
        forced=some(0, 0, 0, 0, tokens),
        alternatives=some(0, 1, MAX_ALTERNATIVES),
    )
    adjustments = np.zeros(counts.sum(), ADJUSTMENT)
    adjustments["token"] = np.concatenate([random.permutation(tokens)[:count] for count in counts])
    adjustments["bias"] = random.choice([0, 0, 3.5, -1, -np.inf], len(adjustments))
    adjustments["count"], adjustments["seen"] = random.integers(0, 2, (2, len(adjustments)))
    masks = random.integers(0, 2**32, (3, tokens // 32 - 1), np.uint32)
    masks[1, 1:], masks[2] = 0, 0  # a few tokens, and none
    extras = {"adjustments": adjustments, "masks": masks}

    with selecting(cuda, tokens) as driver:
        for logits in distributions(random, rows, tokens):
            inputs = logits.argmax(axis=1).astype(np.int32)  # so that its penalty shows
            expected = propose(logits, sampling, inputs, **extras)
            assert NONE_LEFT in expected["guess"]
            assert_same(select(driver, logits, sampling, inputs, **extras), expected, sampling)


def test_penalties_count_the_drafts_before_a_row(cuda):
    random, rows = np.random.default_rng(0), 64
    inputs = random.integers(0, 5, rows, np.int32)
    logits = random.standard_normal((rows, 301), np.float32)
    logits[:, :5] += 6
    adjustments = np.array([(1, 0.5, 2, 1), (3, 0, 0, 1)], ADJUSTMENT)
    sampling = make_sampling(
        rows,
        key=range(rows),
        temperature=1,
        repetition_penalty=1.1,
        frequency_penalty=0.3,
        input_in_reply=np.arange(rows) % (MAX_DRAFTS + 2),
        adjustment_count=2,
    )
    before = inputs[np.arange(rows)[:, None] + np.arange(-MAX_DRAFTS, 1)]
    with selecting(cuda, 301) as driver:
        found = select(driver, logits, sampling, inputs, adjustments=adjustments)
    assert_same(found, propose(logits, sampling, before, adjustments), sampling)


def test_a_guess_that_survives_masks_is_drawn_under_one(cuda):
    random, tokens = np.random.default_rng(0), 128256
    logits = 5 * random.standard_normal((64, tokens), np.float32)
    sampling = make_sampling(64, key=range(64), temperature=0.8, top_p=0.95)
    with selecting(cuda, tokens) as driver:
        free = select(driver, logits, sampling)
        allowed = random.random(logits.shape) < 0.5
        np.put_along_axis(allowed, free["token"][:, :2], True, axis=1)
        masks = np.packbits(allowed, axis=1, bitorder="little").view(np.uint32)
        sampling["mask"] = range(1, 65)
        masked = select(driver, logits, sampling, masks=masks)
    proved = [survives_masks(row, float(row["total"]), 0.8, 0, 0.95, 0) for row in free]
    assert sum(proved) > 32
    np.testing.assert_array_equal(masked["guess"][proved], free["guess"][proved])
    np.testing.assert_array_equal(masked["logprob"][proved, :2], free["logprob"][proved, :2])


def test_a_near_tie_falls_the_same_way_with_a_mask_as_with_a_cut(cuda):
    """Top-k cuts the winner in one draw and a mask bans it in the other. Two others nearly tie."""
    tokens, rows = 128256, np.arange(64)
    sampling = make_sampling(64, key=rows, temperature=1, top_k=3)
    noises = noise(sampling, np.tile(np.arange(4096, dtype=np.int32), (64, 1)))
    second, first, winner = np.argsort(noises)[:, -3:].T
    logits = np.full((64, tokens), -np.inf, np.float32)
    logits[:, -1], logits[rows, first], logits[rows, winner] = 4.7, 1.1, 1.09
    logits[rows, second] = 1.1 + noises[rows, first] - noises[rows, second]
    allowed = np.ones(logits.shape, bool)
    allowed[rows, winner] = False
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.uint32)
    with selecting(cuda, tokens) as driver:
        cut = select(driver, logits, sampling)["guess"]
        sampling["mask"] = 1 + rows
        masked = select(driver, logits, sampling, masks=masks)["guess"]
    assert (cut == first).any()
    assert (cut == second).any()
    np.testing.assert_array_equal(masked, cut)


def test_a_row_that_is_not_finite_fails_alone(cuda):
    logits = np.random.default_rng(0).standard_normal((40, 128256), np.float32)
    logits[1, 17], logits[2, -1], logits[3], logits[4] = np.nan, np.inf, -np.inf, -np.nan
    sampling = make_sampling(40, key=range(40), temperature=1, top_k=40, top_p=0.9)
    with selecting(cuda, 128256) as driver:
        found = select(driver, logits, sampling)
    assert np.flatnonzero(found["guess"] == NO_TOKEN).tolist() == [1, 2, 3, 4]
    assert_same(found[5:], propose(logits[5:], sampling[5:]), sampling[5:])
