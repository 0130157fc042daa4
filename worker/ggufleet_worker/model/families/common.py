"""What every family reads alike: which layers there are, and the settings that none supports."""

from collections.abc import Callable

from ggufleet_worker.model.layers.dense import DenseSpec, read_dense
from ggufleet_worker.model.layers.experts import ExpertsSpec, read_experts
from ggufleet_worker.model.layers.layer import LayerSpec
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import ModelSpec

# Settings that change a model's arithmetic without adding a tensor that would be left over, or
# that deserve a plainer message: key -> (what it turns on, the values that leave that off).
_UNSUPPORTED: dict[str, tuple[str, tuple[float, ...]]] = {
    "pooling_type": ("an embedding model of this family", (0,)),
    "attn_logit_softcapping": ("soft-capping of attention", (0,)),
    "attention.causal": ("attention to later tokens", (True,)),
    "attention.max_alibi_bias": ("ALiBi", (0,)),
    "attention.clamp_kqv": ("clamping of Q, K and V", (0,)),
    "attention.temperature_scale": ("attention temperature", (0,)),
    "attention.rope_pattern": ("attention without RoPE", (True,)),
    "rope.scaling.yarn_log_multiplier": ("a variant of YaRN", (0,)),
    "rope.scaling.yarn_ext_factor": ("a variant of YaRN", (1,)),
    "expert_gating_func": ("routing to experts by another function than softmax", (0, 1, 3)),
    "expert_group_count": ("routing to groups of experts", (0, 1)),
    "expert_weights_scale": ("scaled weights of experts", (0, 1)),
}


def list_layers(source: Source) -> list[Source]:
    """Returns a view of each layer that `forward` runs.

    `block_count` also counts the blocks of multi-token prediction (MTP), which come last. They
    only draft tokens, so the model is whole without them.
    """
    blocks = source.count("block_count")
    drafting = source.optional_count("nextn_predict_layers")
    if drafting and (drafting >= blocks or not source.layer(0).has_tensor("attn_norm.weight")):
        raise source.error(
            "it holds only a model's multi-token prediction (MTP) block; "
            "give the model's own GGUF file"
        )
    layers = []
    for index in range(blocks - drafting):
        layer = source.layer(index)
        layer.tensor("attn_norm.weight")  # ends the loop early if block_count is absurd
        _check_supported(layer)
        layers.append(layer)
    source.ignore(*(f"blk.{index}." for index in range(blocks - drafting, blocks)))
    return layers


def list_encoder_layers(source: Source) -> list[Source]:
    """Returns a view of each layer of an embedding or reranking model."""
    layers = []
    for layer in map(source.layer, range(source.count("block_count"))):
        layer.tensor("attn_output.weight")  # ends the loop early if block_count is absurd
        _check_supported(layer, apart_from=("pooling_type", "attention.causal"))
        layers.append(layer)
    return layers


def _check_supported(layer: Source, apart_from: tuple[str, ...] = ()) -> None:
    for key, (feature, off) in _UNSUPPORTED.items():
        if key not in apart_from and layer.value(key, off[0]) not in off:
            raise layer.unsupported(key, feature)


def read_model_spec(source: Source, read_layer: Callable[[Source], LayerSpec]) -> ModelSpec:
    """Returns a spec of the layers that `read_layer` describes, with Llama's scales."""
    layers = tuple(map(read_layer, list_layers(source)))
    return ModelSpec(layers, logit_softcap=source.number("final_logit_softcapping", 0.0) or None)


def read_feed_forward(layer: Source) -> DenseSpec | ExpertsSpec:
    """Returns a mixture of experts if the file counts any, or else Llama's dense block."""
    return read_experts(layer) if layer.optional_count("expert_count") else read_dense(layer)


def read_window(layer: Source) -> int | None:
    return layer.optional_count("attention.sliding_window") or None
