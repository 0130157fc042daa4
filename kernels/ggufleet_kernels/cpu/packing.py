"""Copies matrices out of their file into the panels that native/formats.py describes."""

import mmap

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cpu.native.formats import FORMATS, PANEL_ROWS
from ggufleet_kernels.weights import Matrix

_PIECE_BYTES = 1 << 20  # stays in the cache while each of its fields is copied


def packed_shape(matrix: Matrix) -> tuple[int, int, int]:
    """[panel, block, byte]"""
    format = FORMATS[matrix.type]
    panels, blocks = -(-matrix.rows // PANEL_ROWS), -(-matrix.columns // format.columns)
    return panels, blocks, PANEL_ROWS * format.size


def pack(matrix: Matrix, packed: NDArray[np.uint8]) -> None:
    """Fill `packed`. The file's pages are let go as they are read, so one copy is resident."""
    format = FORMATS[matrix.type]
    shorts = format.shorts
    fields = (
        (0, format.lone_bytes, "u1"),
        (format.lone_bytes, shorts.start, "u4"),
        (shorts.start, shorts.stop, "u2"),
        (shorts.stop, format.size, "u4"),
    )
    blocks = packed.shape[1]
    step = max(_PIECE_BYTES // packed[0].nbytes, 1)
    for first in range(0, len(packed), step):
        target = packed[first : first + step]
        piece = slice(first * PANEL_ROWS, (first + step) * PANEL_ROWS)
        rows = matrix.read(piece)
        missing = len(target) * PANEL_ROWS - len(rows), blocks * format.size - rows.shape[1]
        if any(missing):  # in every type, bytes of zero are weights of zero
            rows = np.pad(rows, [(0, count) for count in missing])
        source = rows.reshape(len(target), PANEL_ROWS, blocks, format.size)
        for start, end, item in fields:
            run = target[..., start * PANEL_ROWS : end * PANEL_ROWS].view(item)
            by_row = source[..., start:end].view(item).transpose(0, 2, 3, 1)
            run.reshape(by_row.shape)[...] = by_row
        _release(matrix.data[piece])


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
