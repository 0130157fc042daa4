"""Phi-3 and Phi-4."""

from dataclasses import replace

from ggufleet_worker.model.families.common import read_model_spec, read_window
from ggufleet_worker.model.layers.attention import read_attention, read_head_size
from ggufleet_worker.model.layers.dense import read_dense
from ggufleet_worker.model.layers.layer import LayerSpec
from ggufleet_worker.model.rope import read_rope
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import ModelSpec


def read_spec(source: Source, context: int) -> ModelSpec:
    head_size = read_head_size(source)
    rope = read_rope(source, head_size, context)

    def read_layer(layer: Source) -> LayerSpec:
        attention = read_attention(layer, head_size, rope, rotates_halves=True)
        attention = replace(attention, window=read_window(layer))
        return LayerSpec(attention, read_dense(layer, fused=True))

    return read_model_spec(source, read_layer)
