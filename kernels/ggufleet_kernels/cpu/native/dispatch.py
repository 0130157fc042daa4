"""The loop in which threads share out the tasks of a list of jobs.

Tasks are numbered through all the jobs, and a phase's are cut into a stretch for each thread. A
thread works through its own, so that it uses what it has prefetched and counts in a cache line that
is its alone, and then steals from the others. No thread ever waits for another to arrive, only for
work already taken, so one that is late or has lost its core is simply left out.
"""

from collections.abc import Callable

import numpy as np

from ggufleet_kernels.cpu.native.ir import BOOL, I32, I64, POINTER, VOID, Type, Value, Variable
from ggufleet_kernels.cpu.native.kernel import Task

_FIELDS = "function", "arguments", "tile", "tiles", "first", "end", "phase_jobs"
JOB = np.dtype([(name, np.int64) for name in _FIELDS])
"""Tasks `first` to `end` cover [part, tile of rows]. The job's phase has `phase_jobs` jobs."""

_APART = 128  # bytes between counters, since processors fetch cache lines in pairs

# The watchdog sees progress only between shares, and half of a job over an input of 8,192 tokens
# would take a thread many seconds.
_MOST_TASKS_IN_SHARE = 1024

_SPINS = 1000  # about 20 microseconds, after which a waiting thread offers its core to others


def counters_bytes(threads: int) -> int:
    """They count the threads that came, the tasks done, and how far each stretch has been taken."""
    return (2 + threads) * _APART


def dispatch(
    task: Task, *, jobs: Value, count: Value, counters: Value, threads: Value, give_way: Value
) -> None:
    """Work on `count` JOBs until all are done. `counters` start as zeros."""
    code, done = task.code, counters + _APART
    own = code.emit(I64, f"atomicrmw add {counters}, i64 1 monotonic")

    def read(counter: Value) -> Value:
        return code.emit(I64, f"load atomic i64, {counter} acquire, align 8")

    def field(job: Value, name: str, type: Type = I64) -> Value:
        return (jobs + job * JOB.itemsize).load(type, _FIELDS.index(name))

    def run(leader: Value, start: Value, end: Value) -> None:
        for job in code.range(leader, leader + field(leader, "phase_jobs")):
            function, arguments = (field(job, name, POINTER) for name in ("function", "arguments"))
            tile, tiles, first, last = (field(job, n) for n in ("tile", "tiles", "first", "end"))
            for index in code.range(start.at_least(first) - first, end.at_most(last) - first):
                code.call(
                    function, VOID, arguments, index % tiles * tile, task.rows, index // tiles
                )

    def work_on(leader: Value, taken: Value, first: Value, end: Value) -> None:
        """Runs what is left of a stretch. `taken` only rises, so no phase need reset it."""
        ran = Variable(code.value(0))
        with code.repeat_while(lambda: read(taken) < end):
            seen = read(taken)
            start = seen.at_least(first)
            # Ever smaller shares let threads end together.
            share = ((end - start).at_least(0) // (threads * 2)).at_least(1)
            share = share.at_most(_MOST_TASKS_IN_SHARE)
            with code.when(start < end), code.when(_exchange(taken, seen, start + share)):
                run(leader, start, start + share)
                ran.set(ran.get() + share)
        with code.when(ran.get() > 0):
            code.emit(I64, f"atomicrmw add {done}, {ran.get()} release")

    following = Variable(code.value(0))
    with code.repeat_while(lambda: following.get() < count):
        leader = following.get()
        following.set(leader + field(leader, "phase_jobs"))
        first, end = field(leader, "first"), field(following.get() - 1, "end")
        stretches = (end - first).at_most(threads)
        for turn in code.range(own, own + stretches):
            stretch = turn % stretches
            bounds = (first + (end - first) * (stretch + i) // stretches for i in (0, 1))
            work_on(leader, counters + (stretch + 2) * _APART, *bounds)
        wait_while(task, lambda: read(done) < end, give_way)


def _exchange(counter: Value, old: Value, new: Value) -> Value:
    """Replaces `old` with `new`, and returns whether the counter still held it."""
    code = counter.code
    pair = code.emit(I64, f"cmpxchg {counter}, {old}, {new} monotonic monotonic")
    return code.emit(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")


def wait_while(task: Task, condition: Callable[[], Value], give_way: Value) -> None:
    code = task.code
    spins = Variable(code.value(0))
    with code.repeat_while(condition):
        task.instructions.pause(code)
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS):
            code.call(give_way, I32)
