"""Granite 3, dense or with experts: a Llama with scaled embeddings, residuals and logits."""

from dataclasses import replace

from ggufleet_worker.model.families import llama
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import ModelSpec


def read_spec(source: Source, context: int) -> ModelSpec:
    if not source.value("rope.scaling.finetuned", True):  # Granite's way of turning RoPE off
        raise source.unsupported("rope.scaling.finetuned", "attention without RoPE")
    spec = llama.read_spec(source, context)
    residual_scale = source.number("residual_scale", 1.0)
    return replace(
        spec,
        layers=tuple(replace(layer, residual_scale=residual_scale) for layer in spec.layers),
        embedding_scale=source.number("embedding_scale", 1.0),
        logit_scale=1 / source.number("logit_scale"),
    )
