"""Llama, and the models that are converted as one: Mistral, Mixtral and SmolLM2."""

from dataclasses import replace

from ggufleet_worker.model.families.common import read_feed_forward, read_model_spec, read_window
from ggufleet_worker.model.layers.attention import read_attention, read_head_size
from ggufleet_worker.model.layers.layer import LayerSpec
from ggufleet_worker.model.rope import read_rope
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import ModelSpec


def read_spec(source: Source, context: int) -> ModelSpec:
    head_size = read_head_size(source)
    rope = read_rope(source, head_size, context)

    def read_layer(layer: Source) -> LayerSpec:
        attention = read_attention(layer, head_size, rope, rotates_halves=False)
        return LayerSpec(replace(attention, window=read_window(layer)), read_feed_forward(layer))

    return read_model_spec(source, read_layer)
