"""How matmuls are cut into blocks. src/matmul.cu says what the terms mean.

Only `splits` affects results, and it ignores the batch. The choices and times are the winners on
an H100; another GPU's would differ in detail.
"""

import functools
from dataclasses import dataclass

from ggufleet_kernels.cuda.layout import CHUNK, TILE, ceil_div
from ggufleet_kernels.cuda.program import Target

_MOST_SPLITS = 8
FEW_ROWS = 16  # up to here latency matters most
_SOME_ROWS = 64  # and up to here memory is the bound, so the finest cut is the best

# A model of a matmul's time with more rows than that, in microseconds.
_CHUNK_TIME = {16: 0.34, 32: 0.42, 64: 0.5, 128: 0.66}  # by the tile's tokens
_BLOCK_TIME = 3.0  # to fill the ring
_TOKEN_TIME = 0.02  # in the epilogue
_COMBINE_TIME = 2.5
_PARTIAL_BYTES_PER_US = 3e6  # written and read back


@dataclass(frozen=True)
class MatmulShape:
    tiles: int  # of 128 outputs
    chunks: int  # of 128 columns
    chunk_bytes: int  # of one row, in the widest of the matmul's weight types


@dataclass(frozen=True)
class MatmulTiling:
    splits: int
    blocks: int
    combine: bool
    tokens: int
    wgmma: bool
    stages: int
    threads: int
    resident: int
    shared_bytes: int


@functools.cache
def tile_matmul(shape: MatmulShape, rows: int, target: Target) -> MatmulTiling:
    """The fastest way to take `rows` rows of a step."""
    # Blocks that fill both places on every multiprocessor cannot be placed unevenly. A matmul
    # that nearly has one for each is left whole, with no split-K.
    places = target.multiprocessors * (2 if shape.tiles < 0.75 * target.multiprocessors else 1)
    splits = max(1, min(places // shape.tiles, shape.chunks // 2, _MOST_SPLITS))
    if rows <= _SOME_ROWS:
        tokens, blocks = max(8, 1 << (rows - 1).bit_length()), splits
    else:
        widest = 128 if target.hopper else 64
        cuts = [(t, b) for t in _CHUNK_TIME if t <= widest for b in range(1, splits + 1)]
        tokens, blocks = min(cuts, key=lambda cut: _time(shape, rows, splits, cut, target))

    stage = CHUNK * 2 * tokens + TILE * shape.chunk_bytes
    fixed = 12 * tokens + 272  # row notes and barriers
    accumulators = tokens // 2 * (2 if blocks == 1 < splits else 1)
    few_registers = accumulators <= (32 if target.hopper else 16)
    can_pair = few_registers and 2 * stage + fixed <= target.shared_each(2)
    each = ceil_div(shape.tiles * ceil_div(rows, tokens) * blocks, target.multiprocessors)
    resident = 2 if can_pair and (rows <= _SOME_ROWS or each > 1) else 1
    # The few blocks of a second wave would be too few to keep memory busy.
    if (
        target.hopper
        and rows <= FEW_ROWS
        and each == 3
        and 3 * stage + fixed <= target.shared_each(3)
    ):
        resident = 3

    room = target.shared_each(resident)
    # With few rows, a deeper ring's early loads hold up the end of the kernel before it.
    deepest = 16 if rows > FEW_ROWS else 3 if resident == 3 else 4
    stages = max(2, min((room - fixed) // stage, deepest, ceil_div(shape.chunks, blocks)))
    needed = max(stages * stage, tokens * (TILE + 4) * 4) + fixed
    return MatmulTiling(
        splits=splits,
        blocks=blocks,
        combine=blocks > 1 and rows > FEW_ROWS,
        tokens=tokens,
        wgmma=target.hopper and tokens > FEW_ROWS,
        stages=stages,
        threads=320 if target.hopper and tokens < 128 else 384,
        resident=resident,
        # Claiming its whole share keeps more than `resident` from crowding a multiprocessor.
        shared_bytes=needed if FEW_ROWS < rows <= _SOME_ROWS else max(needed, room),
    )


def _time(
    shape: MatmulShape, rows: int, splits: int, cut: tuple[int, int], target: Target
) -> float:
    tokens, blocks = cut
    waves = ceil_div(shape.tiles * ceil_div(rows, tokens) * blocks, target.multiprocessors)
    chunks = ceil_div(splits, blocks) * shape.chunks / splits
    time = waves * (_BLOCK_TIME + chunks * _CHUNK_TIME[tokens] + tokens * _TOKEN_TIME)
    partial_bytes = rows * splits * shape.tiles * TILE * 4
    return time + (blocks > 1) * (_COMBINE_TIME + partial_bytes / _PARTIAL_BYTES_PER_US)
