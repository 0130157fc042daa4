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
    DeltaNet,
    Experts,
    Floats,
    LayerEmbeddings,
    Matrix,
    Norm,
    ParallelExperts,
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
        """Norm, Q/K/V, bias, head norms and RoPE. Writes K and V to the cache, and returns Q.

        The result carries the attention's gate too, if it has one. With a `kv_source`, K and V are
        neither computed nor written.
        """

    def attend(self, q: T, attention: Attention) -> T:
        """Causal attention over the pages of `step.table_offsets(attention.window)`."""

    def delta_net(self, x: T, layer: DeltaNet) -> T:
        """A Gated DeltaNet up to its output projection, with its state as `step.states` directs.

        For each position, the ring keeps the raw outputs of `qkv`, `beta` and `alpha`.
        """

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
        bias: Floats | None = None,
        output_scale: float = 1.0,
    ) -> T:
        """`(x + post_norm(weight @ inputs + bias) * scale) * output_scale`"""

    def experts(self, x: T, experts: Experts, next_norm: Norm, scale: float = 1.0) -> T:
        """`x + experts(norm(x)) * scale`. The router and the shared expert read `norm(x)` too."""

    def parallel_experts(
        self,
        x: T,
        hidden: T,
        down: Matrix,
        block: ParallelExperts,
        next_norm: Norm,
        output_scale: float = 1.0,
    ) -> T:
        """`(x + block's update) * output_scale`, where the dense result is `down @ hidden`."""

    def embed_layers(self, table: Matrix, scale: float, embeddings: LayerEmbeddings) -> T:
        """Every layer's embedding of the token, which lives for the whole step.

        It is called before `embed`, with the same table and scale.
        """

    def gate_embedding(self, x: T, gate: Matrix, embeddings: T, layer: int) -> T:
        """`gelu(gate @ (x * gain)) * embeddings[layer]`, where the gain is that of x's norm.

        This alone reads `x` without dividing by its root mean square.
        """

    def logits(
        self,
        x: T,
        weight: Matrix,
        usable: NDArray[np.bool_],
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> T:
        """`weight @ norm(x) * scale` for the sampled rows, and -inf for tokens not `usable`.

        With a `softcap`, each usable logit becomes `softcap * tanh(logit / softcap)`.
        """


Forward = Callable[[Ops[Any]], Any]
"""A model: calls the same operations on the same weights every time, and returns `logits`."""
