"""A layer: a mixer, which carries information between positions, then a feed-forward block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import Attention, Norm
from ggufleet_worker.model.layers.attention import AttentionBlock, AttentionSpec, load_attention
from ggufleet_worker.model.layers.block import Block, Update
from ggufleet_worker.model.layers.delta_net import DeltaNetSpec, load_delta_net
from ggufleet_worker.model.layers.dense import DenseSpec, load_dense
from ggufleet_worker.model.layers.experts import ExpertsBlock, ExpertsSpec, load_experts
from ggufleet_worker.model.layers.layer_embedding import EmbeddingBlock, load_embedding_block
from ggufleet_worker.model.layers.parallel_experts import ParallelExpertsSpec, load_parallel_experts
from ggufleet_worker.model.source import Source

MixerSpec = AttentionSpec | DeltaNetSpec
FeedForwardSpec = DenseSpec | ExpertsSpec | ParallelExpertsSpec


@dataclass(frozen=True)
class LayerSpec:
    """The defaults are Llama's."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    feed_forward_norm: str = "ffn_norm"  # what the file calls the norm of that block's input
    post_norms: bool = False  # over each block's result, before it joins the residual stream
    residual_scale: float = 1.0  # multiplies each block's result
    output_scale: float = 1.0  # multiplies the residual stream at the end of the layer


@dataclass(frozen=True, eq=False)
class Layer:
    mixer: Block
    feed_forward: Block
    embedding: EmbeddingBlock | None = None

    def forward(self, ops: Ops[T], x: T, embeddings: T | None, next_norm: Norm) -> T:
        """`embeddings` is the result of `embed_layers`, in a model that has per-layer ones."""
        x = self.mixer.forward(ops, x, self.feed_forward.norm)
        if self.embedding is None:
            return self.feed_forward.forward(ops, x, next_norm)
        x = self.feed_forward.forward(ops, x, self.embedding.norm)
        return self.embedding.forward(ops, x, cast(T, embeddings), next_norm)


def load_layer(
    layer: Source, spec: LayerSpec, earlier: Sequence[Layer], embedding_width: int
) -> Layer:
    def update(post_norm: str, output_scale: float = 1.0) -> Update:
        norm = layer.norm(post_norm) if spec.post_norms else None
        return Update(spec.residual_scale, norm, output_scale)

    mixer = _load_mixer(layer, spec.mixer, update("post_attention_norm"), earlier)
    feed_forward = _load_feed_forward(
        layer,
        spec.feed_forward,
        layer.norm(spec.feed_forward_norm),
        update("post_ffw_norm", 1.0 if embedding_width else spec.output_scale),
    )
    if not embedding_width:
        return Layer(mixer, feed_forward)
    embedding = load_embedding_block(layer, embedding_width, spec.output_scale)
    return Layer(mixer, feed_forward, embedding)


def _load_mixer(layer: Source, spec: MixerSpec, update: Update, earlier: Sequence[Layer]) -> Block:
    norm = layer.norm("attn_norm")
    match spec:
        case AttentionSpec():
            kv_source = None if spec.kv_layer is None else _attention_of(earlier[spec.kv_layer])
            return load_attention(layer, spec, norm, update, kv_source)
        case DeltaNetSpec():
            return load_delta_net(layer, spec, norm, update)


def _load_feed_forward(layer: Source, spec: FeedForwardSpec, norm: Norm, update: Update) -> Block:
    match spec:
        case DenseSpec():
            return load_dense(layer, spec, norm, update)
        case ExpertsSpec():
            assert not update.post_norm, "`experts` applies no norm to its result"
            assert update.output_scale == 1, "`experts` does not scale the residual stream"
            return ExpertsBlock(norm, load_experts(layer, spec), update)
        case ParallelExpertsSpec():
            return load_parallel_experts(layer, spec, norm, update)


def _attention_of(layer: Layer) -> Attention:
    assert isinstance(layer.mixer, AttentionBlock), "a family named a kv_layer with no attention"
    return layer.mixer.attention
