"""The operations in plain NumPy: what the kernels of both back ends are tested against."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ggufleet.errors import DeviceError
from ggufleet.step import PAGE_TOKENS, Step
from ggufleet_kernels.backend import KvType
from ggufleet_kernels.reference.matmul import aligned, decode_tiles, multiply
from ggufleet_kernels.weights import Activation, Attention, Floats, Matrix, Norm

KV_BLOCK = 32
Q8_0 = np.dtype([("scale", "<f2"), ("codes", "i1", KV_BLOCK)])

KvCache = Mapping[Attention, NDArray[Any]]
"""For each layer, [slot, (K, V), KV head, element]. A slot is `page * PAGE_TOKENS + offset`.

The elements are halves, or else the last axis counts Q8_0 blocks.
"""


def check_kv_type(attentions: Iterable[Attention], kv_type: KvType) -> None:
    for layer in attentions:
        if kv_type == "q8_0" and layer.head_size % KV_BLOCK:
            raise DeviceError(
                f"a q8_0 KV cache needs heads that are a multiple of {KV_BLOCK} wide, "
                f"and this model's are {layer.head_size}; use --kv-type f16"
            )


def new_kv_cache(attentions: Sequence[Attention], pages: int, kv_type: KvType = "f16") -> KvCache:
    """An empty cache. The system lends it memory only as its pages are written."""
    check_kv_type(attentions, kv_type)
    item, width = (Q8_0, KV_BLOCK) if kv_type == "q8_0" else (np.dtype(np.float16), 1)
    return {
        layer: np.zeros((pages * PAGE_TOKENS, 2, layer.kv_heads, layer.head_size // width), item)
        for layer in attentions
    }


def encode_kv(heads: Floats, item: np.dtype[Any]) -> NDArray[Any]:
    """[..., element] as a cache of `item`s holds it."""
    if item != Q8_0:
        return heads.astype(item)
    blocks = heads.reshape(*heads.shape[:-1], -1, KV_BLOCK)
    stored = np.empty(blocks.shape[:-1], Q8_0)
    stored["scale"] = np.abs(blocks).max(axis=-1) / np.float32(127)
    with np.errstate(all="ignore"):  # under a scale of 0 or NaN, the codes do not matter
        codes = np.rint(blocks / stored["scale"][..., None])
    stored["codes"] = np.nan_to_num(codes).clip(-127, 127)
    return stored


def decode_kv(stored: NDArray[Any]) -> Floats:
    if stored.dtype != Q8_0:
        return stored.astype(np.float32)
    blocks: Floats = stored["scale"].astype(np.float32)[..., None] * stored["codes"]
    return blocks.reshape(*stored.shape[:-1], -1)


@dataclass(frozen=True)
class Residual:
    """The residual stream, and the norm that will read it."""

    values: Floats  # [row, width]
    norm: Norm


class ReferenceOps:
    """The Ops of one step, whose tokens are all plain ids, computed at once in float32.

    The residual stream is a Residual, and every other result a [row, element] array. Matrices are
    decoded a tile at a time as they are used, unless `decoded` holds their `decode_tiles`.
    """

    def __init__(
        self,
        step: Step,
        cache: KvCache,
        decoded: Mapping[Matrix, Sequence[Floats]] | None = None,
    ) -> None:
        self._step = step
        self._cache = cache
        self._decoded = decoded or {}
        self._runs = list(_runs(step))
        self._positions = np.concatenate([run.positions for run in self._runs])
        self._slots = np.concatenate([run.slots[run.positions] for run in self._runs])

    def embed(self, table: Matrix, next_norm: Norm, scale: float = 1.0) -> Residual:
        rows = gguf.dequantize(table.read(self._step.tokens), table.type)
        return Residual(rows * np.float32(scale), next_norm)

    def qkv(self, x: Residual, attention: Attention) -> Floats:
        normed = _normalize(x.values, x.norm)
        qkv = np.hstack([self._times(w, normed) for w in (attention.q, attention.k, attention.v)])
        if attention.bias is not None:
            qkv += attention.bias
        heads = qkv.reshape(len(qkv), -1, attention.head_size)
        q, k, v = np.split(heads, [attention.heads, -attention.kv_heads], axis=1)
        if attention.head_norms is not None:
            q, k = _normalize(q, attention.head_norms[0]), _normalize(k, attention.head_norms[1])
        table = attention.rope.table(self._positions, attention.head_size)
        cache = self._cache[attention]
        cache[self._slots] = encode_kv(np.stack([_rotate(k, table), v], axis=1), cache.dtype)
        return _rotate(q, table).reshape(len(q), -1)

    def attend(self, q: Floats, attention: Attention) -> Floats:
        # [row, KV head, one of its query heads, element]
        queries = aligned(q.reshape(len(q), attention.kv_heads, -1, attention.head_size))
        mixed = np.empty(queries.shape, np.float32)
        for run in self._runs:
            ends = run.positions + 1
            firsts = np.maximum(ends - (attention.window or ends), 0)
            seen = aligned(decode_kv(self._cache[attention][run.slots[firsts[0] :]]))
            # A row at a time, over exactly what it sees. With a mask, the order of summation would
            # depend on the run's length, and a later position's NaN would reach an earlier one.
            for row, first, end in zip(run.rows, firsts - firsts[0], ends - firsts[0], strict=True):
                keys, values = seen[first:end].transpose(1, 2, 0, 3)
                scores = queries[row] @ keys.mT * np.float32(attention.scale)
                weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
                mixed[row] = aligned(weights) @ values / weights.sum(axis=-1, keepdims=True)
        return mixed.reshape(q.shape)

    def gate_up(
        self, x: Residual, gate: Matrix, up: Matrix, activation: Activation = "silu"
    ) -> Floats:
        normed = _normalize(x.values, x.norm)
        return _activate(self._times(gate, normed), activation) * self._times(up, normed)

    def project(
        self,
        x: Residual,
        inputs: Floats,
        weight: Matrix,
        next_norm: Norm,
        scale: float = 1.0,
        post_norm: Norm | None = None,
    ) -> Residual:
        update = self._times(weight, inputs)
        if post_norm is not None:
            update = _normalize(update, post_norm)
        return Residual(x.values + update * np.float32(scale), next_norm)

    def logits(
        self, x: Residual, weight: Matrix, usable: NDArray[np.bool_], scale: float = 1.0
    ) -> Floats:
        sampled = x.values[self._step.sampled_rows]
        if not len(sampled):
            return np.empty((0, weight.rows), np.float32)
        logits = self._times(weight, _normalize(sampled, x.norm)) * np.float32(scale)
        logits[:, ~usable] = -np.inf
        return logits

    def _times(self, weight: Matrix, vectors: Floats) -> Floats:
        return multiply(self._decoded.get(weight) or decode_tiles(weight), vectors)


@dataclass(frozen=True)
class _Run:
    """One sequence's share of a step."""

    rows: range
    positions: NDArray[np.int32]  # of each row
    slots: NDArray[np.int32]  # in the cache, of every position up to the run's last


def _runs(step: Step) -> Iterator[_Run]:
    row = 0
    for count, start, offset in zip(step.counts, step.starts, step.page_offsets, strict=True):
        positions = np.arange(start + count, dtype=np.int32)
        pages = step.pages[offset + positions // PAGE_TOKENS]
        slots = pages * PAGE_TOKENS + positions % PAGE_TOKENS
        yield _Run(range(row, row + count), positions[start:], slots)
        row += count


def _normalize(x: Floats, norm: Norm) -> Floats:
    mean_square = (x * x).mean(axis=-1, keepdims=True)
    normed: Floats = x / np.sqrt(mean_square + np.float32(norm.epsilon)) * norm.gain
    return normed


def _rotate(heads: Floats, table: Floats) -> Floats:
    cosine, sine = table[:, None, :, 0], table[:, None, :, 1]
    even, odd = heads[..., 0::2], heads[..., 1::2]
    pairs = np.stack([even * cosine - odd * sine, even * sine + odd * cosine], axis=-1)
    return pairs.reshape(heads.shape)


def _activate(x: Floats, activation: Activation) -> Floats:
    # GELU's (1 + tanh(u)) / 2 is the logistic function of 2u.
    slope = x if activation == "silu" else math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)
    with np.errstate(over="ignore"):  # dividing by infinity gives the right limit
        activated: Floats = x / (1 + np.exp(-slope))
    return activated
