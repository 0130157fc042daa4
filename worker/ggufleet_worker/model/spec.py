"""What a family says about a model: its layers, and the scales at its two ends."""

from dataclasses import dataclass

from ggufleet_worker.model.layers.layer import LayerSpec


@dataclass(frozen=True)
class ModelSpec:
    """A decoder-only model. The defaults are Llama's."""

    layers: tuple[LayerSpec, ...]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    layer_embedding_width: int = 0  # of the embedding that each layer has of its own, if any
    mtp: LayerSpec | None = None  # of the multi-token prediction block that its files may carry
