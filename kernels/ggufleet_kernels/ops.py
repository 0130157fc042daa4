"""The operations that a model's `forward` is written in.

Each is one fused kernel, or a few. `forward` sees activations only as opaque handles, so both back
ends run it once, at load time, to record what every step replays. The NumPy reference computes as
it goes.

Every operation keeps one promise: a row's result depends on that row's own sequence and on nothing
else, down to the last bit. Neither its neighbours in a step nor the chunking of a prompt matter.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.weights import (
    Activation,
    Attention,
    Matrix,
    Norm,
)

T = TypeVar("T")


class Ops(Protocol[T]):
    """The operations, over the rows of the current step. A result is used once, then dropped.

    `x` is the residual stream. It is used twice: by the block that reads it, and by the `project`
    that adds that block's result to it. Whatever writes `x` is told the norm that will read it, so
    that the gain can be applied on the way out and the norm needs no pass of its own.
    """

    def embed(self, table: Matrix, next_norm: Norm, scale: float = 1.0) -> T:
        """`x = table[token] * scale`"""

    def qkv(self, x: T, attention: Attention) -> T:
        """Norm, Q/K/V, bias and RoPE. Writes K and V to the cache as fp16, and returns Q."""

    def attend(self, q: T, attention: Attention) -> T:
        """Causal attention over each sequence's pages."""

    def gate_up(self, x: T, gate: Matrix, up: Matrix, activation: Activation = "silu") -> T:
        """`activation(gate @ norm(x)) * (up @ norm(x))`"""

    def project(
        self,
        x: T,
        inputs: T,
        weight: Matrix,
        next_norm: Norm,
        scale: float = 1.0,
        post_norm: Norm | None = None,
    ) -> T:
        """`x + post_norm(weight @ inputs) * scale`"""

    def logits(self, x: T, weight: Matrix, usable: NDArray[np.bool_], scale: float = 1.0) -> T:
        """`weight @ norm(x) * scale` for the sampled rows, and -inf for tokens not `usable`."""


Forward = Callable[[Ops[Any]], Any]
"""A model: calls the same operations on the same weights every time, and returns `logits`."""
