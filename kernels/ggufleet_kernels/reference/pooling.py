"""The operations of pooling_ops.py in plain NumPy: what both back ends are tested against."""

import math
from dataclasses import dataclass
from itertools import pairwise

import gguf
import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.pooling_backend import PackedStep
from ggufleet_kernels.pooling_ops import Embeddings, Pooler, RankHead, StreamNorm
from ggufleet_kernels.reference.attention import rotate
from ggufleet_kernels.reference.elementwise import normalize, silu
from ggufleet_kernels.reference.matmul import decode_tiles, multiply
from ggufleet_kernels.weights import Attention, Floats, Matrix, Norm


@dataclass(frozen=True)
class Normed:
    """The residual stream, and what the next block reads of it."""

    values: Floats
    normed: Floats

    @classmethod
    def of(cls, x: Floats, norm: StreamNorm) -> "Normed":
        rms = Norm(norm.gain, norm.epsilon)
        if norm.bias is None:
            normed = normalize(x, rms)
        else:
            normed = normalize(x - x.mean(axis=1, keepdims=True), rms) + norm.bias
        return cls(normed if norm.in_place else x, normed)


class ReferencePoolingOps:
    """The PoolingOps of one step, computed at once in float32."""

    def __init__(self, step: PackedStep) -> None:
        self._step = step
        self._positions, self._segments = step.places()

    def embed(self, embeddings: Embeddings, norm: StreamNorm) -> Normed:
        table = embeddings.table
        x = gguf.dequantize(table.read(self._step.tokens), table.type)
        if embeddings.positions is not None:
            x = x + embeddings.positions[self._positions]
        if embeddings.segments is not None:
            x = x + embeddings.segments[self._segments]
        return Normed.of(x, norm)

    def attend(self, x: Normed, attention: Attention, causal: bool) -> Floats:
        qkv = np.hstack([_times(weight, x.normed) for weight in attention.matrices])
        if attention.bias is not None:
            qkv += attention.bias
        heads = qkv.reshape(len(qkv), -1, attention.head_size)
        q, k, v = np.split(heads, [attention.heads, attention.heads + attention.kv_heads], axis=1)
        if attention.head_norms is not None:
            q, k = normalize(q, attention.head_norms[0]), normalize(k, attention.head_norms[1])
        table = attention.rope.table(self._positions, attention.head_size)
        group = attention.heads // attention.kv_heads
        q, k, v = rotate(q, table), rotate(k, table).repeat(group, 1), v.repeat(group, 1)

        mixed = np.empty_like(q)
        for first, end in pairwise(self._step.bounds):
            queries, keys, values = (each[first:end].swapaxes(0, 1) for each in (q, k, v))
            scores = queries @ keys.mT * np.float32(attention.scale)
            if causal:
                scores[:, ~np.tri(end - first, dtype=bool)] = -np.inf
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            mixed[first:end] = (weights @ values / weights.sum(-1, keepdims=True)).swapaxes(0, 1)
        return mixed.reshape(len(mixed), -1)

    def up(self, x: Normed, weight: Matrix, bias: Floats) -> Floats:
        hidden = _times(weight, x.normed) + bias
        erf: Floats = np.vectorize(math.erf, "f")(hidden * math.sqrt(0.5))
        return (hidden * (1 + erf) / 2).astype(np.float32)

    def gate_up(self, x: Normed, gate: Matrix, up: Matrix) -> Floats:
        return silu(_times(gate, x.normed)) * _times(up, x.normed)

    def project(
        self, x: Normed, inputs: Floats, weight: Matrix, bias: Floats | None, norm: StreamNorm
    ) -> Normed:
        update = _times(weight, inputs)
        return Normed.of(x.values + (update if bias is None else update + bias), norm)

    def pool(self, x: Normed, pooler: Pooler) -> Floats:
        return pool_rows(x.values, self._step.bounds, pooler)


def pool_rows(rows: Floats, bounds: NDArray[np.int32], pooler: Pooler) -> Floats:
    """[input, element] It calls no BLAS, whose order of summation may depend on an address."""
    if pooler.rows == "mean":
        vectors = np.stack([rows[first:end].mean(axis=0) for first, end in pairwise(bounds)])
    else:
        vectors = rows[bounds[:-1] if pooler.rows == "first" else bounds[1:] - 1]
    if pooler.head is None:
        return vectors
    return np.array([[_score(vector, pooler.head)] for vector in vectors], np.float32)


def _score(vector: Floats, head: RankHead) -> float:
    if head.dense is not None:
        vector = np.tanh((head.dense * vector).sum(axis=1) + head.dense_bias)
    return float((head.output * vector).sum()) + head.bias


def _times(weight: Matrix, vectors: Floats) -> Floats:
    return multiply(decode_tiles(weight), vectors)
