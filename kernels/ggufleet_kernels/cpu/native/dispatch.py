"""The loop in which threads share out the tasks of a list of jobs.

Tasks are numbered through all the jobs. A thread takes the next few once what they depend on is
done. No thread ever waits for another to arrive, only for work already taken, so one that is
late or has lost its core is simply left out.
"""

import struct
from collections.abc import Callable

import numpy as np

from ggufleet_kernels.cpu.native.ir import BOOL, I32, I64, POINTER, VOID, Value, Variable
from ggufleet_kernels.cpu.native.kernel import Task

_FIELDS = "function", "arguments", "tile", "tiles", "first", "end", "needs"
JOB = np.dtype([(name, np.int64) for name in _FIELDS])
"""Tasks `first` to `end` cover [part, tile of rows], and may start once `needs` tasks are done."""

RUN_FORMAT = "PqP"
"""For `take_runs`: the arguments of `dispatch`, the rows, and a count of the threads that left."""

COUNTERS_BYTES = 256
_DONE = 128  # far enough from the count of tasks taken to be in another cache line

# The watchdog sees progress only between shares, and half of a job over an input of 8,192 tokens
# would take a thread many seconds.
_MOST_TASKS_IN_SHARE = 1024

_SPINS = 1000  # about 20 microseconds, after which a waiting thread offers its core to others


def dispatch(
    task: Task, *, jobs: Value, count: Value, counters: Value, threads: Value, give_way: Value
) -> None:
    """Work on `count` JOBs until all are done. `counters` start as zeros."""
    code = task.code
    taken, done = counters, counters + _DONE

    def read(counter: Value) -> Value:
        return code.emit(I64, f"load atomic i64, {counter} acquire, align 8")

    def take(first: Value, end: Value) -> Value:
        exchange = code.emit(I64, f"cmpxchg {taken}, {first}, {end} monotonic monotonic")
        return code.emit(BOOL, f"extractvalue {{i64, i1}} {exchange.name}, 1")

    def work_on(job: Value) -> None:
        function, arguments = job.load(POINTER, 0), job.load(POINTER, 1)
        tile, tiles, first, end, needs = (job.load(I64, i) for i in range(2, len(_FIELDS)))
        wait_while(task, lambda: read(done) < needs, give_way)
        with code.repeat_while(lambda: read(taken) < end):
            # A large share reads memory in order, and ever smaller ones let threads end together.
            start = read(taken)
            share = ((end - start).at_least(0) // (threads * 2)).at_least(1)
            share = share.at_most(_MOST_TASKS_IN_SHARE)
            with code.when(start < end), code.when(take(start, start + share)):
                for index in code.range(start - first, start - first + share):
                    row, part = index % tiles * tile, index // tiles
                    code.call(function, VOID, arguments, row, task.rows, part)
                code.emit(I64, f"atomicrmw add {done}, {share} release")

    for index in code.range(0, count):
        work_on(jobs + index * JOB.itemsize)
    total = (jobs + (count - 1) * JOB.itemsize).load(I64, _FIELDS.index("end"))
    wait_while(task, lambda: read(done) < total, give_way)


def take_runs(task: Task, *, pipe: Value, read: Value, dispatch: Value) -> None:
    """Works on each run that comes through the pipe, until that is closed."""
    code, size = task.code, struct.calcsize(RUN_FORMAT)
    run, got = code.allocate(I64, size // 8), Variable(code.value(size))
    with code.repeat_while(lambda: (got.get() < 0) | (got.get() > 0)):  # a signal gives -1
        got.set(code.call(read, I64, pipe.to(I32), run, code.value(size)))
        with code.when(got.get() > 0):
            zero = code.value(0)
            code.call(dispatch, VOID, run.load(POINTER, 0), zero, run.load(I64, 1), zero)
            code.emit(I64, f"atomicrmw add {run.load(POINTER, 2)}, i64 1 release")


def wait_while(task: Task, condition: Callable[[], Value], give_way: Value) -> None:
    code = task.code
    spins = Variable(code.value(0))
    with code.repeat_while(condition):
        task.instructions.pause(code)
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS):
            code.call(give_way, I32)
