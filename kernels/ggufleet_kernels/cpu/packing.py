"""Copies matrices out of their file into the panels that native/formats.py describes."""

import math
import mmap
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cpu.native.formats import FORMATS, PANEL_ROWS, Format
from ggufleet_kernels.weights import Matrix

_PIECE_BYTES = 1 << 20  # stays in the cache while each of its fields is copied


def packed_shape(matrix: Matrix) -> tuple[int, int, int]:
    """Returns the sizes of [panel, block, byte]. Each expert of a stack starts a new panel."""
    format = FORMATS[matrix.type]
    panels = -(-matrix.rows // matrix.stack // PANEL_ROWS) * matrix.stack
    return panels, -(-matrix.columns // format.columns), PANEL_ROWS * format.size


def packed_bytes(matrix: Matrix) -> int:
    return math.prod(packed_shape(matrix))


def pack_all(weights: Mapping[Matrix, NDArray[np.uint8]], threads: int) -> None:
    with ThreadPoolExecutor(threads, "ggufleet-packer") as packers:
        list(packers.map(pack, weights, weights.values()))


def pack(matrix: Matrix, packed: NDArray[np.uint8]) -> None:
    """Fills `packed`. The file's pages are unmapped as they are read, so one copy is resident."""
    height, step = matrix.rows // matrix.stack, max(_PIECE_BYTES // packed[0].nbytes, 1)
    for expert, panels in enumerate(np.split(packed, matrix.stack)):
        for first in range(0, len(panels), step):
            start = expert * height + first * PANEL_ROWS
            piece = slice(start, min(start + step * PANEL_ROWS, (expert + 1) * height))
            _interleave(matrix.read(piece), FORMATS[matrix.type], panels[first : first + step])
            if matrix.order is not None:
                piece = slice(matrix.order[piece].min(), matrix.order[piece].max() + 1)
            _release(matrix.data[piece])


def _interleave(rows: NDArray[np.uint8], format: Format, panels: NDArray[np.uint8]) -> None:
    shorts, blocks = format.shorts, panels.shape[1]
    fields = (
        (0, format.lone_bytes, "u1"),
        (format.lone_bytes, shorts.start, "u4"),
        (shorts.start, shorts.stop, "u2"),
        (shorts.stop, format.size, "u4"),
    )
    missing = len(panels) * PANEL_ROWS - len(rows), blocks * format.size - rows.shape[1]
    if any(missing):  # in every type, bytes of zero are weights of zero
        rows = np.pad(rows, [(0, count) for count in missing])
    source = rows.reshape(len(panels), PANEL_ROWS, blocks, format.size)
    for start, end, item in fields:
        run = panels[..., start * PANEL_ROWS : end * PANEL_ROWS].view(item)
        by_row = source[..., start:end].view(item).transpose(0, 2, 3, 1)
        run.reshape(by_row.shape)[...] = by_row


def _release(data: NDArray[np.uint8]) -> None:
    """If `data` is part of a mapped file, unmap its pages until they are next read."""
    whole = data
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    view = whole.base
    if isinstance(view, memoryview) and view.readonly and isinstance(view.obj, mmap.mmap):
        start = data.ctypes.data - whole.ctypes.data
        # Reading a page maps those around it too.
        first = max(start - (2 << 20), 0) // mmap.PAGESIZE * mmap.PAGESIZE
        view.obj.madvise(mmap.MADV_DONTNEED, first, start + data.nbytes - first)
