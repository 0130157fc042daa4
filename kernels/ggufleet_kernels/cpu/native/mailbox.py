"""The CPU's side of the signals in ggufleet_kernels/mailbox.py."""

from ggufleet_kernels.cpu.native.dispatch import wait_while
from ggufleet_kernels.cpu.native.ir import I32, I64, VOID, Value
from ggufleet_kernels.cpu.native.kernel import Task


def await_request(
    task: Task, *, asked: Value, answered: Value, abandoned: Value, give_way: Value
) -> None:
    """Returns once the GPU has asked for a layer, or never will."""
    last = _read(answered)
    wait_while(task, lambda: _read(asked).equals(last) & _read(abandoned).equals(0), give_way)


def answer(task: Task, *, answered: Value) -> None:
    task.code.emit(VOID, f"store atomic {_read(answered) + 1}, {answered} release, align 4")


def announce(task: Task, *, pipe: Value, write: Value) -> None:
    """Writes a byte to the pipe, to wake the thread that waits for the step."""
    code = task.code
    code.call(write, I64, pipe.to(I32), code.table([0]), code.value(1))


def _read(signal: Value) -> Value:
    return signal.code.emit(I32, f"load atomic i32, {signal} acquire, align 4")
