"""Qwen3-Embedding and Qwen3-Reranker: a dense Qwen3 that is pooled after its last norm."""

from dataclasses import replace

from gguf import PoolingType

from ggufleet_kernels.pooling_ops import Embeddings, Pooler, RankHead, StreamNorm
from ggufleet_kernels.weights import Matrix
from ggufleet_worker.model.encoder import (
    POOLED_ROWS,
    Encoder,
    EncoderLayer,
    GatedHidden,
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


def load_qwen3(source: Source, table: Matrix, context: int, pooling: PoolingType) -> Encoder:
    head_size, width = read_head_size(source), source.width
    rope = read_rope(source, head_size, context)

    def load_layer(layer: Source, next_norm: StreamNorm) -> EncoderLayer:
        spec = read_attention(layer, head_size, rope, rotates_halves=True)
        attention = load_attention_weights(layer, replace(spec, head_norms=True))
        output = layer.matrix("attn_output", width, attention.q.rows)
        hidden = layer.count("feed_forward_length")
        return EncoderLayer(
            attention,
            Projection(output, None, _load_norm(layer, "ffn_norm")),
            GatedHidden(*(layer.matrix(name, hidden, width) for name in ("ffn_gate", "ffn_up"))),
            Projection(layer.matrix("ffn_down", width, hidden), None, next_norm),
        )

    views = list_encoder_layers(source)
    first_norm, *next_norms = (_load_norm(layer, "attn_norm") for layer in views)
    next_norms.append(_load_norm(source, "output_norm", in_place=True))
    layers = tuple(map(load_layer, views, next_norms))
    source.ignore("output.")
    if pooling == PoolingType.RANK:
        # Its relevance is the softmax's share for "yes", which is the sigmoid of the difference.
        yes, no = source.floats("cls.output.weight", 2, width)
        pooler = Pooler("last", RankHead(yes - no))
    else:
        pooler = Pooler(POOLED_ROWS[pooling])
    causal = bool(source.value("attention.causal", True))
    return Encoder(context, pooling, Embeddings(table), first_norm, layers, pooler, causal)


def _load_norm(source: Source, name: str, in_place: bool = False) -> StreamNorm:
    norm = source.norm(name)
    return StreamNorm(norm.gain, None, norm.epsilon, in_place)
