"""Threads that run programs one after another, and never return to Python in between.

Python's would take the GIL in turn at the start and the end of every run. With 16 that can cost a
millisecond, and more while the worker's other threads are busy.
"""

import ctypes
import threading
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cpu.native.compiler import address_of
from ggufleet_kernels.cpu.native.dispatch import JOB
from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.native.run_queue import LEFT, new_run, post_run, take_runs
from ggufleet_kernels.cpu.program import Argument, Call, Program, dispatching, from_libc, load

_PTHREAD_WORDS = 16  # more than a mutex or a condition takes in any C library


class _Run(NamedTuple):
    record: NDArray[np.int64]
    counters: NDArray[np.int64]
    call: Call | None  # whose arguments the record points to


class Background:
    """Every thread takes every run, and sleeps while there is none."""

    def __init__(self, threads: int, instructions: InstructionSet) -> None:
        mutex, condition = np.zeros((2, _PTHREAD_WORDS), np.int64)
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(mutex.ctypes, None)
        libc.pthread_cond_init(condition.ctypes, None)
        guard: dict[str, Argument] = {
            "mutex": mutex,
            "condition": condition,
            "lock": from_libc("pthread_mutex_lock"),
            "unlock": from_libc("pthread_mutex_unlock"),
        }
        dispatch, counters = dispatching(np.zeros(0, JOB), threads)
        first = new_run(0, 0)
        self._runs = deque([_Run(first, counters, None)])  # that a thread may still read
        self._ends = np.array([first.ctypes.data, 0])
        wake = from_libc("pthread_cond_broadcast")
        self._posting = Call(post_run, ends=self._ends, wake=wake, **guard)
        self._post_run = load(self._posting.kernel, instructions)
        self._taking = Call(
            take_runs,
            first=first,
            wait=from_libc("pthread_cond_wait"),
            dispatch=ctypes.c_void_p(address_of(dispatch.kernel, instructions)),
            **guard,
        )
        self._take_runs = load(self._taking.kernel, instructions)
        self._threads = [
            threading.Thread(target=self._serve, name="ggufleet-cpu", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def start(self, program: Program, rows: int) -> None:
        """Runs the program once those that were started before are done."""
        self.post(*dispatching(program.table(rows), len(self._threads)), rows)

    def post(self, call: Call, counters: NDArray[np.int64], rows: int) -> None:
        """The same for what `dispatching` returned, in which other threads may take part."""
        self._append(_Run(new_run(call.slots.ctypes.data, rows), counters, call))

    def progress(self) -> int:
        """Returns a number that changes whenever a task is taken or done. Any thread may ask."""
        return sum(int(run.counters.sum()) for run in self._runs.copy())

    def close(self) -> None:
        """Waits for every run."""
        self._append(_Run(new_run(0, 0), np.zeros(0, np.int64), None))
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        self._take_runs(self._taking.slots.ctypes.data, 0, 0, 0)

    def _append(self, run: _Run) -> None:
        while len(self._runs) > 1 and self._runs[0].record[LEFT] == len(self._threads):
            self._runs.popleft()
        self._runs.append(run)
        self._ends[1] = run.record.ctypes.data
        self._post_run(self._posting.slots.ctypes.data, 0, 0, 0)
