"""The Holdings of the coordinator's bounds, in memory that its processes share.

Each front end writes only its own column, so no lock is needed and none can die holding one. Calls
that come at the very same moment may pass a bound by one for each front end.
"""

import ctypes
import mmap
import os
import zlib

_BUCKETS = 4096
"""Callers are hashed into these. Two in one bucket are both modest, or neither is."""

_ROWS = 1 + _BUCKETS
_MFD_CLOEXEC = 1
_CELL_BYTES = 8


class SharedHoldings:
    def __init__(self, cells: memoryview, columns: int, own: int) -> None:
        self._cells, self._columns, self._own = cells, columns, own

    def of(self, caller: str) -> int:
        start = self._row(caller)
        return sum(self._cells[start : start + self._columns])

    def total(self) -> int:
        return sum(self._cells[: self._columns])

    def add(self, caller: str, amount: int) -> None:
        self._cells[self._own] += amount
        self._cells[self._row(caller) + self._own] += amount

    def clear(self) -> int:
        """Give back all that a dead front end held, and return how much that was."""
        held = self._cells[self._own]
        for cell in range(self._own, len(self._cells), self._columns):
            self._cells[cell] = 0
        return held

    def _row(self, caller: str) -> int:
        return (1 + zlib.crc32(caller.encode()) % _BUCKETS) * self._columns


def create(front_ends: int) -> int:
    """Returns a descriptor of the memory."""
    # conda's Python has no os.memfd_create, and a container may have nowhere to write a file.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"ggufleet-holdings", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, 2 * _ROWS * front_ends * _CELL_BYTES)
    return descriptor


def attach(descriptor: int, front_ends: int, index: int) -> tuple[SharedHoldings, SharedHoldings]:
    """Returns one front end's view of the calls under way, and of the bytes that wait."""
    cells, half = memoryview(mmap.mmap(descriptor, 0)).cast("q"), _ROWS * front_ends
    return (
        SharedHoldings(cells[:half], front_ends, index),
        SharedHoldings(cells[half:], front_ends, index),
    )
