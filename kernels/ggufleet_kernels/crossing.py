"""What passes from one stage of a split model to the next, and the operations that pass it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import LayerEmbeddings, Norm

NO_SCALE = -1.0

_TILE = 128


@dataclass(frozen=True, eq=False)
class Crossing:
    """The place between two layers where a model is cut."""

    norm: Norm  # that will read the residual stream
    embeddings: LayerEmbeddings | None

    @property
    def row(self) -> np.dtype[np.void]:
        """The record of each of a step's rows, as cuda/src/crossing.cuh has it too.

        `embeddings` has every layer's, end to end. `token` is the row's input, which penalties
        need. `scale` is that of cuda/src/activations.cuh, which a GPU needs if it is to round as
        the GPU before it would have. A CPU sends NO_SCALE.
        """
        embeddings = self.embeddings.projection.rows if self.embeddings else 0
        widths = {"stream": len(self.norm.gain), "embeddings": embeddings}
        padded = [(name, "<f4", (width + -width % _TILE,)) for name, width in widths.items()]
        return np.dtype([*padded, ("token", "<i4"), ("scale", "<f4"), ("unused", "<i4", (2,))])


class StageOps(Ops[T], Protocol[T]):
    """The operations that a run of a model's layers needs beside the model's."""

    def receive(self, crossing: Crossing) -> tuple[T, T | None]:
        """Takes the place of `embed`. Returns `x`, and the result of any `embed_layers`."""

    def send(self, crossing: Crossing, x: T, embeddings: T | None) -> None:
        """Takes the place of `logits`."""
