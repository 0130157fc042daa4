"""What all blocks share: each reads the residual stream through a norm, and adds to it."""

from dataclasses import dataclass
from typing import Protocol

from ggufleet_kernels.ops import Ops, T
from ggufleet_kernels.weights import Floats, Matrix, Norm


class Block(Protocol):
    """A mixer or a feed-forward block."""

    @property
    def norm(self) -> Norm:
        """The norm of the block's input, which the block before it must be given."""

    def forward(self, ops: Ops[T], x: T, next_norm: Norm) -> T:
        """Returns the residual stream with the block's result added."""


@dataclass(frozen=True, eq=False)
class Update:
    """How a block's result joins the stream: `(x + post_norm(result) * scale) * output_scale`."""

    scale: float = 1.0
    post_norm: Norm | None = None
    output_scale: float = 1.0

    def project(
        self,
        ops: Ops[T],
        x: T,
        inputs: T,
        weight: Matrix,
        next_norm: Norm,
        bias: Floats | None = None,
    ) -> T:
        """Adds `weight @ inputs + bias` to the residual stream."""
        return ops.project(
            x, inputs, weight, next_norm, self.scale, self.post_norm, bias, self.output_scale
        )
