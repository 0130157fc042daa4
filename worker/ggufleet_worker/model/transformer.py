"""The one `forward` that every family and both back ends share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import LayerEmbeddings, Matrix, Norm
from ggufleet_worker.model.layers.layer import Layer
from ggufleet_worker.model.spec import ModelSpec


@dataclass(frozen=True, eq=False)
class Model:
    """A model's weights, checked against its spec. It holds no state of any sequence."""

    spec: ModelSpec
    context: int
    embedding: Matrix
    layer_embeddings: LayerEmbeddings | None
    layers: tuple[Layer, ...]
    output_norm: Norm
    output: Matrix
    usable: NDArray[np.bool_]  # [output row]

    def forward(self, ops: Ops[T]) -> T:
        spec, embeddings = self.spec, None
        if self.layer_embeddings:
            embeddings = ops.embed_layers(
                self.embedding, spec.embedding_scale, self.layer_embeddings
            )
        first_norm, *next_norms = *(layer.mixer.norm for layer in self.layers), self.output_norm
        x = ops.embed(self.embedding, first_norm, spec.embedding_scale)
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            x = layer.forward(ops, x, embeddings, next_norm)
        return ops.logits(x, self.output, self.usable, spec.logit_scale, spec.logit_softcap)
