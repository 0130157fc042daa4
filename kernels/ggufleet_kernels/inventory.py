"""Lists a model's weights, by running its `forward` on operations that compute nothing."""

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.crossing import Crossing
from ggufleet_kernels.weights import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Floats,
    LayerEmbeddings,
    Matrix,
    Norm,
    ParallelExperts,
)


class Inventory:
    """Ops that only list their arguments, in the order of use."""

    def __init__(self) -> None:
        self.matrices: list[Matrix] = []  # those that are multiplied by, experts' stacks included
        self.attentions: list[Attention] = []  # those with a KV cache of their own
        self.delta_nets: list[DeltaNet] = []
        self.mixtures: list[Experts] = []
        self.width = 0  # of the residual stream
        self.receives: Crossing | None = None  # in a later stage of a split model
        self._looked_up: dict[Matrix, None] = {}

    @property
    def tables(self) -> list[Matrix]:
        """The matrices that are only looked up. Tied embeddings are in `matrices` instead."""
        return [table for table in self._looked_up if table not in self.matrices]

    def embed(self, table: Matrix, next_norm: Norm, scale: float = 1.0) -> None:
        self._looked_up[table] = None
        self.width = table.columns

    def receive(self, crossing: Crossing) -> tuple[None, None]:
        self.receives, self.width = crossing, len(crossing.norm.gain)
        return None, None

    def send(self, crossing: Crossing, x: None, embeddings: None) -> None:
        pass

    def qkv(self, x: None, attention: Attention) -> None:
        self.matrices += attention.matrices
        if attention.kv_source is None:
            self.attentions.append(attention)

    def attend(self, q: None, attention: Attention) -> None:
        pass

    def delta_net(self, x: None, layer: DeltaNet) -> None:
        self.matrices += layer.matrices
        self.delta_nets.append(layer)

    def gate_up(self, x: None, gate: Matrix, up: Matrix, activation: Activation = "silu") -> None:
        self.matrices += [gate, up]

    def project(
        self,
        x: None,
        inputs: None,
        weight: Matrix,
        next_norm: Norm,
        scale: float = 1.0,
        post_norm: Norm | None = None,
        bias: Floats | None = None,
        output_scale: float = 1.0,
    ) -> None:
        self.matrices.append(weight)

    def experts(self, x: None, experts: Experts, next_norm: Norm, scale: float = 1.0) -> None:
        self.matrices += experts.matrices
        self.mixtures.append(experts)

    def parallel_experts(
        self,
        x: None,
        hidden: None,
        down: Matrix,
        block: ParallelExperts,
        next_norm: Norm,
        output_scale: float = 1.0,
    ) -> None:
        self.matrices.append(down)
        self.experts(x, block.experts, next_norm)

    def embed_layers(self, table: Matrix, scale: float, embeddings: LayerEmbeddings) -> None:
        self._looked_up |= dict.fromkeys([table, embeddings.table])
        self.matrices.append(embeddings.projection)

    def gate_embedding(self, x: None, gate: Matrix, embeddings: None, layer: int) -> None:
        self.matrices.append(gate)

    def logits(
        self,
        x: None,
        weight: Matrix,
        usable: NDArray[np.bool_],
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self.matrices.append(weight)
