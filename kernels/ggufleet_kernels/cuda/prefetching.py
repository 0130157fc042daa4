"""Which weights a matmul of few rows brings into L2, and when. No choice changes a bit.

Memory would idle during attention, and from one matmul's last load to the next one's first. The
figures are the winners of a search on an H100, with Llama 3.1 8B in Q4_K_M.
"""

from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cuda.tiling import FEW_ROWS

MATRICES = 4  # that one launch of matmul.cu can multiply by
_CLOCKS_PER_US = 1900

Role = Literal["qkv", "output", "gate_up", "down", "other"]


class Moment(IntEnum):
    """In a block's life, as in src/prefetch.cuh."""

    STARTED = 0
    WAITED = 1  # for the kernel before
    LOADED = 2  # its last weights


class Burst(NamedTuple):
    """A stretch of a matmul's weights, in the order in which its blocks need them."""

    moment: Moment
    own: bool  # or else the next matmul's
    begin: float  # MB
    end: float
    rate: float = float("inf")  # TB/s. A long queue at memory would hold up other kernels' loads.
    delay: float = 0  # microseconds after the moment


class Weights(NamedTuple):
    """How a matmul's lie, and how they are cut."""

    matrices: tuple[tuple[int, int], ...]  # each one's panels, and the bytes in a chunk of a panel
    chunks: int
    splits: int


_FIRST_CHUNKS = Burst(Moment.LOADED, False, 0, 3.9)  # More would hold up this kernel's end.
_WITH_FEW_ROWS: dict[Role, tuple[Burst, ...]] = {
    "qkv": (_FIRST_CHUNKS, Burst(Moment.LOADED, False, 6.6, 8.4, 1.4)),
    "output": (
        _FIRST_CHUNKS,
        Burst(Moment.STARTED, False, 6.4, 13.7, 3.7, delay=3.4),  # once its own ring is full
        Burst(Moment.WAITED, False, 3.5, 5.8, 3.9),
    ),
    "gate_up": (_FIRST_CHUNKS, Burst(Moment.WAITED, True, 17.8, 25.2, 5.3)),
    "down": (_FIRST_CHUNKS, Burst(Moment.STARTED, True, 15.2, 21.6, 3.8, delay=0.3)),
}
_WITH_MORE_ROWS: dict[Role, tuple[Burst, ...]] = {
    "output": (
        Burst(Moment.STARTED, False, 0, 4.5, 2.4, delay=0.6),
        Burst(Moment.WAITED, False, 3.5, 5.8, 3.9, delay=0.6),
    ),
    "gate_up": (Burst(Moment.LOADED, False, 11.8, 13.6, 4.3),),
}


def bursts_of(role: Role, rows: int) -> tuple[Burst, ...]:
    return (_WITH_FEW_ROWS if rows <= FEW_ROWS else _WITH_MORE_ROWS).get(role, (_FIRST_CHUNKS,))


def starts_next_early(role: Role, rows: int) -> bool:
    """Whether the next kernel should fill its rings while the one before this is still ending."""
    return role == "down" and rows > FEW_ROWS


def pieces_of(
    bursts: tuple[Burst, ...], own: Weights, following: Weights | None, count: int
) -> NDArray[np.uint32]:
    """`count` of src/prefetch.cuh's Piece. Those that are not needed have no bytes."""
    found = []
    for burst in bursts:
        if (weights := own if burst.own else following) is None:
            continue
        matrix, piece, nbytes = _in_order(weights)
        at = (nbytes.cumsum() - nbytes) / 1e6
        due = (burst.delay + (at - burst.begin) / burst.rate) * _CLOCKS_PER_US
        when = due.astype(np.int64) * 4 + burst.moment
        pieces = np.column_stack((matrix + MATRICES * (not burst.own), piece, nbytes, when))
        found.append(pieces[(burst.begin <= at) & (at < burst.end)])
    return np.concatenate((*found, np.zeros((count, 4), np.int64)))[:count].astype(np.uint32)


def _in_order(weights: Weights) -> NDArray[np.int64]:
    """Each piece's matrix, its index there and its bytes: every block's first, and so on."""
    panels = np.array(
        [
            (matrix, panel * weights.chunks, nbytes)
            for matrix, (count, nbytes) in enumerate(weights.matrices)
            for panel in range(count)
        ]
    )
    bounds = np.arange(weights.splits + 1) * weights.chunks // weights.splits
    lengths = np.diff(bounds)
    shape = lengths.max(), len(panels), weights.splits
    depth, panel, split = np.indices(shape).reshape(3, -1)
    pieces: NDArray[np.int64] = panels[panel]
    pieces[:, 1] += bounds[split] + depth
    return pieces[depth < lengths[split]].T
