"""The operations of an MTP block on a CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import STATE_RING
from ggufleet_kernels.cpu.builder import Matmul, Rows, pad
from ggufleet_kernels.cpu.inputs import PASS_ROWS
from ggufleet_kernels.cpu.native.pairs import store_normed
from ggufleet_kernels.cpu.program import Call, Job
from ggufleet_kernels.cpu.recorder import Recorder, Stream
from ggufleet_kernels.cpu.storage import Storage
from ggufleet_kernels.drafter import Pairing
from ggufleet_kernels.weights import Floats, Norm


class Lanes:
    """Moves hidden states between a pass's rows and their lanes, which is too little for kernels.

    Each method takes the lane and the position of every row of the pass.
    """

    def __init__(self, storage: Storage, count: int, width: int) -> None:
        self._kept = storage.array("hidden states", np.float32, 2 * count, STATE_RING, width)
        self.previous = storage.activations("previous hidden states", PASS_ROWS, width)
        """The `hidden` of each row, for `embed_pair`."""

    def recall(self, lanes: NDArray[np.int32], positions: NDArray[np.int32]) -> None:
        """Fills `previous` from the lanes alone."""
        kept = self._kept[lanes, (positions - 1) % STATE_RING]
        self.previous[: len(lanes), : kept.shape[1]] = kept * (positions > 0)[:, None]

    def keep(self, x: Stream, lanes: NDArray[np.int32], positions: NDArray[np.int32]) -> None:
        """Keeps `norm(x)`, and gives it to the next row of the run in `previous`."""
        width = len(x.norm.gain)
        rows = x.values[: len(lanes), :width]
        with np.errstate(all="ignore"):
            rms = np.sqrt((rows * rows).mean(axis=1, keepdims=True) + x.norm.epsilon)
            hidden = np.nan_to_num(rows / rms * x.norm.gain, posinf=0, neginf=0)
        self._kept[lanes, positions % STATE_RING] = hidden  # the last row for each place wins
        (continued,) = (lanes[1:] == lanes[:-1]).nonzero()
        self.previous[continued + 1, :width] = hidden[continued]


class DraftRecorder(Recorder):
    """DraftOps. After `logits`, `last_stream` is the residual stream that it read.

    If `embed_pair` has made `lanes`, whoever runs a pass must call their `recall` before it. Their
    `keep` stands for `keep_hidden`.
    """

    lanes: Lanes | None = None

    def logits(self, x: Stream, *arguments: Any, **options: Any) -> Floats:
        self.last_stream = x
        return super().logits(x, *arguments, **options)

    def embed_pair(self, pairing: Pairing, next_norm: Norm, x: Stream | None = None) -> Stream:
        layers, width = self.layers, pairing.table.columns
        self.lanes = Lanes(self._storage, self._shape.capacity.sequences, width)
        self.residual = self._look_up("residual", pairing.table, 1)
        pairs = layers.activations("pairs", 2 * width)

        def half(values: Floats, norm: Norm, out: Floats) -> Job:
            gain, epsilon = pad(norm.gain), float(norm.epsilon)
            return Job(Call(store_normed, width, x=values, gain=gain, epsilon=epsilon, out=out))

        layers.phase(
            half(self.residual, pairing.token_norm, pairs),
            half(self.lanes.previous, pairing.hidden_norm, pairs[:, width:]),
        )
        layers.matmul(Rows.plain(pairs), Matmul(pairing.projection, self.residual))
        return Stream(self.residual, next_norm)

    def keep_hidden(self, x: Stream) -> None:
        pass
