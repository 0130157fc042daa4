"""Qwen3.5 and its successors: hybrids of Gated DeltaNet and gated attention.

As for Qwen3-VL, `rope.dimension_sections` changes nothing for text.
"""

from dataclasses import replace

from ggufleet_worker.model.families.common import read_feed_forward, read_model_spec
from ggufleet_worker.model.layers.attention import AttentionSpec, read_attention, read_head_size
from ggufleet_worker.model.layers.delta_net import read_delta_net
from ggufleet_worker.model.layers.experts import ExpertsSpec
from ggufleet_worker.model.layers.layer import LayerSpec, MixerSpec
from ggufleet_worker.model.rope import read_rope
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import ModelSpec


def read_spec(source: Source, context: int) -> ModelSpec:
    head_size = read_head_size(source)
    rope = read_rope(source, head_size, context)

    def read_mixer(layer: Source) -> MixerSpec:
        if _is_recurrent(layer):
            return read_delta_net(layer)
        attention = read_attention(layer, head_size, rope, rotates_halves=True)
        return replace(attention, head_norms=True, gated=True)

    def read_layer(layer: Source) -> LayerSpec:
        feed_forward = read_feed_forward(layer)
        if isinstance(feed_forward, ExpertsSpec):
            feed_forward = replace(feed_forward, shared_gate=True)
        return LayerSpec(read_mixer(layer), feed_forward, feed_forward_norm="post_attention_norm")

    spec = read_model_spec(source, read_layer)
    # The MTP block is one more layer of attention, with the family's feed-forward block.
    attending = (layer for layer in spec.layers[::-1] if isinstance(layer.mixer, AttentionSpec))
    return replace(spec, mtp=next(attending, None))


def _is_recurrent(layer: Source) -> bool:
    by_interval = (layer.index + 1) % layer.count("full_attention_interval", 4) != 0
    return bool(layer.value("attention.recurrent_layers", by_interval))
