"""OpenAI's gpt-oss: experts, attention sinks, biases, and a window on every other layer."""

from dataclasses import replace

from ggufleet_worker.model.families.common import read_model_spec
from ggufleet_worker.model.layers.attention import is_windowed, read_attention, read_head_size
from ggufleet_worker.model.layers.experts import read_experts
from ggufleet_worker.model.layers.layer import LayerSpec
from ggufleet_worker.model.rope import read_rope
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import ModelSpec

_GLOBAL_EVERY = 2


def read_spec(source: Source, context: int) -> ModelSpec:
    head_size = read_head_size(source)
    # The models were trained without rounding the ends of YaRN's ramp. Only newer files say so.
    rope = read_rope(source, head_size, context, yarn_truncate=False)

    def read_layer(layer: Source) -> LayerSpec:
        attention = read_attention(layer, head_size, rope, rotates_halves=True)
        attention = replace(attention, qkv_bias=True, output_bias=True, sinks=True)
        if is_windowed(layer, _GLOBAL_EVERY):
            attention = replace(attention, window=layer.count("attention.sliding_window"))
        experts = replace(read_experts(layer), activation="clamped_swiglu", biases=True)
        return LayerSpec(attention, experts, feed_forward_norm="post_attention_norm")

    return read_model_spec(source, read_layer)
