"""Moves weights from the mapped file to the device, and repacks them there."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np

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

    pieces = [piece for buffer in buffers for piece in _pieces(buffer)]
    stage_bytes = max(matrix.data.nbytes for matrix, _ in pieces)
    landing = gpu.allocate(stage_bytes, "staging for the upload")
    # While the device takes one stage, several threads fill the other: one would be bound by
    # page faults on the file.
    stages = [(gpu.pinned(stage_bytes, np.uint8), gpu.event()) for _ in range(2)]
    threads = min(8, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        for (matrix, address), (stage, taken) in zip(pieces, cycle(stages), strict=False):
            taken.synchronize()
            staged = stage[: matrix.data.nbytes].reshape(matrix.data.shape)
            list(
                pool.map(
                    np.copyto, np.array_split(staged, threads), np.array_split(matrix.data, threads)
                )
            )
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
    height = max(1, _STAGE_BYTES // (TILE * matrix.data.shape[1])) * TILE
    row_bytes = ceil_div(matrix.columns, CHUNK) * chunk_bytes(matrix)
    for top in range(0, matrix.rows, height):
        piece = Matrix(
            matrix.name, matrix.type, matrix.columns, matrix.read(slice(top, top + height))
        )
        yield piece, buffer.address + top * row_bytes
