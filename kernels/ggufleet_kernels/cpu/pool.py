"""The threads of a back end, among them the one that calls it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ggufleet_kernels.cpu.background import Background
from ggufleet_kernels.cpu.native.dispatch import JOB
from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.program import Program, dispatching, load


class Pool:
    """The calling thread and `threads - 1` helpers, which sleep between runs."""

    def __init__(self, threads: int, instructions: InstructionSet) -> None:
        self._threads = threads
        self._runs = 0
        self._helpers = Background(threads - 1, instructions)
        self._mappers = ThreadPoolExecutor(max(threads - 1, 1), "ggufleet-numpy")
        call, self._counters = dispatching(np.zeros(0, JOB), threads)
        self._dispatch = load(call.kernel, instructions)

    def run(self, program: Program, rows: int) -> None:
        # Each run has counters of its own, and no table changes. So a helper that wakes after the
        # end finds nothing to do, and need not be waited for.
        call, self._counters = dispatching(program.table(rows), self._threads)
        self._runs += 1
        self._helpers.post(call, self._counters, rows)
        self._dispatch(call.slots.ctypes.data, 0, rows, 0)

    def progress(self) -> tuple[int, bytes]:
        """Returns a value that changes whenever a task is taken or done. Any thread may ask."""
        return self._runs, self._counters.tobytes()

    def map(self, function: Callable[[int], None], count: int) -> None:
        """Call `function` on every index below `count`. It should spend its time in NumPy."""
        indices = iter(range(count))

        def work() -> None:
            for index in indices:
                function(index)

        helping = [self._mappers.submit(work) for _ in range(min(self._threads, count) - 1)]
        work()
        for helper in helping:
            if not helper.cancel():
                helper.result()

    def close(self) -> None:
        self._helpers.close()
        self._mappers.shutdown()
