"""Gemma 3. Its norms multiply by `1 + weight`, and the file holds that sum."""

from dataclasses import replace

from ggufleet_worker.model.families.common import read_model_spec
from ggufleet_worker.model.layers.attention import is_windowed, read_attention, read_head_size
from ggufleet_worker.model.layers.dense import read_dense
from ggufleet_worker.model.layers.layer import LayerSpec
from ggufleet_worker.model.rope import plain_rope, read_rope
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import ModelSpec

_GLOBAL_EVERY = 6
_LAYERS_OF_27B = 62


def read_spec(source: Source, context: int) -> ModelSpec:
    head_size = read_head_size(source)
    rope = read_rope(source, head_size, context)
    window_rope = plain_rope(source.number("rope.freq_base_swa", 1e4), 2 * len(rope.frequencies))
    # The file does not record the attention's scale, and the largest model alone has another.
    is_27b = source.count("block_count") == _LAYERS_OF_27B

    def read_layer(layer: Source) -> LayerSpec:
        attention = read_attention(layer, head_size, rope, rotates_halves=True)
        scaled_by = source.width / attention.heads if is_27b else head_size
        scale = layer.number("attention.scale", scaled_by**-0.5)
        attention = replace(attention, scale=scale, head_norms=True)
        if is_windowed(layer, _GLOBAL_EVERY):
            window = layer.count("attention.sliding_window")
            attention = replace(attention, window=window, rope=window_rope)
        return LayerSpec(attention, read_dense(layer, "gelu"), post_norms=True)

    return replace(read_model_spec(source, read_layer), embedding_scale=source.width**0.5)
