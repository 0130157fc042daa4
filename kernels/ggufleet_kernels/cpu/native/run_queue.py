"""A linked list of runs, which every thread reads from end to end, and sleeps at the end of.

The mutex is taken only here, where no KeyboardInterrupt can leave it held.
"""

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.cpu.native.ir import I32, I64, POINTER, VOID, Value, Variable
from ggufleet_kernels.cpu.native.kernel import Task

_NEXT, _ARGUMENTS, _ROWS, LEFT = range(4)
"""A run's words. LEFT counts the threads that will not read it again."""


def new_run(arguments: int, rows: int) -> NDArray[np.int64]:
    """`arguments` is the address of those of `dispatch`, or 0 to end the threads."""
    return np.array([0, arguments, rows, 0], np.int64)


def post_run(
    task: Task,
    *,
    ends: Value,
    wake: Value,
    mutex: Value,
    condition: Value,
    lock: Value,
    unlock: Value,
) -> None:
    """`ends` holds the addresses of the list's last run, and of the one to append."""
    code, last, new = task.code, ends.load(POINTER, 0), ends.load(I64, 1)
    code.call(lock, I32, mutex)
    code.emit(VOID, f"store atomic {new}, {last + 8 * _NEXT} release, align 8")
    code.call(unlock, I32, mutex)
    code.call(wake, I32, condition)
    ends.store(new, 0)


def take_runs(
    task: Task,
    *,
    first: Value,
    wait: Value,
    dispatch: Value,
    mutex: Value,
    condition: Value,
    lock: Value,
    unlock: Value,
) -> None:
    """Works on each run after `first`."""
    code, run = task.code, Variable(first)

    def is_last() -> Value:
        link = run.get() + 8 * _NEXT
        return code.emit(I64, f"load atomic i64, {link} acquire, align 8").equals(0)

    def advance() -> Value:
        with code.when(is_last()):
            code.call(lock, I32, mutex)
            with code.repeat_while(is_last):
                code.call(wait, I32, condition, mutex)
            code.call(unlock, I32, mutex)
        done = run.get()
        run.set(done.load(POINTER, _NEXT))
        code.emit(I64, f"atomicrmw add {done + 8 * LEFT}, i64 1 release")
        return run.get().load(I64, _ARGUMENTS) > 0

    with code.repeat_while(advance):
        arguments, rows = run.get().load(POINTER, _ARGUMENTS), run.get().load(I64, _ROWS)
        code.call(dispatch, VOID, arguments, code.value(0), rows, code.value(0))
