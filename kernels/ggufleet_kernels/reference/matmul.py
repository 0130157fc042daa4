"""The reference's matmuls, in which a vector's result cannot depend on those beside it.

BLAS picks its order of summation from the shapes of a call, and some builds from its addresses
too. So each vector gets calls of its own, whose shapes follow from the weights alone and whose
operands start on a cache line.
"""

import math
from collections.abc import Iterable, Iterator

import gguf
import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.weights import Floats, Matrix

_LINE_FLOATS = 16
_TILE_FLOATS = 1 << 17  # a tile stays in cache while all of a step's vectors pass over it


def aligned(values: NDArray[np.floating]) -> Floats:
    """A float32 copy in which every run along the last axis starts on a cache line."""
    *runs, length = values.shape
    padded = (*runs, length + -length % _LINE_FLOATS)
    memory = np.empty(math.prod(padded) + _LINE_FLOATS, np.float32)
    skip = -(memory.ctypes.data // memory.itemsize) % _LINE_FLOATS
    copy = memory[skip : skip - _LINE_FLOATS].reshape(padded)[..., :length]
    copy[...] = values
    return copy


def decode_tiles(matrix: Matrix) -> Iterator[Floats]:
    """The matrix in float32, a few rows at a time."""
    height = max(_TILE_FLOATS // matrix.columns // _LINE_FLOATS, 1) * _LINE_FLOATS
    for first in range(0, matrix.rows, height):
        yield aligned(gguf.dequantize(matrix.read(slice(first, first + height)), matrix.type))


def multiply(tiles: Iterable[Floats], vectors: Floats) -> Floats:
    """[vector, matrix row] The matrix that `tiles` make up, times each of `vectors`."""
    # NumPy runs a stack of one-column matrices as one matrix-vector product each.
    columns = aligned(vectors)[:, :, None]
    return np.concatenate([(tile @ columns)[:, :, 0] for tile in tiles], axis=1)
