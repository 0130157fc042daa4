"""Attention as a layer's mixer, over all earlier positions or a sliding window of them."""

from dataclasses import dataclass, replace

import numpy as np

from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import Attention, Floats, Matrix, Norm, Rope
from ggufleet_worker.model.layers.block import Update
from ggufleet_worker.model.rope import pair_halves
from ggufleet_worker.model.source import Source


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    scale: float  # multiplies Q.K
    rotates_halves: bool  # element i of a head pairs with i + n / 2, not with its neighbour
    window: int | None = None  # how many of the latest positions a token sees, its own included
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False  # over each head of Q and of K
    value_norm: bool = False  # over each head of V, with no gain
    gated: bool = False  # each head's rows of Q are followed by as many rows of an output gate
    sinks: bool = False
    values_from_keys: bool = False  # K's matrix serves for V too
    kv_layer: int | None = None  # the earlier layer whose KV cache this one reads


@dataclass(frozen=True, eq=False)
class AttentionBlock:
    norm: Norm
    attention: Attention
    output: Matrix
    output_bias: Floats | None
    update: Update

    def forward(self, ops: Ops[T], x: T, next_norm: Norm) -> T:
        mixed = ops.attend(ops.qkv(x, self.attention), self.attention)
        return self.update.project(ops, x, mixed, self.output, next_norm, self.output_bias)


def read_head_size(source: Source, suffix: str = "") -> int:
    """Returns the size of a head. With the suffix `_swa`, it is that of windowed layers."""
    heads = source.layer(0).count("attention.head_count")
    size = source.count(f"attention.key_length{suffix}", source.width // heads)
    if size % 2 or not size:
        raise source.error(f"its head size is {size}; it must be even and positive")
    if source.count(key := f"attention.value_length{suffix}", size) != size:
        raise source.unsupported(key, "values of another size than keys")
    return size


def read_attention(
    layer: Source, head_size: int, rope: Rope, *, rotates_halves: bool
) -> AttentionSpec:
    """Returns a spec of full attention, with the biases that the model's first layer has.

    `rotates_halves` is true unless the converter has permuted Q and K into adjacent pairs.
    """
    heads = layer.count("attention.head_count")
    kv_heads = layer.count("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise layer.error(f"its {heads} heads cannot share {kv_heads} KV heads equally")
    first = layer.layer(0)
    return AttentionSpec(
        heads,
        kv_heads,
        head_size,
        rope,
        scale=layer.number("attention.scale", head_size**-0.5),
        rotates_halves=rotates_halves,
        qkv_bias=first.has_tensor("attn_q.bias") or first.has_tensor("attn_qkv.bias"),
        output_bias=first.has_tensor("attn_output.bias"),
    )


def is_windowed(layer: Source, period: int) -> bool:
    """Reads the layer's entry of the window pattern, or else counts every nth layer as global."""
    key = "attention.sliding_window_pattern"
    if layer.is_array(key):
        return bool(layer.value(key))
    return (layer.index + 1) % layer.count(key, period) != 0


def load_attention(
    layer: Source, spec: AttentionSpec, norm: Norm, update: Update, kv_source: Attention | None
) -> AttentionBlock:
    attention = load_attention_weights(layer, spec, kv_source)
    output = layer.matrix("attn_output", layer.width, attention.q.rows)
    bias = layer.floats("attn_output.bias", layer.width) if spec.output_bias else None
    # transformers gives a Llama biases on Q, K and V only together with this one, often all zeros.
    needed = bias is not None and bias.any()
    return AttentionBlock(norm, attention, output, bias if needed else None, update)


def load_attention_weights(
    layer: Source, spec: AttentionSpec, kv_source: Attention | None = None
) -> Attention:
    """Returns the attention up to its output projection."""
    size = spec.head_size
    q_rows, kv_rows = spec.heads * size, spec.kv_heads * size
    rows = {"attn_q": q_rows * (1 + spec.gated), "attn_k": kv_rows, "attn_v": kv_rows}
    q, k, v = _load_qkv(layer, spec, rows, kv_source)
    q, gate = _split_gate(q, spec) if spec.gated else (q, None)
    head_norms = None
    if spec.head_norms:
        q_norm = layer.norm("attn_q_norm", size)
        # A layer with a KV source computes no keys, so any norm can stand in for theirs.
        head_norms = q_norm, q_norm if kv_source else layer.norm("attn_k_norm", size)
    attention = Attention(
        *(q, k, v, size, spec.rope, spec.scale),
        bias=_load_qkv_bias(layer, rows) if spec.qkv_bias else None,
        head_norms=head_norms,
        window=spec.window,
        value_norm=Norm(np.ones(size, np.float32), layer.norm_epsilon) if spec.value_norm else None,
        gate=gate,
        sinks=layer.floats("attn_sinks.weight", spec.heads) if spec.sinks else None,
    )
    if spec.rotates_halves:
        attention = _with_adjacent_pairs(attention)
    if kv_source:
        attention = replace(attention, k=kv_source.k, v=kv_source.v, kv_source=kv_source)
    return attention


def _load_qkv(
    layer: Source, spec: AttentionSpec, rows: dict[str, int], kv_source: Attention | None
) -> list[Matrix]:
    if kv_source:
        layer.ignore("attn_k.", "attn_v.", "attn_k_norm.")
    if layer.has_tensor("attn_qkv.weight") or not (kv_source or spec.values_from_keys):
        return layer.matrices("attn_qkv", layer.width, **rows)
    q = layer.matrix("attn_q", rows["attn_q"], layer.width)
    if kv_source:
        return [q, kv_source.k, kv_source.v]
    k = layer.matrix("attn_k", rows["attn_k"], layer.width)
    return [q, k, replace(k, name=f"{k.name}[as V]")]


def _load_qkv_bias(layer: Source, rows: dict[str, int]) -> Floats:
    if layer.has_tensor("attn_qkv.bias"):
        return layer.floats("attn_qkv.bias", sum(rows.values()))
    return np.concatenate([layer.floats(f"{name}.bias", count) for name, count in rows.items()])


def _split_gate(both: Matrix, spec: AttentionSpec) -> tuple[Matrix, Matrix]:
    rows = np.arange(both.rows).reshape(spec.heads, 2, spec.head_size)
    gate = replace(both, name=f"{both.name}[gate]", order=rows[:, 1].ravel())
    return replace(both, order=rows[:, 0].ravel()), gate


def _with_adjacent_pairs(attention: Attention) -> Attention:
    """Reorders the elements of Q's and K's heads alike, which leaves every Q.K the same."""
    order = pair_halves(attention.heads + attention.kv_heads, attention.head_size, attention.rope)

    def reordered(matrix: Matrix) -> Matrix:
        own = order[: matrix.rows]
        return replace(matrix, order=own if matrix.order is None else matrix.order[own])

    bias, norms = attention.bias, attention.head_norms
    if bias is not None:
        bias = np.concatenate([bias[order], bias[len(order) :]])
    if norms is not None:
        q_norm, k_norm = (replace(n, gain=n.gain[order[: attention.head_size]]) for n in norms)
        norms = q_norm, k_norm
    q, k = reordered(attention.q), reordered(attention.k)
    return replace(attention, q=q, k=k, bias=bias, head_norms=norms)
