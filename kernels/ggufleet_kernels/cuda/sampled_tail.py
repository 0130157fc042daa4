"""Finds where a model's rows stop mattering unless they are sampled.

Rows affect each other only in attention and DeltaNet. So after the last of those, a step with a
prompt can drop the rest of its rows, which saves nearly a whole layer.
"""

from dataclasses import dataclass
from typing import Any

from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.weights import Attention, DeltaNet, Matrix


@dataclass(frozen=True)
class Tail:
    mixer: Attention | DeltaNet  # the model's last
    projection: Matrix  # of its output


def tail_of(forward: Forward) -> Tail | None:
    """None unless only projections and gate_up lead from the last mixer to the logits."""
    finder = _TailFinder()
    forward(finder)
    return None if finder.mixer is None else Tail(finder.mixer, finder.matrices[finder.begin])


class _TailFinder(Inventory):
    mixer: Attention | DeltaNet | None = None
    begin = 0  # in `matrices`

    def attend(self, q: None, attention: Attention) -> None:
        self.mixer, self.begin = attention, len(self.matrices)

    def delta_net(self, x: None, layer: DeltaNet) -> None:
        super().delta_net(x, layer)
        self.mixer, self.begin = layer, len(self.matrices)

    def _needs_every_row(self, *arguments: Any, **options: Any) -> None:
        self.mixer = None

    experts = gate_embedding = send = _needs_every_row
