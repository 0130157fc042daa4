"""What the CPU's work runs on: how many threads, and with which instructions."""

from dataclasses import dataclass
from typing import Self

from ggufleet_kernels.cpu.native.instructions import InstructionSet, choose_instruction_set
from ggufleet_kernels.cpu.threads import count_threads
from ggufleet_kernels.processor import Processor


@dataclass(frozen=True)
class Cores:
    threads: int
    instructions: InstructionSet

    @classmethod
    def choose(cls, threads: int | None, instructions: str | None = None) -> Self:
        """What is None comes from the environment, or else is the most that this host has."""
        return cls(count_threads(threads), choose_instruction_set(instructions))

    @property
    def description(self) -> str:
        return f"cpu ({self.instructions.name}, {self.threads} thread{'s' * (self.threads > 1)})"

    @property
    def processor(self) -> Processor:
        return Processor("cpu", self.instructions.name)
