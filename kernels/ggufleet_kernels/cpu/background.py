"""Threads that run programs one after another, and never return to Python in between.

Those of a Pool take the GIL in turn at the start of every run. With 16 that can cost a millisecond,
and more while the worker's other threads are busy.
"""

import ctypes
import os
import struct
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cpu.native.compiler import address_of
from ggufleet_kernels.cpu.native.dispatch import JOB, RUN_FORMAT, take_runs
from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.pool import Call, Program, dispatching, from_libc, load


class _Run(NamedTuple):
    call: Call
    counters: NDArray[np.int64]
    left: NDArray[np.int64]  # how many threads are done with it


class Background:
    """Each thread reads its runs from a pipe of its own, and sleeps while that is empty."""

    def __init__(self, threads: int, instructions: InstructionSet) -> None:
        self._pipes: list[int] = []
        self._threads: list[threading.Thread] = []
        self._runs = deque[_Run]()  # that a thread may still read
        dispatch, _ = dispatching(np.zeros(0, JOB), threads)
        address = ctypes.c_void_p(address_of(dispatch.kernel, instructions))
        for _ in range(threads):
            reading, writing = os.pipe()
            call = Call(take_runs, pipe=reading, read=from_libc("read"), dispatch=address)
            serve = partial(_serve, load(call.kernel, instructions), call, reading)
            self._pipes.append(writing)
            self._threads.append(threading.Thread(target=serve, name="ggufleet-cpu", daemon=True))
            self._threads[-1].start()

    def start(self, program: Program, rows: int) -> None:
        """Runs the program once those that were started before are done."""
        while self._runs and self._runs[0].left[0] == len(self._threads):
            self._runs.popleft()
        call, counters = dispatching(program.table(rows), len(self._threads))
        left = np.zeros(1, np.int64)
        self._runs.append(_Run(call, counters, left))
        message = struct.pack(RUN_FORMAT, call.slots.ctypes.data, rows, left.ctypes.data)
        for pipe in self._pipes:
            os.write(pipe, message)

    def progress(self) -> int:
        """Returns a number that changes whenever a task is taken or done. Any thread may ask."""
        return sum(int(run.counters.sum()) for run in self._runs.copy())

    def close(self) -> None:
        """Waits for every run."""
        while self._pipes:
            os.close(self._pipes.pop())
        for thread in self._threads:
            thread.join()


def _serve(function: Callable[[int, int, int, int], None], call: Call, pipe: int) -> None:
    function(call.slots.ctypes.data, 0, 0, 0)
    os.close(pipe)
