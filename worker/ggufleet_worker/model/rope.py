"""Rotary position embedding: the frequencies that a file asks for, and the pairing of elements."""

import math

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.weights import Floats, Rope
from ggufleet_worker.model.source import Source

_SCALINGS = ("none", "linear", "yarn", "longrope")


def plain_rope(base: float, size: int) -> Rope:
    """Rotates the first `size` elements of a head, with no scaling."""
    return Rope((base ** -(np.arange(0, size, 2) / size)).astype(np.float32))


def read_rotated_size(source: Source, head_size: int, key: str = "rope.dimension_count") -> int:
    """Returns how many of a head's elements RoPE rotates."""
    size = source.count(key, head_size)
    if size % 2 or size > head_size:
        raise source.error(
            f"{source.key(key)} is {size}; it must be even and at most the head size, {head_size}"
        )
    return size


def read_rope(source: Source, head_size: int, context: int, yarn_truncate: bool = True) -> Rope:
    """Returns the file's RoPE with its scaling, which for LongRoPE depends on the `context`.

    `yarn_truncate` says whether the ends of YaRN's ramp are rounded, where the file does not.
    """
    size = read_rotated_size(source, head_size)
    scaling = source.value("rope.scaling.type", "linear")
    if scaling not in _SCALINGS:
        raise source.error(
            f"RoPE scaling {scaling!r:.40} is not supported; these are: {', '.join(_SCALINGS)}"
        )
    base = source.number("rope.freq_base", 10000.0)
    if base <= 1:
        raise source.error(f"{source.key('rope.freq_base')} is {base:g}; it must be above 1")
    factor = source.number("rope.scaling.factor", source.number("rope.scale_linear", 1.0))
    magnitude = source.number("rope.scaling.attn_factor", 1.0)

    frequencies = plain_rope(base, size).frequencies
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        slowed = _yarn_ramp(source, base, size, yarn_truncate)
        frequencies *= 1 - slowed + slowed / factor
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
        magnitude *= source.number("rope.scaling.yarn_attn_factor", 1.0)

    if scaling == "longrope" or source.has_tensor("rope_factors_long.weight"):
        # One set serves every position, or cached keys would go stale as a sequence grew.
        long = _divisors(source, "rope_factors_long.weight", size)
        short = _divisors(source, "rope_factors_short.weight", size)
        original = source.count("rope.scaling.original_context_length")
        frequencies /= long if context > original else short
    elif source.has_tensor("rope_freqs.weight"):  # Llama 3.1's scaling, worked out on conversion
        frequencies /= _divisors(source, "rope_freqs.weight", size)
    return Rope(frequencies, magnitude)


def pair_halves(heads: int, head_size: int, rope: Rope) -> NDArray[np.intp]:
    """Returns the order of rows that turns RoPE on a head's halves into RoPE on adjacent pairs."""
    pairs = len(rope.frequencies)
    head = np.arange(head_size)
    head[: 2 * pairs] = np.arange(2 * pairs).reshape(2, pairs).T.ravel()
    return (np.arange(heads)[:, None] * head_size + head).ravel()


def _yarn_ramp(source: Source, base: float, size: int, truncate: bool) -> Floats:
    """Returns how far YaRN slows each pair: from 0 for the fastest to 1 for the slowest."""
    original = source.count("rope.scaling.original_context_length", source.count("context_length"))

    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(original / (2 * math.pi * times), base)

    first = pair_that_turns(source.number("rope.scaling.yarn_beta_fast", 32))
    last = pair_that_turns(source.number("rope.scaling.yarn_beta_slow", 1))
    if source.value("rope.scaling.yarn_truncate", truncate):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    ramp = (np.arange(size // 2) - first) / max(last - first, 0.001)
    return ramp.clip(0, 1).astype(np.float32)


def _divisors(source: Source, name: str, size: int) -> Floats:
    divisors = source.floats(name, size // 2)
    if not (divisors > 0).all():
        raise source.error(f"tensor {name} must hold positive numbers; convert the model again")
    return divisors
