"""What a kernel is: a function of a Task, of constants, and of arguments given by keyword."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.native.ir import I64, POINTER, Code, Type, Value


@dataclass(frozen=True)
class Task:
    """One call of a kernel: one part of the work on one row, or on a tile of rows."""

    code: Code
    instructions: InstructionSet
    row: Value  # the first of its tile
    rows: Value  # how many all of the job's tasks cover together
    part: Value

    @property
    def index(self) -> Value:
        """Numbers a job's tasks in the order in which they are taken, if each has one row."""
        return self.part * self.rows + self.row


@dataclass(frozen=True)
class Kernel:
    """A kernel's function with its constants chosen. It is compiled once, for any arguments."""

    function: Callable[..., None]
    constants: tuple[Hashable, ...]
    parameters: tuple[tuple[str, Type], ...]

    def __repr__(self) -> str:
        return f"{self.function.__name__}{self.constants}{self.parameters}"

    def write(self, instructions: InstructionSet) -> Code:
        """Writes a function of (arguments, row, rows, part). Each argument takes 8 bytes."""
        code = Code(POINTER, I64, I64, I64)
        slots, *place = code.parameters
        arguments = {
            name: (slots + 8 * index).load(type)
            for index, (name, type) in enumerate(self.parameters)
        }
        self.function(Task(code, instructions, *place), *self.constants, **arguments)
        return code
