"""RoPE and causal attention over a paged KV cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.reference.kv_cache import decode_kv
from ggufleet_kernels.reference.matmul import aligned
from ggufleet_kernels.reference.runs import Run
from ggufleet_kernels.weights import Attention, Floats


def rotate(heads: Floats, table: Floats) -> Floats:
    """Rotates [row, head, element] by a `Rope.table` of the rows' positions."""
    cosine, sine = table[:, None, :, 0], table[:, None, :, 1]
    even, odd = heads[..., 0::2], heads[..., 1::2]
    pairs = np.stack([even * cosine - odd * sine, even * sine + odd * cosine], axis=-1)
    return pairs.reshape(heads.shape)


def attend_run(q: Floats, attention: Attention, run: Run, cache: NDArray[Any]) -> Floats:
    """Returns [row, element] for one run's queries, whose keys and values are already cached."""
    # [row, KV head, one of its query heads, element]
    queries = aligned(q.reshape(len(q), attention.kv_heads, -1, attention.head_size))
    sinks = np.float32(-np.inf) if attention.sinks is None else attention.sinks
    sinks = np.broadcast_to(sinks, attention.heads).reshape(attention.kv_heads, -1, 1)
    ends = run.positions + 1
    firsts = np.maximum(ends - (attention.window or ends), 0)
    seen = aligned(decode_kv(cache[run.slots(firsts[0], attention.window)]))
    mixed = np.empty(queries.shape, np.float32)
    # Each row reads exactly the positions that it sees. With a mask, the order of summation would
    # depend on the run's length, and a later position's NaN would reach an earlier one.
    for row, (first, end) in enumerate(zip(firsts - firsts[0], ends - firsts[0], strict=True)):
        keys, values = seen[first:end].transpose(1, 2, 0, 3)
        scores = queries[row] @ keys.mT * np.float32(attention.scale)
        highest = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
        weights = np.exp(scores - highest)
        total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - highest)
        mixed[row] = aligned(weights) @ values / total
    return mixed.reshape(q.shape)
