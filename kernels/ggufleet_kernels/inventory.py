"""Learns what a model is made of, by running its `forward` on operations that only take notes."""

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.weights import Activation, Attention, Matrix, Norm


class Inventory:
    """Ops that compute nothing."""

    def __init__(self) -> None:
        self.matrices: list[Matrix] = []  # in the order of use, so a tied one is there twice
        self.attentions: list[Attention] = []

    def embed(self, table: Matrix, next_norm: Norm, scale: float = 1.0) -> None:
        self.matrices.append(table)

    def qkv(self, x: None, attention: Attention) -> None:
        self.matrices += [attention.q, attention.k, attention.v]
        self.attentions.append(attention)

    def attend(self, q: None, attention: Attention) -> None:
        pass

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
    ) -> None:
        self.matrices.append(weight)

    def logits(
        self, x: None, weight: Matrix, usable: NDArray[np.bool_], scale: float = 1.0
    ) -> None:
        self.matrices.append(weight)
