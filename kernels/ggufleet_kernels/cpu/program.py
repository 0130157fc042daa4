"""Kernels with their arguments, and the programs of them that threads are given."""

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cpu.native.compiler import address_of
from ggufleet_kernels.cpu.native.dispatch import JOB, counters_bytes, dispatch
from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.native.ir import F32, I64, POINTER, Type
from ggufleet_kernels.cpu.native.kernel import Kernel

Argument = NDArray[Any] | ctypes.c_void_p | int | float

# Calls through this type release the GIL.
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)


class Call:
    """A kernel and its arguments, which it keeps alive."""

    def __init__(
        self, function: Callable[..., None], *constants: Hashable, **arguments: Argument
    ) -> None:
        types, slots = zip(*map(_slot, arguments.values()), strict=True)
        self.kernel = Kernel(function, constants, tuple(zip(arguments, types, strict=True)))
        self.slots = np.frombuffer(b"".join(slots), np.int64)
        self._arguments = arguments


@dataclass(frozen=True)
class Job:
    """A job has one task, which makes the call, for each of `parts` parts of every `tile` rows."""

    call: Call
    parts: int = 1
    tile: int = 1


class Program:
    """Compiled phases. The jobs of a phase run together, once the phase before is done."""

    def __init__(self, phases: Sequence[Sequence[Job]], instructions: InstructionSet) -> None:
        self._jobs = [job for phase in phases for job in phase]
        self._table = np.zeros(len(self._jobs), JOB)
        self._table["function"] = [address_of(job.call.kernel, instructions) for job in self._jobs]
        self._table["arguments"] = [job.call.slots.ctypes.data for job in self._jobs]
        self._table["tile"] = [job.tile for job in self._jobs]
        self._parts = np.array([job.parts for job in self._jobs])
        self._table["phase_jobs"] = [len(phase) for phase in phases for _ in phase]
        self._last = 0, self._number_tasks(0)

    def table(self, rows: int) -> NDArray[np.void]:
        """Returns the JOB records for this many rows, which are as a rule those of the last run."""
        if rows != self._last[0]:
            self._last = rows, self._number_tasks(rows)
        return self._last[1]

    def _number_tasks(self, rows: int) -> NDArray[np.void]:
        table = self._table.copy()
        table["tiles"] = -(-rows // table["tile"])
        tasks = table["tiles"] * self._parts
        table["end"] = tasks.cumsum()
        table["first"] = table["end"] - tasks
        return table


def dispatching(table: NDArray[np.void], threads: int) -> tuple[Call, NDArray[np.int64]]:
    """Returns the call that each thread of one run makes, and that run's counters."""
    counters = np.zeros(counters_bytes(threads) // 8, np.int64)
    call = Call(
        dispatch,
        jobs=table,
        count=len(table),
        counters=counters,
        threads=threads,
        give_way=from_libc("sched_yield"),
    )
    return call, counters


@functools.cache
def from_libc(name: str) -> ctypes.c_void_p:
    """Returns a function's address. Kernels link to no library, so they take it as an argument."""
    return ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p)


def load(kernel: Kernel, instructions: InstructionSet) -> Callable[[int, int, int, int], None]:
    """Returns the kernel as a function of (its arguments' address, row, rows, part)."""
    return _Function(address_of(kernel, instructions))


def _slot(argument: Argument) -> tuple[Type, bytes]:
    if isinstance(argument, np.ndarray):
        return POINTER, struct.pack("P", argument.ctypes.data)
    if isinstance(argument, ctypes.c_void_p):
        return POINTER, bytes(argument)
    if isinstance(argument, float):
        return F32, struct.pack("f4x", argument)
    return I64, struct.pack("q", argument)
