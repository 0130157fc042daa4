"""BERT, which XLM-R's files also call themselves, and Nomic's BERT with RoPE and a gate."""

import math
from collections.abc import Callable

import numpy as np
from gguf import PoolingType

from ggufleet_kernels.pooling_ops import Embeddings, Pooler, RankHead, StreamNorm
from ggufleet_kernels.weights import Floats, Matrix, Rope
from ggufleet_worker.model.encoder import (
    POOLED_ROWS,
    Encoder,
    EncoderLayer,
    GatedHidden,
    GeluHidden,
    Projection,
)
from ggufleet_worker.model.families.common import list_encoder_layers
from ggufleet_worker.model.layers.attention import (
    load_attention_weights,
    read_attention,
    read_head_size,
)
from ggufleet_worker.model.rope import read_rope
from ggufleet_worker.model.source import Source

_NO_ROPE = Rope(np.empty(0, np.float32))


def load_bert(source: Source, table: Matrix, context: int, pooling: PoolingType) -> Encoder:
    def load_hidden(layer: Source, width: int) -> GeluHidden:
        up = layer.matrix("ffn_up", width, layer.width)
        return GeluHidden(up, layer.floats("ffn_up.bias", width))

    positions = source.floats("position_embd.weight", source.count("context_length"), source.width)
    embeddings = Embeddings(table, positions[:context], _load_segments(source))
    return _load(source, embeddings, context, pooling, _NO_ROPE, load_hidden)


def load_nomic_bert(source: Source, table: Matrix, context: int, pooling: PoolingType) -> Encoder:
    def load_hidden(layer: Source, width: int) -> GatedHidden:
        return GatedHidden(*(layer.matrix(n, width, layer.width) for n in ("ffn_gate", "ffn_up")))

    rope = read_rope(source, read_head_size(source), context)
    embeddings = Embeddings(table, segments=_load_segments(source))
    return _load(source, embeddings, context, pooling, rope, load_hidden)


def _load(
    source: Source,
    embeddings: Embeddings,
    context: int,
    pooling: PoolingType,
    rope: Rope,
    load_hidden: Callable[[Source, int], GeluHidden | GatedHidden],
) -> Encoder:
    def load_layer(layer: Source) -> EncoderLayer:
        spec = read_attention(layer, head_size, rope, rotates_halves=rope is not _NO_ROPE)
        attention = load_attention_weights(layer, spec)
        width = layer.count("feed_forward_length")
        return EncoderLayer(
            attention,
            _load_projection(layer, "attn_output", attention.q.rows, "attn_output_norm"),
            load_hidden(layer, width),
            _load_projection(layer, "ffn_down", width, "layer_output_norm"),
        )

    head_size = read_head_size(source)
    layers = tuple(map(load_layer, list_encoder_layers(source)))
    ranks = pooling == PoolingType.RANK
    pooler = Pooler("first", _load_head(source)) if ranks else Pooler(POOLED_ROWS[pooling])
    first_norm = _load_norm(source, "token_embd_norm")
    causal = bool(source.value("attention.causal", False))
    return Encoder(context, pooling, embeddings, first_norm, layers, pooler, causal)


def _load_segments(source: Source) -> Floats | None:
    """Both segments' embeddings. XLM-R has only one, which then serves for both."""
    if not source.has_tensor("token_types.weight"):
        return None
    count = _count_rows(source, "token_types.weight")
    return source.floats("token_types.weight", count, source.width)[[0, min(1, count - 1)]]


def _count_rows(source: Source, name: str) -> int:
    """llama-quantize, like older converters, writes a matrix of one row as a vector."""
    return math.prod(source.tensor(name).shape[:-1])


def _load_norm(source: Source, name: str) -> StreamNorm:
    gain, bias = (source.floats(f"{name}.{part}", source.width) for part in ("weight", "bias"))
    return StreamNorm(gain, bias, source.number("attention.layer_norm_epsilon"), in_place=True)


def _load_projection(layer: Source, name: str, columns: int, norm: str) -> Projection:
    biased = layer.layer(0).has_tensor(f"{name}.bias")
    bias = layer.floats(f"{name}.bias", layer.width) if biased else None
    return Projection(layer.matrix(name, layer.width, columns), bias, _load_norm(layer, norm))


def _load_head(source: Source) -> RankHead:
    width = source.width
    if (labels := _count_rows(source, "cls.output.weight")) > 1:
        raise source.error(f"it is a classifier with {labels} labels; a reranker has one")
    if not source.has_tensor("cls.weight"):
        raise source.error(
            "this reranker lacks its pooler (cls.weight), which llama.cpp's converter drops, so "
            "its scores would not be the model's; serve its own repository as hf:OWNER/REPO"
        )
    return RankHead(
        source.floats("cls.output.weight", width),
        float(source.floats("cls.output.bias", 1)[0]),
        source.floats("cls.weight", width, width),
        source.floats("cls.bias", width),
    )
