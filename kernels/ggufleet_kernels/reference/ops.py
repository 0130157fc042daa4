"""The operations in plain NumPy: what the kernels of both back ends are tested against."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

from ggufleet.step import Step
from ggufleet_kernels.reference.attention import attend_run, rotate
from ggufleet_kernels.reference.delta_net import StateCache, recur
from ggufleet_kernels.reference.elementwise import activate, gelu, normalize, silu, times_sigmoid
from ggufleet_kernels.reference.experts import mix
from ggufleet_kernels.reference.kv_cache import KvCache, encode_kv
from ggufleet_kernels.reference.matmul import decode_tiles, multiply
from ggufleet_kernels.reference.runs import split_runs
from ggufleet_kernels.weights import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Floats,
    LayerEmbeddings,
    Matrix,
    Norm,
    ParallelExperts,
)


@dataclass(frozen=True)
class Residual:
    """The residual stream, and the norm that will read it."""

    values: Floats  # [row, width]
    norm: Norm

    def normed(self) -> Floats:
        return normalize(self.values, self.norm)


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
        states: StateCache | None = None,
    ) -> None:
        self._step = step
        self._cache = cache
        self._decoded = decoded or {}
        self._states = {} if states is None else states
        self._runs = split_runs(step)
        self._positions = np.concatenate([run.positions for run in self._runs])

    def embed(self, table: Matrix, next_norm: Norm, scale: float = 1.0) -> Residual:
        return Residual(self._look_up(table, scale), next_norm)

    def qkv(self, x: Residual, attention: Attention) -> Floats:
        """Returns Q, followed in each row by the gate's logits if the attention has a gate."""
        normed = x.normed()
        own = (attention.q,) if attention.kv_source else (attention.q, attention.k, attention.v)
        qkv = np.hstack([self._times(weight, normed) for weight in own])
        if attention.bias is not None:
            qkv += attention.bias[: qkv.shape[1]]
        heads = qkv.reshape(len(qkv), -1, attention.head_size)
        q, k, v = np.split(heads, [attention.heads, attention.heads + attention.kv_heads], axis=1)
        if attention.head_norms is not None:
            q, k = normalize(q, attention.head_norms[0]), normalize(k, attention.head_norms[1])
        if attention.value_norm is not None:
            v = normalize(v, attention.value_norm)
        table = attention.rope.table(self._positions, attention.head_size)
        if attention.kv_source is None:
            cache = self._cache[attention]
            slots = np.concatenate([run.slots(run.start, attention.window) for run in self._runs])
            cache[slots] = encode_kv(np.stack([rotate(k, table), v], axis=1), cache.dtype)
        q = rotate(q, table).reshape(len(q), -1)
        return np.hstack([q, self._times(attention.gate, normed)]) if attention.gate else q

    def attend(self, q: Floats, attention: Attention) -> Floats:
        q, gate = np.split(q, [attention.q.rows], axis=1)
        cache = self._cache[attention.kv_source or attention]
        mixed = np.vstack([attend_run(q[run.rows], attention, run, cache) for run in self._runs])
        return times_sigmoid(mixed, gate) if attention.gate else mixed

    def delta_net(self, x: Residual, layer: DeltaNet) -> Floats:
        normed, slots = x.normed(), self._states[layer]
        inputs = np.hstack([self._times(w, normed) for w in (layer.qkv, layer.beta, layer.alpha)])
        heads = np.concatenate([recur(inputs[run.rows], layer, run, slots) for run in self._runs])
        gate = silu(self._times(layer.gate, normed))
        return normalize(heads, layer.norm).reshape(gate.shape) * gate

    def gate_up(
        self, x: Residual, gate: Matrix, up: Matrix, activation: Activation = "silu"
    ) -> Floats:
        normed = x.normed()
        return activate(self._times(gate, normed), self._times(up, normed), activation)

    def project(
        self,
        x: Residual,
        inputs: Floats,
        weight: Matrix,
        next_norm: Norm,
        scale: float = 1.0,
        post_norm: Norm | None = None,
        bias: Floats | None = None,
        output_scale: float = 1.0,
    ) -> Residual:
        update = self._times(weight, inputs)
        if bias is not None:
            update += bias
        if post_norm is not None:
            update = normalize(update, post_norm)
        values = x.values + update * np.float32(scale)
        return Residual(values * np.float32(output_scale), next_norm)

    def experts(
        self, x: Residual, experts: Experts, next_norm: Norm, scale: float = 1.0
    ) -> Residual:
        normed = x.normed()
        update = mix(normed, normed, experts, self._times)
        return Residual(x.values + update * np.float32(scale), next_norm)

    def parallel_experts(
        self,
        x: Residual,
        hidden: Floats,
        down: Matrix,
        block: ParallelExperts,
        next_norm: Norm,
        output_scale: float = 1.0,
    ) -> Residual:
        inputs, router_inputs = (
            normalize(x.values, norm) for norm in (block.input_norm, block.router_norm)
        )
        mixture = mix(inputs, router_inputs, block.experts, self._times)
        dense = self._times(down, hidden)
        both = normalize(dense, block.dense_norm) + normalize(mixture, block.mixture_norm)
        values = x.values + normalize(both, block.post_norm)
        return Residual(values * np.float32(output_scale), next_norm)

    def embed_layers(self, table: Matrix, scale: float, embeddings: LayerEmbeddings) -> Floats:
        projected = self._times(embeddings.projection, self._look_up(table, scale))
        projected *= np.float32(embeddings.projection_scale)
        by_layer = projected.reshape(len(projected), -1, len(embeddings.norm.gain))
        normed = normalize(by_layer, embeddings.norm).reshape(projected.shape)
        own = self._look_up(embeddings.table, embeddings.table_scale)
        return (normed + own) * np.float32(math.sqrt(0.5))

    def gate_embedding(self, x: Residual, gate: Matrix, embeddings: Floats, layer: int) -> Floats:
        embedding = embeddings[:, layer * gate.rows : (layer + 1) * gate.rows]
        return gelu(self._times(gate, x.values * x.norm.gain)) * embedding

    def logits(
        self,
        x: Residual,
        weight: Matrix,
        usable: NDArray[np.bool_],
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> Floats:
        sampled = x.values[self._step.sampled_rows]
        if not len(sampled):
            return np.empty((0, weight.rows), np.float32)
        logits = self._times(weight, normalize(sampled, x.norm)) * np.float32(scale)
        if softcap is not None:
            logits = np.float32(softcap) * np.tanh(logits / np.float32(softcap))
        logits[:, ~usable] = -np.inf
        return logits

    def _look_up(self, table: Matrix, scale: float) -> Floats:
        rows: Floats = gguf.dequantize(table.read(self._step.tokens), table.type)
        return rows * np.float32(scale)

    def _times(self, weight: Matrix, vectors: Floats) -> Floats:
        return multiply(self._decoded.get(weight) or decode_tiles(weight), vectors)
