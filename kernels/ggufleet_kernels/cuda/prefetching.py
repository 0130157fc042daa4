"""What a matmul of few rows brings into L2, and when. No choice changes a bit.

Memory would idle from one matmul's last load to the next one's first. With very few rows it would
idle during attention too. With more it bounds attention, and has time to spare during matmuls. The
figures are the winners of a search on an H100, with Llama 3.1 8B in Q4_K_M.
"""

from enum import Enum, IntEnum, auto
from math import ceil, inf
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cuda.tiling import FEW_ROWS, MOST_PREFETCHING_ROWS

MATRICES = 4  # that one launch of matmul.cu can multiply by
_CLOCKS_PER_US = 1900
_PAGES_APART = 4  # of the keys that are prefetched

Role = Literal["qkv", "output", "gate_up", "down", "other"]


class Moment(IntEnum):
    """In a block's life, as in src/prefetch.cuh."""

    STARTED = 0
    WAITED = 1  # for the kernel before
    LOADED = 2  # its last weights


class Source(Enum):
    OWN = auto()  # weights
    NEXT = auto()  # matmul's weights
    KEYS = auto()  # and values, that the attention between the two reads


class Burst(NamedTuple):
    """A stretch of a source. Weights come in the order in which their blocks need them."""

    moment: Moment
    source: Source
    begin: float  # MB
    end: float
    rate: float  # TB/s. A long queue at memory would hold up other kernels' loads.
    delay: float = 0  # microseconds after the moment


class Weights(NamedTuple):
    """How a matmul's lie, and how they are cut."""

    matrices: tuple[tuple[int, int], ...]  # each one's panels, and the bytes in a chunk of a panel
    chunks: int
    blocks: int  # that share a tile


class Keys(NamedTuple):
    """What a decoding step's attention reads."""

    heads: int  # the most rows times the KV heads
    nbytes: int  # of a head's keys and values in a page


class Habit(NamedTuple):
    """What a matmul does for memory's sake."""

    bursts: tuple[Burst, ...] = ()
    starts_next_early: bool = False  # so that it fills its rings while the kernel before this ends


_STARTED, _WAITED, _LOADED = Moment
_OWN, _NEXT, _KEYS = Source
_FIRST_CHUNKS = Habit((Burst(_LOADED, _NEXT, 0, 3.9, inf),))  # More would hold up this one's end.

# By the most rows in a step.
_HABITS: dict[int, dict[Role, Habit]] = {
    FEW_ROWS: {
        "qkv": Habit((Burst(_LOADED, _NEXT, 0.1, 4.2, 15.8, 0.5),)),
        "output": Habit(
            (Burst(_LOADED, _NEXT, 6.9, 11.0, 19.8), Burst(_STARTED, _NEXT, 13.5, 20.9, 15.0, 3.9)),
            starts_next_early=True,
        ),
        "gate_up": Habit(
            (Burst(_WAITED, _OWN, 33.1, 36.4, 5.9), Burst(_LOADED, _NEXT, 0.8, 3.3, 19.9))
        ),
        "down": Habit(
            (
                Burst(_LOADED, _NEXT, 0.7, 2.8, 20.0, 0.1),
                Burst(_STARTED, _OWN, 15.5, 21.3, 10.0),
                Burst(_WAITED, _NEXT, 18.5, 20.9, 3.3, 7.8),
            )
        ),
        "other": _FIRST_CHUNKS,
    },
    32: {
        "qkv": Habit((Burst(_WAITED, _KEYS, 1.7, 9.0, 7.0, 0.8),)),
        "output": Habit((Burst(_STARTED, _NEXT, 0.5, 4.8, 9.6, 0.3),)),
        "gate_up": Habit((Burst(_STARTED, _OWN, 17.5, 24.2, 6.7, 0.8),)),
        "down": Habit(
            (
                Burst(_STARTED, _OWN, 16.3, 17.6, 5.3, 1.5),
                Burst(_LOADED, _NEXT, 8.8, 9.4, 9.7, 0.4),
            ),
            starts_next_early=True,
        ),
        "other": _FIRST_CHUNKS,
    },
    64: {
        "qkv": Habit((Burst(_WAITED, _KEYS, 3.9, 19.5, 2.9),)),
        "output": Habit((Burst(_STARTED, _OWN, 6.7, 11.1, 1.6, 0.5),)),
        "gate_up": Habit(
            (Burst(_STARTED, _NEXT, 0.6, 9.5, 3.0, 0.5), Burst(_STARTED, _OWN, 9.5, 12.1, 4.9))
        ),
        "down": Habit((Burst(_LOADED, _NEXT, 10.3, 14.1, 3.6, 0.5),), starts_next_early=True),
        "other": _FIRST_CHUNKS,
    },
    MOST_PREFETCHING_ROWS: {
        "qkv": Habit((Burst(_WAITED, _KEYS, 0.3, 16.3, 2.3, 1.2),)),
        "down": Habit((Burst(_LOADED, _NEXT, 4.1, 7.9, 1.6, 0.2),)),
    },
}


def habit_of(role: Role, rows: int) -> Habit:
    return next((own for most, own in _HABITS.items() if rows <= most), {}).get(role, Habit())


def pieces_of(
    bursts: tuple[Burst, ...],
    own: Weights,
    following: Weights | None,
    keys: Keys | None,
    count: int,
) -> NDArray[np.uint32]:
    """`count` of src/prefetch.cuh's Piece. Those that are not needed have no bytes."""
    found = []
    for burst in bursts:
        if burst.source is Source.KEYS and keys:
            matrix, piece, nbytes = _spread_out(keys, burst.end)
        elif burst.source is Source.NEXT and following:
            matrix, piece, nbytes = _in_order(following)
            matrix = matrix + MATRICES
        elif burst.source is Source.OWN:
            matrix, piece, nbytes = _in_order(own)
        else:
            continue
        at = (nbytes.cumsum() - nbytes) / 1e6
        due = (burst.delay + (at - burst.begin) / burst.rate) * _CLOCKS_PER_US
        when = due.astype(np.int64) * 4 + burst.moment
        pieces = np.column_stack((matrix, piece, nbytes, when))
        found.append(pieces[(burst.begin <= at) & (at < burst.end)])
    return np.concatenate((*found, np.zeros((count, 4), np.int64)))[:count].astype(np.uint32)


def _spread_out(keys: Keys, megabytes: float) -> NDArray[np.int64]:
    """As `_in_order`. Pages are skipped, so that attention keeps memory busy from its start."""
    depth, head = np.divmod(np.arange(ceil(megabytes * 1e6 / keys.nbytes)), keys.heads)
    pieces = np.broadcast_arrays(2 * MATRICES, (depth * _PAGES_APART) << 16 | head, keys.nbytes)
    return np.array(pieces)


def _in_order(weights: Weights) -> NDArray[np.int64]:
    """Each piece's matrix, its index there and its bytes: every block's first, and so on."""
    panels = np.array(
        [
            (matrix, panel * weights.chunks, nbytes)
            for matrix, (count, nbytes) in enumerate(weights.matrices)
            for panel in range(count)
        ]
    )
    bounds = np.arange(weights.blocks + 1) * weights.chunks // weights.blocks
    lengths = np.diff(bounds)
    shape = lengths.max(), len(panels), weights.blocks
    depth, panel, block = np.indices(shape).reshape(3, -1)
    pieces: NDArray[np.int64] = panels[panel]
    pieces[:, 1] += bounds[block] + depth
    return pieces[depth < lengths[block]].T
