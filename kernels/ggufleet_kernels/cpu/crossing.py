"""The operations that join the CPU to the other stages of a split model."""

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cpu.inputs import PASS_ROWS
from ggufleet_kernels.cpu.native.rows import padded
from ggufleet_kernels.cpu.recorder import Recorder, Stream
from ggufleet_kernels.crossing import NO_SCALE, Crossing
from ggufleet_kernels.weights import Floats


class CrossingRecorder(Recorder):
    """StageOps. Whoever runs a pass calls `unpack` before it for `receive`, and `pack` after it
    for `send`. Each takes the pass's records of Crossing.row.
    """

    def receive(self, crossing: Crossing) -> tuple[Stream, Floats | None]:
        self.residual = self.layers.activations("residual", len(crossing.norm.gain))
        embeddings = None
        if crossing.embeddings:
            size = len(crossing.embeddings.norm.gain)
            shape = crossing.embeddings.projection.rows // size, PASS_ROWS, padded(size)
            embeddings = self._storage.array("layer embeddings", np.float32, *shape)
        self._note(crossing, embeddings)
        return Stream(self.residual, crossing.norm), embeddings

    def send(self, crossing: Crossing, x: Stream, embeddings: Floats | None) -> None:
        self._note(crossing, embeddings)

    def unpack(self, rows: NDArray[np.void]) -> None:
        for own, crossing in self._pairs(rows):
            own[...] = crossing

    def pack(self, rows: NDArray[np.void]) -> None:
        for own, crossing in self._pairs(rows):
            crossing[...] = own
        rows["token"], rows["scale"] = self.inputs.tokens[: len(rows)], NO_SCALE

    def _note(self, crossing: Crossing, embeddings: Floats | None) -> None:
        """Notes the values that cross, by their field, as [row, ...] and with no padding."""
        self._crossing = {"stream": self.residual[:, : len(crossing.norm.gain)]}
        if crossing.embeddings and embeddings is not None:
            size = len(crossing.embeddings.norm.gain)
            self._crossing["embeddings"] = embeddings[..., :size].swapaxes(0, 1)

    def _pairs(self, rows: NDArray[np.void]) -> list[tuple[Floats, Floats]]:
        """Returns each of those beside a view of its place in `rows`."""
        owns = {field: values[: len(rows)] for field, values in self._crossing.items()}
        return [(own, rows[f][:, : own[0].size].reshape(own.shape)) for f, own in owns.items()]
