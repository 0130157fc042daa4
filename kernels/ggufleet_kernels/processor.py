"""What a back end computes on, as data. Its `description` is for people."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Processor:
    """Equal ones give the same bits, so a GPU's index and a CPU's threads are left out."""

    kind: Literal["cpu", "cuda"]
    model: str  # a GPU's name, or a CPU's instruction set
    experts: "Processor | None" = None  # the CPU that runs a GPU's routed experts

    def __str__(self) -> str:
        own = f"{self.kind} ({self.model})"
        return f"{own} with experts on {self.experts}" if self.experts else own


Processors = Sequence[tuple[int, Processor]]
"""Each stage's first layer and its processor, in order. A whole model is one stage."""


def starts_on_gpu(processors: Processors) -> bool:
    return processors[0][1].kind == "cuda"


def uses_cpu(processors: Processors) -> bool:
    return any(each.kind == "cpu" or each.experts for _, each in processors)
