"""Turns a model's `forward` into jobs for the kernels."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cpu.builder import Builder, Matmul, Rows, pad
from ggufleet_kernels.cpu.inputs import PASS_ROWS, PassInputs
from ggufleet_kernels.cpu.mixture import Mixture
from ggufleet_kernels.cpu.native.attention import Heads, attend, rotate_and_store
from ggufleet_kernels.cpu.native.delta_net import DeltaHeads, delta_net
from ggufleet_kernels.cpu.native.matmul import embed
from ggufleet_kernels.cpu.native.rows import (
    CAP_COLUMNS,
    add_update,
    encode_scaled,
    merge_embeddings,
    padded,
    soft_cap,
    sum_normed,
)
from ggufleet_kernels.cpu.program import Call, Job
from ggufleet_kernels.cpu.storage import Storage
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
class Stream:
    """The residual stream's array, and the norm that will read it."""

    values: Floats
    norm: Norm

    def normed(self) -> Rows:
        return Rows.normed(self.values, self.norm)


def state_bytes(layers: Iterable[DeltaNet]) -> int:
    """Returns the size of one slot of recurrent state, over all these layers."""
    return sum(DeltaHeads.of(layer).slot_bytes for layer in layers)


class Recorder:
    """Ops that record two programs: `layers` for each pass, then `head` for the sampled rows.

    Before a pass, `inputs` must describe its rows. After it, the rows of `residual` that are
    sampled must be copied to `sampled`.
    """

    def __init__(self, storage: Storage, shape: CacheShape, layout: CacheLayout) -> None:
        self._storage, self._shape, self._layout = storage, shape, layout
        self._kv_cache = storage.kv_cache(layout.blocks * shape.block_bytes)
        self.inputs = PassInputs(storage, shape)
        self.layers = Builder(storage, PASS_ROWS)
        self.head = Builder(storage, shape.capacity.samples)

    def embed(self, table: Matrix, next_norm: Norm, scale: float = 1.0) -> Stream:
        self.residual = self._look_up("residual", table, scale)
        return Stream(self.residual, next_norm)

    def qkv(self, x: Stream, attention: Attention) -> Floats:
        layers, size = self.layers, attention.head_size
        weights = {"q": attention.q, "k": attention.k, "v": attention.v}
        outs = {name: layers.activations(name, weight.rows) for name, weight in weights.items()}
        biases: list[Floats | None] = [None] * 3
        if attention.bias is not None:
            ends = attention.q.rows, attention.q.rows + attention.k.rows
            biases = [pad(bias) for bias in np.split(attention.bias, ends)]
        matmuls = [*map(Matmul, weights.values(), outs.values(), biases)]
        if attention.kv_source:
            del matmuls[1:]
        if attention.gate:
            matmuls.append(Matmul(attention.gate, self._attention_gate(attention)))
        layers.matmul(x.normed(), *matmuls)

        norms = [*(attention.head_norms or ()), *filter(None, [attention.value_norm])]
        call = Call(
            rotate_and_store,
            self._heads(attention),
            len(norms),
            attention.kv_source is None,
            **outs,
            gains=np.array([norm.gain for norm in norms], np.float32),
            epsilons=np.array([norm.epsilon for norm in norms], np.float32),
            rotations=self.inputs.rotations(attention.rope, size),
            **self._paging(attention),
        )
        layers.phase(Job(call, attention.kv_heads))
        return outs["q"]

    def attend(self, q: Floats, attention: Attention) -> Rows:
        heads, sinks = self._heads(attention), attention.sinks
        out = self.layers.activations("mixed", attention.q.rows)
        call = Call(
            attend,
            heads,
            q=q,
            scale=float(attention.scale),
            window=attention.window or self._shape.capacity.context,
            sinks=np.full(heads.count, -np.inf, np.float32) if sinks is None else pad(sinks),
            out=out,
            **self._paging(attention),
        )
        self.layers.phase(Job(call, heads.count // heads.together))
        if attention.gate:
            return Rows.gated(self._attention_gate(attention), out, "sigmoid")
        return Rows.plain(out)

    def delta_net(self, x: Stream, layer: DeltaNet) -> Rows:
        layers, heads = self.layers, DeltaHeads.of(layer)
        inputs = layers.activations("delta inputs", heads.input_width)
        gate, out = (layers.activations(name, layer.gate.rows) for name in ("gate", "mixed"))
        layers.matmul(
            x.normed(),
            Matmul(layer.qkv, inputs),
            Matmul(layer.beta, inputs[:, heads.beta_column :]),
            Matmul(layer.alpha, inputs[:, heads.alpha_column :]),
            Matmul(layer.gate, gate),
        )
        size = self._layout.state_slots * heads.slot_bytes
        call = Call(
            delta_net,
            heads,
            runs=self.inputs.runs,
            inputs=inputs,
            zeros=layers.zeros(heads.input_width),
            gate=gate,
            conv=np.ascontiguousarray(layer.conv.T),
            decay_rate=pad(layer.decay_rate),
            decay_bias=pad(layer.decay_bias),
            gain=pad(layer.norm.gain),
            epsilon=float(layer.norm.epsilon),
            slots=self._storage.allocate("recurrent_state", size),
            out=out,
        )
        layers.phase(Job(call, heads.key_count))
        return Rows.plain(out)

    def gate_up(self, x: Stream, gate: Matrix, up: Matrix, activation: Activation = "silu") -> Rows:
        gates, ups = (self.layers.activations(name, up.rows) for name in ("gate", "up"))
        self.layers.matmul(x.normed(), Matmul(gate, gates), Matmul(up, ups))
        return Rows.gated(gates, ups, activation)

    def project(
        self,
        x: Stream,
        inputs: Rows,
        weight: Matrix,
        next_norm: Norm,
        scale: float = 1.0,
        post_norm: Norm | None = None,
        bias: Floats | None = None,
        output_scale: float = 1.0,
    ) -> Stream:
        if post_norm is None and bias is None and output_scale == 1:
            self.layers.matmul(inputs, Matmul(weight, x.values, x.values, scale))
        else:
            update = self.layers.activations("update", weight.rows)
            self.layers.matmul(inputs, Matmul(weight, update, None if bias is None else pad(bias)))
            self._add_update(x, update, post_norm, scale, output_scale)
        return Stream(x.values, next_norm)

    def experts(self, x: Stream, experts: Experts, next_norm: Norm, scale: float = 1.0) -> Stream:
        normed = x.normed()
        Mixture(self.layers, experts).record(normed, normed, x.values, scale, accumulate=True)
        return Stream(x.values, next_norm)

    def parallel_experts(
        self,
        x: Stream,
        hidden: Rows,
        down: Matrix,
        block: ParallelExperts,
        next_norm: Norm,
        output_scale: float = 1.0,
    ) -> Stream:
        layers = self.layers
        dense, mixture = (layers.activations(name, down.rows) for name in ("update", "mixture"))
        layers.matmul(hidden, Matmul(down, dense))
        inputs, router_inputs = (
            Rows.normed(x.values, norm) for norm in (block.input_norm, block.router_norm)
        )
        Mixture(layers, block.experts).record(inputs, router_inputs, mixture, 1, accumulate=False)
        call = Call(
            sum_normed,
            a=dense,
            a_gain=pad(block.dense_norm.gain),
            a_epsilon=float(block.dense_norm.epsilon),
            b=mixture,
            b_gain=pad(block.mixture_norm.gain),
            b_epsilon=float(block.mixture_norm.epsilon),
            width=down.rows,
        )
        layers.phase(Job(call))
        self._add_update(x, dense, block.post_norm, 1, output_scale)
        return Stream(x.values, next_norm)

    def embed_layers(self, table: Matrix, scale: float, embeddings: LayerEmbeddings) -> Floats:
        """Returns the array of [layer, row, column] that will hold the embeddings."""
        layers, weight, size = self.layers, embeddings.projection, len(embeddings.norm.gain)
        projected = layers.activations("projected embeddings", weight.rows)
        tokens = Rows.plain(self._look_up("residual", table, scale))
        layers.matmul(tokens, Matmul(weight, projected, scale=embeddings.projection_scale))
        looked_up = self._look_up("own embeddings", embeddings.table, embeddings.table_scale)
        shape = weight.rows // size, PASS_ROWS, padded(size)
        out = self._storage.array("layer embeddings", np.float32, *shape)
        call = Call(
            merge_embeddings,
            size,
            projected=projected,
            looked_up=looked_up,
            gain=pad(embeddings.norm.gain),
            epsilon=float(embeddings.norm.epsilon),
            width=weight.rows,
            layer_stride=out.strides[0],
            out=out,
        )
        layers.phase(Job(call, len(out)))
        return out

    def gate_embedding(self, x: Stream, gate: Matrix, embeddings: Floats, layer: int) -> Rows:
        gates = self.layers.activations("gate", gate.rows)
        inputs = Rows(partial(Call, encode_scaled, x=x.values, gain=pad(x.norm.gain)))
        self.layers.matmul(inputs, Matmul(gate, gates))
        return Rows.gated(gates, embeddings[layer], "gelu")

    def logits(
        self,
        x: Stream,
        weight: Matrix,
        usable: NDArray[np.bool_],
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> Floats:
        self.sampled = self.head.activations("sampled", weight.columns)
        out = self.head.activations("logits", weight.rows)
        mask = pad(np.where(usable, np.float32(0), np.float32(-np.inf)))
        self.head.matmul(Rows.normed(self.sampled, x.norm), Matmul(weight, out, mask, scale))
        if softcap is not None:
            call = Call(soft_cap, logits=out, cap=float(softcap), width=weight.rows)
            self.head.phase(Job(call, -(-weight.rows // CAP_COLUMNS)))
        return out[:, : weight.rows]

    def _look_up(self, name: str, table: Matrix, scale: float) -> Floats:
        weights, out = self._storage.weights[table], self.layers.activations(name, table.columns)
        call = Call(
            embed,
            table.type,
            weights=weights,
            blocks=weights.shape[1],
            tokens=self.inputs.tokens,
            scale=float(scale),
            out=out,
        )
        self.layers.phase(Job(call))
        return out

    def _add_update(
        self, x: Stream, update: Floats, norm: Norm | None, scale: float, output_scale: float
    ) -> None:
        gain, epsilon = (norm or x.norm).gain, (norm or x.norm).epsilon  # unread without a norm
        call = Call(
            add_update,
            norm is not None,
            x=x.values,
            update=update,
            gain=pad(gain),
            epsilon=float(epsilon),
            scale=float(scale),
            output_scale=float(output_scale),
            width=len(gain),
        )
        self.layers.phase(Job(call))

    def _attention_gate(self, attention: Attention) -> Floats:
        return self.layers.activations("gate", attention.q.rows)

    def _heads(self, attention: Attention) -> Heads:
        shape = attention.head_size, attention.heads, attention.kv_heads
        return Heads(*shape, self._shape.capacity.kv_type, self._shape.page_stride(attention))

    def _paging(self, attention: Attention) -> dict[str, NDArray[np.integer]]:
        return {
            "positions": self.inputs.positions,
            "tables": self.inputs.tables[attention.window],
            "pages": self.inputs.pages,
            "cache": self._kv_cache[self._shape.offset(attention, self._layout.blocks) :],
        }
