"""Gemma 4: dense, with experts, and the E models with per-layer embeddings and shared KV.

Its windowed and global layers differ in the size of a head and in the number of KV heads.
"""

from dataclasses import replace

from ggufleet_worker.model.families.common import list_layers, read_model_spec
from ggufleet_worker.model.layers.attention import (
    AttentionSpec,
    is_windowed,
    read_attention,
    read_head_size,
)
from ggufleet_worker.model.layers.dense import read_dense
from ggufleet_worker.model.layers.experts import read_experts
from ggufleet_worker.model.layers.layer import FeedForwardSpec, LayerSpec
from ggufleet_worker.model.layers.parallel_experts import ParallelExpertsSpec
from ggufleet_worker.model.rope import plain_rope, read_rope, read_rotated_size
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import ModelSpec

_GLOBAL_EVERY = 6


def read_spec(source: Source, context: int) -> ModelSpec:
    global_size, window_size = read_head_size(source), read_head_size(source, "_swa")
    global_rope = read_rope(source, global_size, context)
    window_rope = plain_rope(
        source.number("rope.freq_base_swa", 1e4),
        read_rotated_size(source, window_size, "rope.dimension_count_swa"),
    )
    caching_layers = len(list_layers(source)) - source.optional_count("attention.shared_kv_layers")
    last_caching: dict[int | None, tuple[int, AttentionSpec]] = {}  # by window

    def read_mixer(layer: Source) -> AttentionSpec:
        if is_windowed(layer, _GLOBAL_EVERY):
            spec = read_attention(layer, window_size, window_rope, rotates_halves=True)
            spec = replace(spec, window=layer.count("attention.sliding_window"))
        else:
            spec = read_attention(layer, global_size, global_rope, rotates_halves=True)
            spec = replace(spec, values_from_keys=not layer.has_tensor("attn_v.weight"))
        spec = replace(spec, scale=1.0, head_norms=True, value_norm=True)
        if layer.index < caching_layers:
            last_caching[spec.window] = layer.index, spec
            return spec
        index, shared = last_caching.get(spec.window, (None, None))
        if shared is None or shared.kv_heads != spec.kv_heads:
            raise layer.error(
                f"layer {layer.index} shares a KV cache, but no earlier layer of its kind has one; "
                "convert the model again"
            )
        return replace(spec, kv_layer=index)

    def read_layer(layer: Source) -> LayerSpec:
        scale = 1.0
        if layer.has_tensor("layer_output_scale.weight"):
            scale = layer.floats("layer_output_scale.weight", 1).item()
        feed_forward = _read_feed_forward(layer)
        return LayerSpec(read_mixer(layer), feed_forward, post_norms=True, output_scale=scale)

    return replace(
        read_model_spec(source, read_layer),
        embedding_scale=source.width**0.5,
        layer_embedding_width=source.optional_count("embedding_length_per_layer_input"),
    )


def _read_feed_forward(layer: Source) -> FeedForwardSpec:
    dense = read_dense(layer, "gelu")
    if not layer.has_tensor("ffn_gate_inp.weight"):
        return dense
    return ParallelExpertsSpec(dense, replace(read_experts(layer), activation="gelu", scales=True))
