"""How matmuls are cut into blocks. src/matmul.cu and src/schedule.cuh say what the terms mean.

Only `splits` affects results, and it ignores the batch. The choices and times are the winners on
an H100; another GPU's would differ in detail.
"""

import functools
from dataclasses import dataclass

from ggufleet_kernels.cuda.layout import CHUNK, TILE, ceil_div, round_up
from ggufleet_kernels.cuda.program import Target

_MOST_SPLITS = 8
_MOST_IDLE = 4  # multiprocessors, for the sake of fewer splits
_SHARED_STEP = 128  # bytes, in which shared memory is given out
FEW_ROWS = 16  # up to here latency matters most
_SOME_ROWS = 64  # and up to here memory is the bound, so the finest cut is the best
MOST_PREFETCHING_ROWS = 128

# A model of a matmul's time with more rows than that, in microseconds.
_CHUNK_TIME = {16: 0.34, 32: 0.42, 64: 0.5, 128: 0.66}  # by the tile's tokens
_BLOCK_TIME = 3.0  # to fill the ring
_TOKEN_TIME = 0.02  # in the epilogue
_HANDOVER_TIME = 2.0
_PARTIAL_BYTES_PER_US = 3e6  # written and read back

_LEAST_SAVING = 4  # chunks, for which handing a tile over is worth its time
_BAND_ROWS = 2048  # whose inputs the blocks of one wave share
_SHALLOWEST = 3  # stages in a persistent block's ring
_FLOAT_CHUNK_BYTES = 2 * CHUNK

WIDE = 256  # rows in the widest tile
_WIDE_TIME = 0.88  # for each row, against a tile of 128
_LONG_SPLIT = 16  # chunks, in which the finishers of src/matmul_wide.cu are done with a tile
_STORED_ROWS = 192  # of its totals, in shared memory


@dataclass(frozen=True)
class MatmulShape:
    tiles: int  # of 128 outputs
    chunks: int  # of 128 columns
    chunk_bytes: int  # of one row, in the widest of the matmul's weight types
    gated: bool
    fits_wide: bool = False  # whether src/matmul_wide.cu has the registers for it


@dataclass(frozen=True)
class MatmulTiling:
    splits: int
    blocks: int
    tokens: int
    wgmma: bool
    stages: int
    threads: int
    resident: int
    shared_bytes: int
    prefetches: int


@dataclass(frozen=True)
class PersistentTiling:
    kernel: str
    splits: int
    blocks: int  # in the whole grid
    cluster: int
    tokens: int
    band: int
    stages: int
    least_saving: int = _LEAST_SAVING


@functools.cache
def tile_matmul(
    shape: MatmulShape, rows: int, capacity: int, target: Target
) -> MatmulTiling | PersistentTiling:
    """The fastest way to take `rows` rows of a step, from buffers of `capacity` rows."""
    splits, one_each = _splits(shape, target)
    persistent = _persistent(shape, rows, capacity, splits, target)
    if rows <= _SOME_ROWS:
        # Two blocks to a multiprocessor do best, unless a few are left over for a second wave.
        if persistent and rows > FEW_ROWS and shape.tiles > 2 * target.multiprocessors:
            return persistent
        tokens, blocks = _narrowest(rows), splits
    else:
        widest = 128 if target.hopper else 64
        cuts = [(t, b) for t in _CHUNK_TIME if t <= widest for b in range(1, splits + 1)]
        tokens, blocks = min(cuts, key=lambda cut: _time(shape, rows, splits, cut, target))
        if persistent and (
            _persistent_time(shape, rows, persistent)
            <= _time(shape, rows, splits, (tokens, blocks), target)
        ):
            return persistent

    stage = CHUNK * 2 * tokens + TILE * shape.chunk_bytes
    fixed = _fixed_bytes(tokens)
    accumulators = tokens // 2 * (2 if blocks == 1 < splits else 1)
    few_registers = accumulators <= (32 if target.hopper else 16)
    can_pair = few_registers and 2 * stage + fixed <= target.shared_each(2)
    grid = shape.tiles * ceil_div(rows, tokens) * blocks
    each = ceil_div(grid, target.multiprocessors)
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
    if target.hopper and resident == 2:
        # With a little over half, a block shares its multiprocessor with one of the kernel before
        # or after, which claim a little under, but never with one of its own.
        room += _SHARED_STEP if one_each and each == 1 else -_SHARED_STEP
    # With few rows, a deeper ring's early loads hold up the end of the kernel before it.
    deepest = 16 if rows > FEW_ROWS else 3 if resident == 3 else 8 if one_each else 4
    stages = max(2, min((room - fixed) // stage, deepest, ceil_div(shape.chunks, blocks)))
    needed = max(stages * stage, tokens * (TILE + 4) * 4) + fixed
    # Claiming its whole share keeps more than `resident` from crowding a multiprocessor.
    claimed = 0 if FEW_ROWS < rows <= _SOME_ROWS and not one_each else room
    lanes = 32 * min(grid, target.multiprocessors)  # each can prefetch a piece
    return MatmulTiling(
        splits=splits,
        blocks=blocks,
        tokens=tokens,
        wgmma=target.hopper and tokens > FEW_ROWS,
        stages=stages,
        threads=320 if target.hopper and tokens < 128 else 384,
        resident=resident,
        shared_bytes=max(needed, claimed),
        prefetches=lanes if target.hopper and rows <= MOST_PREFETCHING_ROWS else 0,
    )


def _splits(shape: MatmulShape, target: Target) -> tuple[int, bool]:
    """How many there are, and whether they were halved to give each multiprocessor one block."""
    # Blocks that fill both places on every multiprocessor cannot be placed unevenly. A matmul
    # that nearly has one for each is left whole, with no split-K.
    places = target.multiprocessors * (2 if shape.tiles < 0.75 * target.multiprocessors else 1)
    splits = max(1, min(places // shape.tiles, shape.chunks // 2, _MOST_SPLITS))
    # Halving the most splits costs a step of one row 1%, and saves one of 128 rows 5%. Weights of
    # a byte or more need the rings of both places to keep memory busy.
    idle = target.multiprocessors - shape.tiles * splits // 2
    narrow = shape.chunk_bytes < CHUNK
    if target.hopper and narrow and splits == _MOST_SPLITS and 0 <= idle <= _MOST_IDLE:
        return splits // 2, True
    return splits, False


def _narrowest(rows: int) -> int:
    return max(8, 1 << (rows - 1).bit_length())


def _fixed_bytes(tokens: int) -> int:
    """Shared memory for row notes and barriers."""
    return 12 * tokens + 288


def _persistent(
    shape: MatmulShape, rows: int, capacity: int, splits: int, target: Target
) -> PersistentTiling | None:
    """The best tiles of a persistent kernel, if one can take these weights."""
    if not target.hopper or shape.chunk_bytes >= _FLOAT_CHUNK_BYTES or shape.chunks < _SHALLOWEST:
        return None
    narrow = _persistent_tiles(shape, min(_narrowest(rows), 128), splits, target)
    # Only src/matmul_wide.cu has room for both a split's sums and the total, and it cannot gate.
    long_splits = 1 < splits <= shape.chunks // _LONG_SPLIT
    can_widen = splits == 1 if shape.gated else shape.fits_wide and long_splits
    if not can_widen or rows <= 128 or round_up(rows, WIDE) > capacity:
        return narrow
    tilings = filter(None, (_persistent_tiles(shape, WIDE, splits, target), narrow))
    return min(tilings, key=lambda tiling: _persistent_time(shape, rows, tiling), default=None)


def _persistent_tiles(
    shape: MatmulShape, tokens: int, splits: int, target: Target
) -> PersistentTiling | None:
    """With as deep a ring as fits."""
    inputs, weights = CHUNK * 2 * tokens, TILE * shape.chunk_bytes
    if tokens == WIDE and not shape.gated:
        kernel, totals, stage, deepest = "matmul_wide", _STORED_ROWS, inputs // 2, _SHALLOWEST
        fixed = _fixed_bytes(tokens) + 2 * weights
    else:
        kernel, totals, stage = "matmul_persistent", 1 if shape.gated else tokens, inputs + weights
        fixed, deepest = _fixed_bytes(tokens), 8
    stages = min((target.shared_per_block - fixed - totals * (TILE + 4) * 4) // stage, deepest)
    if stages < _SHALLOWEST:
        return None
    cluster = 2 if tokens >= 128 else 1
    blocks = target.multiprocessors // cluster * cluster
    return PersistentTiling(kernel, splits, blocks, cluster, tokens, _BAND_ROWS // tokens, stages)


def _persistent_time(shape: MatmulShape, rows: int, tiling: PersistentTiling) -> float:
    items = ceil_div(rows, tiling.tokens) * round_up(shape.tiles, tiling.cluster)
    parts = tiling.splits if tiling.splits > 1 else shape.chunks
    shared_out = max(ceil_div(items * parts, tiling.blocks) / parts, 1) * shape.chunks
    chunks = min(ceil_div(items, tiling.blocks) * shape.chunks, shared_out + _LEAST_SAVING)
    chunk_time = (
        _CHUNK_TIME[128] * tiling.tokens / 128 * (_WIDE_TIME if tiling.tokens == WIDE else 1)
    )
    return _BLOCK_TIME + chunks * chunk_time + 128 * _TOKEN_TIME


def _time(
    shape: MatmulShape, rows: int, splits: int, cut: tuple[int, int], target: Target
) -> float:
    tokens, blocks = cut
    waves = ceil_div(shape.tiles * ceil_div(rows, tokens) * blocks, target.multiprocessors)
    chunks = ceil_div(splits, blocks) * shape.chunks / splits
    time = waves * (_BLOCK_TIME + chunks * _CHUNK_TIME[tokens] + tokens * _TOKEN_TIME)
    partial_bytes = rows * splits * shape.tiles * TILE * 4
    return time + (blocks > 1) * (_HANDOVER_TIME + partial_bytes / _PARTIAL_BYTES_PER_US)
