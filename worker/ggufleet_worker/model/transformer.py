"""The one `forward` that every family and both back ends share."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.ops import Ops
from ggufleet_kernels.weights import Attention, Matrix, Norm
from ggufleet_worker.model.spec import Spec

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Norm
    attention: Attention
    attention_output: Matrix
    post_attention_norm: Norm | None
    ffn_norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix
    post_ffn_norm: Norm | None


@dataclass(frozen=True, eq=False)
class Model:
    """A model's weights, checked against its spec. It holds nothing of any sequence."""

    spec: Spec
    context: int
    embedding: Matrix
    layers: tuple[Layer, ...]
    output_norm: Norm
    output: Matrix
    usable: NDArray[np.bool_]  # [output row]

    def forward(self, ops: Ops[T]) -> T:
        spec, scale = self.spec, self.spec.residual_scale
        first_norm, *next_norms = *(layer.attention_norm for layer in self.layers), self.output_norm
        x = ops.embed(self.embedding, first_norm, spec.embedding_scale)
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            mixed = ops.attend(ops.qkv(x, layer.attention), layer.attention)
            x = ops.project(
                x, mixed, layer.attention_output, layer.ffn_norm, scale, layer.post_attention_norm
            )
            hidden = ops.gate_up(x, layer.gate, layer.up, spec.activation)
            x = ops.project(x, hidden, layer.down, next_norm, scale, layer.post_ffn_norm)
        return ops.logits(x, self.output, self.usable, spec.logit_scale)
