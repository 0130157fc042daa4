"""Moves weights from the mapped file to the device, and repacks them there."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import cycle, pairwise, starmap

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cuda.gpu import Gpu
from ggufleet_kernels.cuda.layout import CHUNK, PANEL_ROWS, TILE, ceil_div, chunk_bytes, round_up
from ggufleet_kernels.cuda.program import Buffer
from ggufleet_kernels.cuda.recorder import repack_kernel
from ggufleet_kernels.weights import Matrix

_STAGE_BYTES = 64 << 20


def upload_weights(gpu: Gpu, buffers: Sequence[Buffer]) -> None:
    """Gives every buffer its address and its contents."""
    gpu.allocate_together(buffers, "weights")
    for buffer in buffers:
        if isinstance(buffer.source, np.ndarray):
            gpu.write(buffer.address, buffer.source)
        elif callable(buffer.source):  # This is not pinned, so it need not outlive the call.
            values = buffer.source().ravel()
            gpu.write(buffer.address, np.pad(values, (0, buffer.nbytes // 4 - len(values))))

    pieces = [piece for buffer in buffers for piece in _pieces(buffer)]
    stage_bytes = max(matrix.nbytes for matrix, _ in pieces)
    landing = gpu.allocate(stage_bytes, "staging for the upload")
    # While the device takes one stage, several threads fill the other: one would be bound by
    # page faults on the file.
    stages = [(gpu.pinned(stage_bytes, np.uint8), gpu.event()) for _ in range(2)]
    threads = min(8, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        for (matrix, address), (stage, taken) in zip(pieces, cycle(stages), strict=False):
            taken.synchronize()
            staged = stage[: matrix.nbytes].reshape(matrix.rows, -1)
            shares = pairwise(np.linspace(0, matrix.rows, threads + 1, dtype=int))
            list(pool.map(partial(_copy_rows, matrix, staged), starmap(slice, shares)))
            gpu.write(landing, staged)
            taken.record(gpu.stream)
            grid = ceil_div(matrix.columns, CHUNK), round_up(matrix.rows, TILE) // PANEL_ROWS, 1
            arguments = address, landing, matrix.rows, matrix.columns
            gpu.call(repack_kernel(matrix), grid, 128, arguments)
    gpu.stream.synchronize()
    gpu.release(landing)


def _pieces(buffer: Buffer) -> Iterator[tuple[Matrix, int]]:
    """A matrix as runs of whole tiles that fit a stage, each with the address that it goes to."""
    if not isinstance(matrix := buffer.source, Matrix):
        return
    if padding := -(matrix.rows // matrix.stack) % PANEL_ROWS * (matrix.stack > 1):
        stacked = matrix.read(slice(None)).reshape(matrix.stack, -1, matrix.data.shape[1])
        padded = np.pad(stacked, ((0, 0), (0, padding), (0, 0)))  # zero bytes are zero weights
        matrix = replace(matrix, data=padded.reshape(-1, padded.shape[2]), order=None)
    height = max(1, _STAGE_BYTES // (TILE * matrix.data.shape[1])) * TILE
    row_bytes = ceil_div(matrix.columns, CHUNK) * chunk_bytes(matrix)
    for top in range(0, matrix.rows, height):
        if matrix.order is None:
            piece = replace(matrix, data=matrix.data[top : top + height])
        else:
            piece = replace(matrix, order=matrix.order[top : top + height])
        yield piece, buffer.address + top * row_bytes


def _copy_rows(matrix: Matrix, out: NDArray[np.uint8], rows: slice) -> None:
    out[rows] = matrix.read(rows)
