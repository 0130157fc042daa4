"""The memory that the kernels work in. The system lends each page when it is first written."""

import contextlib
import math
import mmap
import sys
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ggufleet.errors import DeviceError
from ggufleet_kernels.cpu.native.rows import Form, padded
from ggufleet_kernels.cpu.packing import packed_shape
from ggufleet_kernels.weights import Floats, Matrix

_PURPOSES = {
    "weights": "the weights",
    "kv_cache": "the KV cache",
    "recurrent_state": "the recurrent state",
    "workspace": "a step",
}


class Storage:
    """Allocates and counts memory. Workspace of one name and shape is shared by all layers.

    `rounding` is the form in which quantized weights get their inputs.
    """

    def __init__(self, rounding: Form = Form.BYTES) -> None:
        self.rounding = rounding
        self.sizes = {"weights": 0, "kv_cache": 0, "workspace": 0}
        self.weights: dict[Matrix, NDArray[np.uint8]] = {}
        self._workspace: dict[Hashable, NDArray[Any]] = {}
        self._kv_cache: NDArray[np.uint8] | None = None

    def reserve_weights(self, matrices: Iterable[Matrix]) -> None:
        """Makes room for the matrices end to end, so that even small ones are in huge pages."""
        shapes = {matrix: packed_shape(matrix) for matrix in matrices}
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        pieces = np.split(self.allocate("weights", int(ends[-1])), ends[:-1])
        for (matrix, shape), piece in zip(shapes.items(), pieces, strict=True):
            self.weights[matrix] = piece.reshape(shape)

    def kv_cache(self, size: int) -> NDArray[np.uint8]:
        """Returns the one cache that a model and its drafter share."""
        if self._kv_cache is None:
            self._kv_cache = self.allocate("kv_cache", size)
        return self._kv_cache

    def array(self, name: Hashable, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        if (name, shape) not in self._workspace:
            memory = self.allocate("workspace", math.prod(shape) * np.dtype(dtype).itemsize)
            self._workspace[name, shape] = memory.view(dtype).reshape(shape)
        return self._workspace[name, shape]

    def activations(self, name: str, rows: int, width: int) -> Floats:
        """Returns padded rows. Each width has its own array, so that its padding stays zero."""
        return self.array((name, width), np.float32, rows, padded(width))

    def allocate(self, purpose: str, size: int) -> NDArray[np.uint8]:
        """Returns `size` zero bytes that start on a page."""
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise out_of_memory(purpose) from None
        if purpose == "weights" and sys.platform == "linux":
            with contextlib.suppress(OSError):  # a kernel may be built without them
                memory.madvise(mmap.MADV_HUGEPAGE)
        self.sizes[purpose] = self.sizes.get(purpose, 0) + size
        return np.frombuffer(memory, np.uint8)


def out_of_memory(purpose: str) -> DeviceError:
    return DeviceError(
        f"the host ran out of memory for {_PURPOSES[purpose]}; "
        "free some, or lower --memory-fraction"
    )
