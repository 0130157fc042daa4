"""Per-layer embeddings, which Gemma 4's E models add at the end of each layer."""

from dataclasses import dataclass

import numpy as np

from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import LayerEmbeddings, Matrix, Norm
from ggufleet_worker.model.layers.block import Update
from ggufleet_worker.model.source import Source


@dataclass(frozen=True, eq=False)
class EmbeddingBlock:
    """Adds `output(gelu(gate(x)) * embedding)` to the residual stream."""

    norm: Norm  # all ones: the gate reads the stream as it is
    layer: int
    gate: Matrix
    output: Matrix
    update: Update

    def forward(self, ops: Ops[T], x: T, embeddings: T, next_norm: Norm) -> T:
        gated = ops.gate_embedding(x, self.gate, embeddings, self.layer)
        return self.update.project(ops, x, gated, self.output, next_norm)


def load_layer_embeddings(source: Source, tokens: int, layers: int, width: int) -> LayerEmbeddings:
    """Loads the table and the projection that make every layer's embedding, each `width` wide."""
    if not source.has_tensor("per_layer_token_embd.weight"):
        raise source.error(
            "it lacks its per-layer embeddings, per_layer_token_embd.weight; "
            "use a whole file, converted without --no-ple"
        )
    return LayerEmbeddings(
        table=source.matrix("per_layer_token_embd", tokens, layers * width),
        table_scale=width**0.5,
        projection=source.matrix("per_layer_model_proj", layers * width, source.width),
        projection_scale=source.width**-0.5,
        norm=source.norm("per_layer_proj_norm", width),
    )


def load_embedding_block(layer: Source, width: int, output_scale: float) -> EmbeddingBlock:
    return EmbeddingBlock(
        norm=Norm(np.ones(layer.width, np.float32), layer.norm_epsilon),
        layer=layer.index,
        gate=layer.matrix("inp_gate", width, layer.width),
        output=layer.matrix("proj", layer.width, width),
        update=Update(post_norm=layer.norm("post_norm"), output_scale=output_scale),
    )
