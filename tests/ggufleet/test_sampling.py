"""Choosing from a worker's few candidates is the same as sampling the whole vocabulary."""

import math
from collections import Counter

import numpy as np
import pytest

from ggufleet.errors import RequestError
from ggufleet.sampling import (
    ADJUSTMENT,
    CANDIDATES,
    MAX_BIASES,
    NO_TOKEN,
    NONE_LEFT,
    check_bias,
    check_penalties,
    check_sampling,
    choose,
    make_sampling,
    noise,
    noise_key,
    pack_sampling,
    propose,
    survives_masks,
)


def settings(rows, temperature=1.0, top_k=0, top_p=1.0, seed=0, **more):
    """One reply's settings at consecutive positions."""
    limits = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    return make_sampling(rows, key=noise_key(seed), position=range(rows), **limits, **more)


def draw(logits, sampling, *rest):
    logits = np.broadcast_to(np.asarray(logits, np.float32), (len(sampling), np.shape(logits)[-1]))
    proposals = propose(logits, sampling, *rest)
    tokens, _ = choose(proposals, sampling)
    assert tokens.tolist() == proposals["guess"].tolist()
    return tokens


def distribution(logits, temperature, top_k, top_p, min_p=0):
    """The textbook sampler's tokens and their probabilities, in float64."""
    tokens = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[tokens].astype(float) - logits.max()) / temperature)
    if top_p < 1:
        reached = np.cumsum(weights) / weights.sum() >= top_p
        kept = np.argmax(reached) + 1
        tokens, weights = tokens[:kept], weights[:kept]
    likely = weights >= min_p * weights[0]
    return tokens[likely], weights[likely] / weights[likely].sum()


def plain_draw(logits, record, min_p=0):
    temperature, top_k, top_p = record[["temperature", "top_k", "top_p"]].item()
    tokens, probabilities = distribution(logits, temperature, top_k, top_p, min_p)
    with np.errstate(divide="ignore"):
        scores = np.log(probabilities) + noise(record[None], tokens[None].astype(np.int32))[0]
    return tokens[scores.argmax()]


def plain_adjust(
    logits,
    prompt,
    reply,
    bias,
    allowed=None,
    *,
    repetition_penalty=1,
    frequency_penalty=0,
    presence_penalty=0,
):
    """Bias, penalties and a mask, from the whole history, one float32 operation at a time."""
    logits, repetition = logits.copy(), np.float32(repetition_penalty)
    for token, value in bias.items():
        logits[token] += np.float32(value)
    for token in {*prompt, *reply}:
        logit = logits[token]
        logits[token] = logit / repetition if logit > 0 else logit * repetition
    for token, count in Counter(reply).items():
        logits[token] -= np.float32(frequency_penalty) * np.float32(count)
        logits[token] -= np.float32(presence_penalty)
    if allowed is not None:
        logits[~np.isin(np.arange(len(logits)), allowed)] = -np.inf
    return logits


def records_of(prompt, reply, bias):
    """ADJUSTMENT records for all that came before the last token."""
    seen, counts = set([*prompt, *reply][:-1]), Counter(reply[:-1])
    records = [(t, bias.get(t, 0), counts[t], t in seen) for t in seen | bias.keys()]
    return np.array(records, ADJUSTMENT)


def masks_of(*allowed, vocabulary):
    masks = np.zeros((len(allowed), -(-vocabulary // 32)), np.uint32)
    for mask, tokens in zip(masks, allowed, strict=True):
        for token in tokens:
            mask[token // 32] |= np.uint32(1 << token % 32)
    return masks


def random_rows(random, logits):
    """Rows with a random share of everything on.

    Returns what `propose` takes after the logits, then each row's adjusted logits and its min-p.
    """
    rows, vocabulary = logits.shape
    min_p = random.choice([0, 0, 1e-6, 0.05, 0.5, 0.99, 1], rows)
    sampling = settings(rows, seed=vocabulary, min_p=min_p)
    sampling["temperature"] = random.choice([0.01, 0.3, 0.8, 1, 2, 100], rows)
    sampling["top_k"] = random.choice([0, 0, 1, 2, 40], rows)
    sampling["top_p"] = np.minimum(random.uniform(0.001, 1.5, rows), 1)
    inputs, records, allowed, adjusted = [], [], [], []
    for row, record in zip(logits, sampling, strict=True):
        # The history is drawn from the top, where a penalty changes the outcome.
        likely = np.argsort(-row, kind="stable")[:12]
        prompt = random.choice(likely, random.integers(1, 5)).tolist()
        reply = random.choice(likely, random.choice([0, 1, 9])).tolist()
        biased = random.choice(likely, random.choice([0, 3])).tolist()
        bias = {token: random.choice([-np.inf, -100, -0.7, 0.1, 3]) for token in biased}
        penalties = {
            "repetition_penalty": random.choice([0.8, 1.3]),
            "frequency_penalty": random.choice([-0.1, 0.7]),
            "presence_penalty": random.choice([-0.3, 1.1]),
        }
        penalties = {name: value for name, value in penalties.items() if random.random() < 0.6}
        for name, value in penalties.items():
            record[name] = value
        record["input_in_reply"], record["adjustment_offset"] = bool(reply), sum(map(len, records))
        records.append(random.permutation(records_of(prompt, reply, bias)))
        record["adjustment_count"] = len(records[-1])
        inputs.append([*prompt, *reply][-1])
        tokens = None
        if random.random() < 0.5:
            tokens = np.flatnonzero(random.random(vocabulary) < random.choice([0.03, 0.6])).tolist()
            allowed.append(tokens)
            record["mask"] = len(allowed)
        adjusted.append(plain_adjust(row, prompt, reply, bias, tokens, **penalties))
    masks = masks_of(*allowed, vocabulary=vocabulary)
    return (sampling, np.array(inputs, np.int32), np.concatenate(records), masks), adjusted, min_p


SHAPES = {
    "peaked": lambda random, shape: random.normal(0, 5, shape),
    "nearly flat": lambda random, shape: random.normal(0, 0.01, shape),
    "flat": lambda random, shape: np.full(shape, -3.0),
    "tied": lambda random, shape: random.integers(-2, 2, shape),
    "masked": lambda random, shape: np.where(
        np.arange(shape[1]) % 7, -np.inf, random.normal(0, 1, shape)
    ),
    "large": lambda random, shape: random.normal(1e4, 3, shape),
}


@pytest.mark.parametrize("vocabulary", [1, 3, 257, 5000])
@pytest.mark.parametrize("shape", SHAPES)
def test_candidates_give_the_plain_samplers_token(shape, vocabulary):
    random, rows = np.random.default_rng(vocabulary), 150
    logits = SHAPES[shape](random, (rows, vocabulary)).astype(np.float32)
    sampling = settings(rows, seed=vocabulary)
    sampling["temperature"] = random.choice([0.01, 0.3, 0.8, 1, 2, 100], rows)
    sampling["top_k"] = random.choice([0, 0, 1, 2, 40, vocabulary, 2**31 - 1], rows)
    sampling["top_p"] = np.minimum(random.uniform(0.001, 1.3, rows), 1)
    expected = [plain_draw(row, record) for row, record in zip(logits, sampling, strict=True)]
    assert draw(logits, sampling).tolist() == expected


@pytest.mark.parametrize("vocabulary", [3, 64, 1001])
@pytest.mark.parametrize("shape", SHAPES)
def test_with_everything_on_candidates_give_the_plain_samplers_token(shape, vocabulary):
    random = np.random.default_rng(vocabulary)
    logits = SHAPES[shape](random, (150, vocabulary)).astype(np.float32)
    arguments, adjusted, min_p = random_rows(random, logits)
    sampling, untouched = arguments[0], logits.copy()
    proposals = propose(logits, *arguments)
    tokens, logprobs = choose(proposals, sampling)
    np.testing.assert_array_equal(logits, untouched)
    for row, proposal in enumerate(proposals):
        if adjusted[row].max() == -np.inf:
            assert proposal["guess"] == NONE_LEFT
            continue
        token = plain_draw(adjusted[row], sampling[row], min_p[row])
        assert tokens[row] == proposal["guess"] == token
        assert proposal["logit"][1] == adjusted[row][token]
        raw = logits[row].astype(float)
        # The log-sum-exp is a float32, as large as the logits.
        error = 1e-5 + float(np.spacing(abs(logits[row].max())))
        assert logprobs[row] == pytest.approx(raw[token] - np.logaddexp.reduce(raw), abs=error)


def test_frequencies_are_right_with_everything_on():
    logits, draws = np.random.default_rng(4).normal(0, 1, 16).astype(np.float32), 4000
    prompt, reply, bias, allowed = [0, 1, 2], [2, 3, 3, 4, 3], {5: 1, 6: -np.inf}, range(13)
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": -0.3, "presence_penalty": 0.5}
    records = records_of(prompt, reply, bias)
    own = {"adjustment_count": len(records), "input_in_reply": 1, "mask": 1}
    sampling = settings(draws, 1.2, 11, 0.98, min_p=0.15, **penalties, **own)
    masks = masks_of(allowed, vocabulary=16)
    found = draw(logits, sampling, np.full(draws, reply[-1]), records, masks)
    adjusted = plain_adjust(logits, prompt, reply, bias, allowed, **penalties)
    tokens, probabilities = distribution(adjusted, 1.2, 11, 0.98, 0.15)
    assert 3 < len(tokens) < len(distribution(adjusted, 1.2, 11, 0.98)[0])
    assert_frequencies(found, tokens, probabilities)


def test_min_p_is_relative_to_the_likeliest_token_after_the_temperature():
    logits = np.log([1, 0.5, 0.2, 1])
    assert set(draw(logits, settings(200, min_p=0.3))) == {0, 1, 3}
    assert set(draw(logits, settings(200, 2, min_p=0.3))) == {0, 1, 2, 3}
    assert set(draw(logits, settings(200, min_p=1))) == {0, 3}


def test_top_logprobs_are_the_models_own_with_ties_by_lower_id():
    logits = np.array([[1, 3, -np.inf, 1, 3, 1]] * 2, np.float32)
    sampling = settings(2, alternatives=[3, 20], mask=1)
    few, many = propose(logits, sampling, masks=masks_of([5], vocabulary=6))["alternatives"]
    assert few["token"][:3].tolist() == [1, 4, 0]
    assert many["token"].tolist() == [1, 4, 0, 3, 5] + [NO_TOKEN] * 15
    expected = np.array([3, 3, 1, 1, 1] + [-np.inf] * 15) - np.logaddexp.reduce(logits[0])
    np.testing.assert_allclose(many["logprob"], expected, atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_forced_token_is_scored_whatever_the_settings():
    logits = np.array([[0, 2, -np.inf]] * 3, np.float32)
    sampling = settings(3, top_k=1, forced=[1, 2, 3], repetition_penalty=2)
    tokens, logprobs = choose(propose(logits, sampling), sampling)
    assert tokens.tolist() == [0, 1, 2]
    np.testing.assert_allclose(logprobs, logits[0] - np.logaddexp(0, 2), atol=1e-6)


def test_a_mask_does_not_hide_logits_that_are_not_finite():
    logits = np.array([[0, np.nan]], np.float32)
    proposals = propose(logits, settings(1, mask=1), masks=masks_of([0], vocabulary=2))
    assert proposals["guess"] == NO_TOKEN


def test_a_chain_longer_than_the_candidates_still_ends_on_the_right_token():
    logits, sampling = np.zeros((20, 50_000), np.float32), settings(20, top_k=3)
    proposals = propose(logits, sampling)
    assert (proposals["token"][:, CANDIDATES - 1] != NO_TOKEN).sum() > 15
    expected = [plain_draw(row, record) for row, record in zip(logits, sampling, strict=True)]
    assert choose(proposals, sampling)[0].tolist() == expected


def test_the_draw_does_not_rest_on_the_workers_guess():
    logits = np.random.default_rng(0).normal(0, 1, (50, 100)).astype(np.float32)
    sampling = settings(50, top_p=0.5)
    proposals = propose(logits, sampling)
    expected = proposals["guess"].tolist()
    proposals["guess"] = 0
    assert choose(proposals, sampling)[0].tolist() == expected


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 0, 0.9), (2, 5, 1), (1.5, 8, 0.8)]
)
@pytest.mark.parametrize("varying", ["position", "seed"])
def test_frequencies_follow_the_distribution(varying, temperature, top_k, top_p):
    logits = np.random.default_rng(3).normal(0, 1, 12).astype(np.float32)
    sampling = settings(3000, temperature, top_k, top_p)
    if varying == "seed":
        sampling["key"], sampling["position"] = [noise_key(seed) for seed in range(3000)], 0
    assert_frequencies(draw(logits, sampling), *distribution(logits, temperature, top_k, top_p))


def assert_frequencies(found, tokens, probabilities):
    counts = np.bincount(found, minlength=tokens.max() + 1)
    assert counts[tokens].sum() == len(found)
    expected = probabilities * len(found)
    chi_square, freedom = ((counts[tokens] - expected) ** 2 / expected).sum(), len(tokens) - 1
    assert chi_square < freedom + 4 * math.sqrt(2 * freedom)


def test_noise_is_gumbel_into_its_far_tail_and_uncorrelated():
    values = noise(settings(1000), np.arange(2000, dtype=np.int32)[None]).astype(float)
    for level in (-2, 0, 2, 6, 10):
        share = -math.expm1(-math.exp(-level))
        spread = math.sqrt(values.size * share * (1 - share))
        assert abs((values > level).sum() - values.size * share) < 4 * spread
    for a, b in ((values[1:], values[:-1]), (values[:, 1:], values[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / math.sqrt(a.size)


@pytest.mark.parametrize(
    ("seed", "choice", "position", "token", "key", "value"),
    [
        (0, 0, 1, 5, 0x48218226FF3CD4BF, -0.940900),
        (0, 1, 0, 0, 0xEA8568D2E45FD6CB, 1.364793),
        (1, 0, 7, 128255, 0xDCE423FC82C0D5B8, 0.068526),
        (42, 0, 131071, 1, 0xB29ED950786F5AE3, 0.905189),
        (2**64 - 1, 3, 100, 49151, 0xFB495EE6088F77D6, 0.336316),
    ],
)
def test_noise_never_changes(seed, choice, position, token, key, value):
    """A seed names the same reply in every release, and the CUDA kernel repeats this hash."""
    assert noise_key(seed, choice) == noise_key(np.uint64(seed), np.int64(choice)) == key
    sampling = make_sampling(key=key, position=position)
    assert noise(sampling, np.array([[token]], np.int32))[0, 0] == pytest.approx(value, abs=2e-6)


def test_seeds_repeat_and_differ_with_0_among_them():
    replies = [tuple(draw(np.zeros(100), settings(20, seed=seed))) for seed in (0, 0, 1, 2**64 - 1)]
    assert replies[0] == replies[1]
    assert len(set(replies)) == 3
    assert len({noise_key(seed, choice) for seed in range(30) for choice in range(30)}) == 900


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-40, 1e-7])
def test_a_vanishing_temperature_is_greedy_and_takes_the_lower_id_of_a_tie(temperature):
    check_sampling(temperature, 0, 1)
    assert set(draw([1, 30, -np.inf, 30, 29.999], settings(50, temperature))) == {1}


def test_a_top_k_above_the_vocabulary_is_no_limit():
    logits = np.linspace(0, 1, 10)
    unlimited = draw(logits, settings(200))
    assert len(set(unlimited)) == 10
    assert draw(logits, settings(200, top_k=11)).tolist() == unlimited.tolist()


def test_top_p_keeps_the_token_that_reaches_it_and_no_more():
    assert set(draw(np.zeros(4), settings(100, top_p=0.5))) == {0, 1}
    assert set(draw(np.zeros(4), settings(100, top_p=0.51))) == {0, 1, 2}
    assert set(draw([0, 0.1, 0], settings(100, top_p=1e-30))) == {1}


@pytest.mark.parametrize("temperature", [1, 1e30, 3e38])
def test_a_token_that_is_ruled_out_is_never_drawn(temperature):
    assert set(draw([-np.inf, 0, -np.inf, 0], settings(100, temperature))) == {1, 3}


@pytest.mark.parametrize("bad", [[0, np.nan, 9], [0, np.inf, 9], [-np.inf] * 3])
def test_logits_that_are_not_finite_fail_their_row_alone(bad):
    logits = np.array([[1, 2, 3], bad, [3, 2, 1]], np.float32)
    sampling = settings(3, top_p=0.9)
    expected = [plain_draw(logits[0], sampling[0]), NO_TOKEN, plain_draw(logits[2], sampling[2])]
    assert draw(logits, sampling).tolist() == expected


def test_log_probabilities_are_the_models_own_whatever_the_settings():
    logits = np.random.default_rng(0).normal(500, 3, (40, 300)).astype(np.float32)
    sampling = settings(40, 2.0, 20, 0.9)
    tokens, found = choose(propose(logits, sampling), sampling)
    expected = logits[np.arange(40), tokens] - np.logaddexp.reduce(logits.astype(float), axis=1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "words"),
    [
        (-0.1, 0, 1, "temperature is -0.1"),
        (math.nan, 0, 1, "temperature is nan"),
        (math.inf, 0, 1, "temperature is inf"),
        (1, -1, 1, "top_k is -1"),
        (1, 0, 0, "top_p is 0"),
        (1, 0, 1.5, "top_p is 1.5"),
        (1, 0, math.nan, "top_p is nan"),
    ],
)
def test_settings_that_define_no_distribution_are_refused(temperature, top_k, top_p, words):
    with pytest.raises(RequestError, match=words):
        check_sampling(temperature, top_k, top_p)


@pytest.mark.parametrize(
    ("check", "arguments", "words"),
    [
        (check_sampling, (1, 0, 1, -0.5), "min_p is -0.5; it must be from 0 to 1"),
        (check_sampling, (1, 0, 1, math.nan), "min_p is nan"),
        (check_penalties, (0, 0, 0), "repetition_penalty is 0; it must be from 0.1 to 10"),
        (check_penalties, (1, 2.5, 0), "frequency_penalty is 2.5"),
        (check_penalties, (1, 0, math.nan), "presence_penalty is nan"),
        (check_bias, ({9: 1}, 9), "logit_bias is 9; it must be from 0 to 8"),
        (check_bias, ({1: math.nan}, 9), r"logit_bias\[1\] is nan"),
        (check_bias, ({1: 101}, 9), "is 101; it must be from -100 to 100"),
        (check_bias, (dict.fromkeys(range(MAX_BIASES + 1), 0), 10**6), "has 4097 entries"),
    ],
)
def test_other_settings_out_of_range_are_refused(check, arguments, words):
    with pytest.raises(RequestError, match=words):
        check(*arguments)


def test_a_guess_that_survives_masks_is_the_draw_under_any_that_allows_it():
    random, verdicts = np.random.default_rng(0), []
    for key in range(1000):
        settings = {
            "temperature": random.choice([0, 0.5, 1, 2]),
            "top_k": random.choice([0, 0, 2, 5]),
            "top_p": random.choice([0.5, 0.8, 0.95, 1]),
            "min_p": random.choice([0, 0, 0.2]),
        }
        logits = random.normal(0, random.choice([0.5, 2]), (1, 12)).astype(np.float32)
        (free,) = propose(logits, make_sampling(key=key, **settings))
        verdicts.append(survives_masks(free, float(free["total"]), **settings))
        if not verdicts[-1] or (free["guess"] == free["token"][0] and free["token"][2] == NO_TOKEN):
            continue
        # The worst masks keep only what ranks above some token, or only what ranks below it.
        below = [logits[0] <= logit for logit in logits[0, free["token"][1:3]]]
        allowed = np.array([*below, ~below[0], ~below[1], *(random.random((3, 12)) < 0.5)])
        allowed[:, free["token"][:2]] = True
        masks = (allowed @ (1 << np.arange(12))).astype(np.uint32)[:, None]
        sampling = make_sampling(len(masks), key=key, mask=range(1, len(masks) + 1), **settings)
        masked = propose(logits.repeat(len(masks), axis=0), sampling, masks=masks)
        tokens, logprobs = choose(masked, sampling)
        assert set(tokens) == {free["guess"]}
        assert set(logprobs) == {free["logprob"][1]}
    assert 0.6 < np.mean(verdicts) < 0.9


@pytest.mark.parametrize("min_p", [0, 0.05, 1])
def test_one_record_packs_as_many_do(min_p):
    record = make_sampling(
        key=2**64 - 1,
        temperature=0.7,
        top_k=3,
        top_p=0.9,
        min_p=min_p,
        repetition_penalty=1.1,
        frequency_penalty=0.2,
        presence_penalty=0.3,
        alternatives=5,
    )
    packed = pack_sampling(2**64 - 1, 0.7, 3, 0.9, float(np.float32(min_p)), (1.1, 0.2, 0.3), 5)
    assert packed == record.tobytes()
