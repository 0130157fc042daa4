"""The definition of sampling, which the coordinator and both back ends follow.

In order, a row of the model's logits goes through:

1. The logit bias, which is added.
2. The repetition penalty, on tokens of the prompt or the reply.
3. The frequency penalty and then the presence penalty, on tokens of the reply.
4. The grammar's mask. Tokens now rank by falling logit, then by rising id.
5. The temperature.
6. Top-k, which allows the first k.
7. Top-p, which allows those with less than p of the top k's probability above them.
8. Min-p, which allows those that are at least p times as likely as the first.

Logprobs and top logprobs (`alternatives` below) come from the logits as they were before all that.

The next token is the allowed one with the highest `logit / temperature + noise`. The noise is
Gumbel, which makes that a draw from the softmax, and it is hashed from the seed, the position and
the token, so there is no generator state to lose.

A worker need not send every logit. If the best-scoring token is not allowed, nothing that ranks
below it is, so the next contender is the best-scoring token that ranks above it. That chain always
reaches an allowed token, in about log(vocabulary) links at worst and in one or two as a rule.
`propose` follows it on the worker; `choose` makes the binding draw on the coordinator.
"""

import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggufleet.errors import RequestError

GREEDY_BELOW = 1e-6
"""Lower temperatures are greedy: their inverse could overflow float32."""

CANDIDATES = 4
MAX_ALTERNATIVES = 20
MAX_BIASES = 4096

SAMPLING = np.dtype(
    [
        ("key", "<u8"),
        ("position", "<i4"),
        ("temperature", "<f4"),
        ("top_k", "<i4"),  # 0 is no limit
        ("top_p", "<f4"),  # 1 is no limit; in every field below, 0 is off
        # Min-p as -log(p): a token is allowed if `(top - logit) * (1 / temperature) <= max_gap`.
        # No device then has to round a logarithm as another does.
        ("max_gap", "<f4"),
        ("repetition_penalty", "<f4"),
        ("frequency_penalty", "<f4"),
        ("presence_penalty", "<f4"),
        # 0 if the row's input token is the prompt's. Otherwise 1, and 1 more for each row before
        # it whose input the adjustments do not count either, as in a run of drafts.
        ("input_in_reply", "<i4"),
        ("adjustment_offset", "<i4"),  # the row's records in Step.adjustments
        ("adjustment_count", "<i4"),
        ("mask", "<i4"),  # 1 + an index into Step.masks
        ("forced", "<i4"),  # 1 + a token to score; then only `alternatives` also counts
        ("alternatives", "<i4"),  # how many of the likeliest tokens to report
    ]
)
"""How to draw the token at one position. `make_sampling` builds these."""

ADJUSTMENT = np.dtype([("token", "<i4"), ("bias", "<f4"), ("count", "<i4"), ("seen", "<i4")])
"""One token's bias, its count in the reply, and whether it was seen at all (any value but 0).

A row has at most one record a token, in any order. They need not cover the row's own input token,
which the host may not know yet, and never count it. Where any penalty is on, the back end takes
that token as seen, and adds 1 to the count of each of the `input_in_reply` inputs that end with it.
A token with no record starts from one of zeros. Then for each record, in float32, with every
operation rounded to nearest and none fused:

    x = logit + bias
    if seen and repetition_penalty:  x = x / repetition_penalty if x > 0 else x * repetition_penalty
    if count:                        x = (x - frequency_penalty * float(count)) - presence_penalty
"""

SHORTLIST = np.dtype(
    [
        ("guess", "<i4"),  # the worker's own draw, NO_TOKEN or NONE_LEFT
        # Slot 0 is the top-ranked token. Slot 1 is the guess, and later slots are the contenders
        # that came before it in the chain, latest first. Spare slots hold NO_TOKEN and zeros.
        # A forced token is the guess and is alone, in slot 0, with a `logit` of 0.
        ("token", "<i4", CANDIDATES),
        ("logit", "<f4", CANDIDATES),  # after bias and penalties
        ("logprob", "<f4", CANDIDATES),  # the model's logit, less the log-sum-exp of them all
        # The proof that a candidate is allowed. Both are 0 without top-k, top-p and min-p.
        ("rank", "<i4", CANDIDATES),
        ("mass_above", "<f4", CANDIDATES),
    ]
)
"""One row of logits, reduced to what `choose` needs."""

ALTERNATIVE = np.dtype([("token", "<i4"), ("logprob", "<f4")])

PROPOSAL = np.dtype(
    [*SHORTLIST.descr, ("alternatives", ALTERNATIVE, MAX_ALTERNATIVES), ("total", "<f4")]
)
"""A SHORTLIST, then the likeliest tokens by the model's own logits, ties by lower id.

Only as many as the row asked for mean anything, and none if its guess is negative.
If fewer logits than that are above -inf, the rest are NO_TOKEN with a `logprob` of -inf.

`total` is what `mass_above` is a share of, in multiples of the top token's probability. It means
something only in a row that is drawn with a temperature and top-p.
"""

NO_TOKEN = -1
"""As a guess: the model's logits held NaN or +inf, or were all -inf."""

NONE_LEFT = -2
"""As a guess: the model's logits were sound, but the highest adjusted one is not finite."""

NO_ADJUSTMENTS = np.empty(0, ADJUSTMENT)
NO_MASKS = np.empty((0, 0), np.uint32)

_NO_INPUTS = np.empty(0, np.int32)
_SLACK = 1.001  # covers float32's rounding of the noise, many times over
_ONE_SAMPLING = struct.Struct("<Q 4x f i 5f 20x i")
_LEAST_GAP = float(np.finfo(np.float32).tiny)
_PROOF_MARGIN = 1e-3  # far more than a device's rounding can move a share of probability
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def make_sampling(
    rows: int = 1, *, top_p: ArrayLike = 1, min_p: ArrayLike = 0, **fields: ArrayLike
) -> NDArray[np.void]:
    """SAMPLING records: greedy, with all else off, but for the fields named. Values broadcast."""
    sampling = np.zeros(rows, SAMPLING)
    least = np.asarray(min_p, np.float32).astype(float)  # as the wire carries it
    gap = -np.log(np.where(least > 0, least, 1))
    sampling["max_gap"] = np.maximum(gap, _LEAST_GAP) * (least > 0)
    sampling["top_p"] = top_p
    for name, value in fields.items():
        sampling[name] = value
    return sampling


def pack_sampling(
    key: int,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    penalties: tuple[float, float, float] = (0, 0, 0),
    alternatives: int = 0,
) -> bytes:
    """The bytes of one record of `make_sampling`, in a tenth of the time. `min_p` is a float32.

    `penalties` are those of repetition, frequency and presence.
    """
    max_gap = max(-math.log(min_p), _LEAST_GAP) if min_p else 0
    return _ONE_SAMPLING.pack(key, temperature, top_k, top_p, max_gap, *penalties, alternatives)


def check_sampling(temperature: float, top_k: int, top_p: float, min_p: float = 0) -> None:
    """Refuse settings that define no distribution."""
    if not (math.isfinite(temperature) and temperature >= 0):
        raise RequestError.about(
            "temperature", f"is {temperature:g}; it must be finite and at least 0"
        )
    if top_k < 0:
        raise RequestError.about("top_k", f"is {top_k}; it must be at least 1, or 0 for no limit")
    if not 0 < top_p <= 1:
        raise RequestError.about("top_p", f"is {top_p:g}; it must be above 0 and at most 1")
    _check_range("min_p", min_p, 0, 1)


def check_penalties(repetition: float, frequency: float, presence: float) -> None:
    """Refuse penalties out of range. 1, 0 and 0 change nothing."""
    _check_range("repetition_penalty", repetition, 0.1, 10)
    _check_range("frequency_penalty", frequency, -2, 2)
    _check_range("presence_penalty", presence, -2, 2)


def check_bias(logit_bias: Mapping[int, float], vocabulary_size: int) -> None:
    """Refuse too many biases, or one out of range. -inf is in range, and rules its token out."""
    if len(logit_bias) > MAX_BIASES:
        raise RequestError.about(
            "logit_bias", f"has {len(logit_bias)} entries; the limit is {MAX_BIASES}"
        )
    for token, bias in logit_bias.items():
        if not 0 <= token < vocabulary_size:
            raise RequestError(
                f"a token id in logit_bias is {token}; it must be from 0 to {vocabulary_size - 1}",
                field="logit_bias",
            )
        if bias != -math.inf:
            _check_range(f"logit_bias[{token}]", bias, -100, 100)


def noise_key(seed: int, choice: int = 0) -> int:
    """The key of one reply's noise. `choice` tells apart several replies to one request."""
    return _mix64_one(_mix64_one(int(seed) + int(_GOLDEN)) + int(choice))


def noise(sampling: NDArray[np.void], tokens: NDArray[np.int32]) -> NDArray[np.float32]:
    """Gumbel noise for `tokens`, shaped [row, token], with one SAMPLING record a row."""
    return _gumbel(_draws(_position_keys(sampling)[:, None], tokens))


def screen_tokens(key: np.uint64, weights: NDArray[np.float32], bound: float) -> NDArray[np.int32]:
    """Returns, in order, the tokens whose hash under `key` is below `bound` times their weight."""
    tokens = np.arange(len(weights), dtype=np.int32)
    return tokens[_draws(key, tokens) < weights * bound]


Screen = Callable[[np.uint64, NDArray[np.float32], float], NDArray[np.int32]]
"""Does what `screen_tokens` does. It may let more tokens through, which changes no result."""


def propose(
    logits: NDArray[np.float32],
    sampling: NDArray[np.void],
    inputs: NDArray[np.int32] = _NO_INPUTS,
    adjustments: NDArray[np.void] = NO_ADJUSTMENTS,
    masks: NDArray[np.uint32] = NO_MASKS,
    screen: Screen = screen_tokens,
) -> NDArray[np.void]:
    """Reduce each row of logits to a PROPOSAL. A logit of -inf rules its token out.

    `inputs` holds each row's input token, which only penalties need. Shaped [row, n], it has those
    of the rows before it too, with its own last. `adjustments` and `masks` are a Step's. A back end
    may supply a faster `screen`.
    """
    proposals = np.zeros(len(logits), PROPOSAL)
    proposals["guess"] = proposals["token"] = NO_TOKEN
    # One array serves every pass over a row, since a step has just emptied the processor's caches.
    work = np.empty(logits.shape[-1], logits.dtype)
    for index, (raw, settings) in enumerate(zip(logits, sampling, strict=True)):
        proposal, top = proposals[index], int(raw.argmax())  # or the first NaN
        if not math.isfinite(highest := raw[top]):
            continue
        log_sum_exp = highest + np.log(np.exp(np.subtract(raw, highest, work), work).sum())
        if count := settings["alternatives"]:
            _rank_alternatives(raw, log_sum_exp, proposal["alternatives"][:count])
        if forced := settings["forced"]:
            proposal["guess"] = proposal["token"][0] = forced - 1
            proposal["logprob"][0] = raw[forced - 1] - log_sum_exp
            continue

        row = _adjust(raw, settings, inputs[index : index + 1].ravel(), adjustments, masks)
        if row is not raw:
            top = int(row.argmax())
        if not math.isfinite(row[top]):
            proposal["guess"] = NONE_LEFT
            continue
        chain, proposal["total"] = _contenders(row, top, settings, screen, work)
        proposal["guess"] = chain[-1][0]
        for slot, (token, rank, mass) in enumerate([(top, 0, 0.0), *chain[::-1]][:CANDIDATES]):
            proposal["token"][slot], proposal["logit"][slot] = token, row[token]
            proposal["logprob"][slot] = raw[token] - log_sum_exp
            proposal["rank"][slot], proposal["mass_above"][slot] = rank, mass
    return proposals


def choose(
    shortlists: NDArray[np.void], sampling: NDArray[np.void]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Draw each row's token from its SHORTLIST or PROPOSAL. Returns tokens and log-probabilities.

    Of `sampling` it reads only the key, the position, the temperature, top-k, top-p and min-p.
    """
    tokens, logits, temperature = shortlists["token"], shortlists["logit"], sampling["temperature"]
    if not any(temperature.tolist()):
        return tokens[:, 0], shortlists["logprob"][:, 0]
    scaled = (logits - logits[:, :1]) * _inverse(temperature)[:, None]
    allowed = (tokens != NO_TOKEN) & _allowed(
        shortlists["rank"], shortlists["mass_above"], scaled, sampling[:, None]
    )
    scores = np.where(allowed, scaled + noise(sampling, tokens), -np.inf)
    rows, slots = np.arange(len(shortlists)), scores.argmax(axis=1) * (temperature >= GREEDY_BELOW)
    return tokens[rows, slots], shortlists["logprob"][rows, slots]


def guess_holds(
    shortlist: np.void,
    total: float,
    settings: tuple[float, int, float, float],
    allows: Callable[[int], bool],
) -> bool:
    """Whether a row's guess, drawn with no mask, is sure to be the draw under the mask `allows`.

    The settings are temperature, top-k, top-p and min-p.
    """
    top, guess = int(shortlist["token"][0]), int(shortlist["guess"])
    # Scores are rounded relative to the top token's, so that must stay the top one.
    return (
        survives_masks(shortlist, total, *settings)
        and allows(guess)
        and (guess == top or allows(top))
    )


def survives_masks(
    shortlist: np.void, total: float, temperature: float, top_k: int, top_p: float, min_p: float
) -> bool:
    """Whether every mask that allows a row's top token and its guess is sure to give that guess.

    Such a mask leaves every score as it is, and the min-p cut too. But it takes rivals away, which
    moves the other cuts: the guess may fall outside top-p, and a token that outscored it but was
    cut may come inside top-k or top-p. So each is tried against the worst mask that there could be.
    """
    if temperature < GREEDY_BELOW or (top_k == 0 and top_p >= 1):
        return True
    top, guess, rival, _ = shortlist["token"].tolist()
    if guess == top and rival == NO_TOKEN:
        return True
    top_logit, guess_logit, rival_logit, _ = shortlist["logit"].tolist()
    _, above_guess, above_rival, _ = shortlist["mass_above"].tolist()
    kept = 1.0  # Weights are multiples of the top token's.
    if guess != top:
        # The worst mask keeps all that ranks above the guess, and nothing below it.
        weight, above = math.exp((guess_logit - top_logit) / temperature), above_guess * total
        if top_p < 1 and above >= (top_p - _PROOF_MARGIN) * (above + weight):
            return False
        kept += weight
    if rival == NO_TOKEN:
        return True
    # All that outscores the guess ranks no higher than this rival. The worst mask keeps all of
    # those, and above them only the top token and the guess.
    weight = math.exp((rival_logit - top_logit) / temperature)
    if weight < min_p * (1 - _PROOF_MARGIN):
        return True
    below = top_k * weight if top_k else (1 - above_rival + _PROOF_MARGIN) * total
    return kept >= (top_p + _PROOF_MARGIN) * (kept + below)


def _check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise RequestError.about(name, f"is {value:.7g}; it must be from {least} to {most}")


def _rank_alternatives(raw: NDArray[np.float32], log_sum_exp: Any, out: NDArray[np.void]) -> None:
    count = min(len(out), len(raw))
    (tokens,) = np.nonzero((raw >= np.partition(raw, -count)[-count]) & (raw > -np.inf))
    tokens = tokens[np.argsort(-raw[tokens], kind="stable")[:count]]
    out[:] = NO_TOKEN, -np.inf
    out["token"][: len(tokens)], out["logprob"][: len(tokens)] = tokens, raw[tokens] - log_sum_exp


def _adjust(
    raw: NDArray[np.float32],
    settings: np.void,
    inputs: NDArray[np.int32],
    adjustments: NDArray[np.void],
    masks: NDArray[np.uint32],
) -> NDArray[np.float32]:
    """One row after its bias, penalties and mask."""
    repetition = settings["repetition_penalty"]
    frequency, presence = settings["frequency_penalty"], settings["presence_penalty"]
    records = adjustments[settings["adjustment_offset"] :][: settings["adjustment_count"]].copy()
    if repetition or frequency or presence:
        uncounted = int(settings["input_in_reply"])
        for token in inputs[-max(uncounted, 1) :]:
            if token not in records["token"]:
                records = np.append(records, np.array((token, 0, 0, 0), ADJUSTMENT))
            own = records["token"] == token
            records["seen"][own] = 1
            records["count"][own] += uncounted > 0

    row = raw.copy() if len(records) or settings["mask"] else raw
    if len(records):
        x, count = raw[records["token"]] + records["bias"], records["count"].astype(np.float32)
        if repetition:
            x = np.where(records["seen"], np.where(x > 0, x / repetition, x * repetition), x)
        row[records["token"]] = np.where(count, x - frequency * count - presence, x)
    if mask := settings["mask"]:
        bits = np.unpackbits(masks[mask - 1].view(np.uint8), count=len(row), bitorder="little")
        row[bits == 0] = -np.inf
    return row


def _contenders(
    logits: NDArray[np.float32],
    top: int,
    settings: np.void,
    screen: Screen,
    work: NDArray[np.float32],
) -> tuple[list[tuple[int, int, float]], float]:
    """The chain, as (token, rank, mass above), up to its first allowed token, and the total."""
    if settings["temperature"] < GREEDY_BELOW:
        return [(top, 0, 0.0)], 0
    highest, inverse = logits[top], _inverse(settings["temperature"])
    weights = np.exp(np.multiply(np.subtract(logits, highest, work), inverse, work), work)
    key = _mix64_one(int(settings["key"]) + int(settings["position"]) * int(_GOLDEN))
    # Every contender outscores the top token, and noise is below -log(hash / 2**32). That rules
    # out all but a few tokens before any logarithm is taken.
    top_draw = np.float32(_mix32_one(_mix32_one(top ^ key) + (key >> 32)))
    ids = screen(np.uint64(key), weights, 2**32 * _SLACK * -math.log1p(-_uniform(top_draw)))
    token = top
    if len(ids) > 1:
        scores = (logits[ids] - highest) * inverse + _gumbel(_draws(np.uint64(key), ids))
        token = int(ids[scores.argmax()])
    if settings["top_k"] == 0 and settings["top_p"] >= 1 and not settings["max_gap"]:
        return [(token, 0, 0.0)], 0

    k, chain = min(int(settings["top_k"]), len(logits)), []
    total = (np.partition(weights, -k)[-k:] if k else weights).sum(dtype=np.float64)
    while token != top:
        above = np.empty(len(logits), bool)
        np.greater_equal(logits[:token], logits[token], above[:token])
        np.greater(logits[token:], logits[token], above[token:])
        heavier = weights[above]
        rank, mass = len(heavier), np.float32(heavier.sum(dtype=np.float64) / total)
        chain.append((token, rank, float(mass)))
        if _allowed(rank, mass, (logits[token] - highest) * inverse, settings):
            return chain, total
        token = int(ids[np.where(above[ids], scores, -np.inf).argmax()])
    return [*chain, (top, 0, 0.0)], total


def _allowed(rank: Any, mass_above: Any, scaled: Any, sampling: Any) -> Any:
    top_k, top_p, max_gap = sampling["top_k"], sampling["top_p"], sampling["max_gap"]
    return (
        ((top_k == 0) | (rank < top_k))
        & ((top_p >= 1) | (mass_above < top_p))
        & ((max_gap == 0) | (-scaled <= max_gap))
    )


def _inverse(temperature: Any) -> Any:
    return 1 / np.maximum(temperature, np.float32(GREEDY_BELOW))


def _position_keys(sampling: NDArray[np.void]) -> NDArray[np.uint64]:
    return _mix64(sampling["key"] + sampling["position"].astype(np.uint64) * _GOLDEN)


def _draws(key: NDArray[np.uint64] | np.uint64, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
    """Returns each token's hash, a whole number below 2**32, rounded to float32."""
    low, high = key.astype(np.uint32), (key >> 32).astype(np.uint32)
    bits = _mix32(tokens.astype(np.uint32) ^ low)
    bits += high
    return _mix32(bits).astype(np.float32)


def _uniform(draws: Any) -> Any:
    return np.minimum((draws + 0.5) * 2.0**-32, 1 - 2.0**-24)


def _gumbel(draws: NDArray[np.float32]) -> NDArray[np.float32]:
    # Large noise comes from small draws, where float32 is dense, so rare tokens get their share.
    gumbel: NDArray[np.float32] = -np.log(-np.log1p(-_uniform(draws)))
    return gumbel


def _mix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _mix64_one(x: int) -> int:
    """`_mix64` of one number, which NumPy takes ten times as long for."""
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _mix32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Applies MurmurHash3's finalizer in place."""
    x ^= x >> 16
    x *= np.uint32(0x85EBCA6B)
    x ^= x >> 13
    x *= np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x


def _mix32_one(x: int) -> int:
    """`_mix32` of one number's low 32 bits."""
    x %= 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16
