"""The operations that an embedding or reranking model's `forward` is written in.

Its inputs run whole and leave nothing behind, so these have no KV cache. They keep the promise of
ops.py: an input's result depends on its own tokens and on nothing else, down to the last bit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ggufleet_kernels.ops import T
from ggufleet_kernels.weights import Attention, Floats, Matrix

PooledRows = Literal["mean", "first", "last"]


@dataclass(frozen=True, eq=False)
class StreamNorm:
    """The norm through which the next block reads the residual stream.

    With a bias it is LayerNorm, which first subtracts the mean. Without one it is RMS norm.
    """

    gain: Floats
    bias: Floats | None
    epsilon: float
    in_place: bool  # whether the stream itself goes on normalized, as in BERT


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A row starts as `table[token] + positions[position] + segments[segment]`."""

    table: Matrix
    positions: Floats | None = None  # [position, width]
    segments: Floats | None = None  # [2, width]


@dataclass(frozen=True, eq=False)
class RankHead:
    """`score = output . tanh(dense @ x + dense_bias) + bias`, or with no `dense` of x itself."""

    output: Floats
    bias: float = 0.0
    dense: Floats | None = None  # [width, width]
    dense_bias: Floats | None = None


@dataclass(frozen=True, eq=False)
class Pooler:
    """Reduces an input's rows to a vector and then, with a `head`, that vector to a score."""

    rows: PooledRows
    head: RankHead | None = None


class PoolingOps(Protocol[T]):
    """The operations, over the rows of the current step. `x` is the residual stream."""

    def embed(self, embeddings: Embeddings, norm: StreamNorm) -> T:
        """Starts the residual stream."""

    def attend(self, x: T, attention: Attention, causal: bool) -> T:
        """Q/K/V of `norm(x)`, bias, head norms, RoPE, and attention within each input.

        The attention has no window, gate, sinks, value norm or KV source.
        """

    def up(self, x: T, weight: Matrix, bias: Floats) -> T:
        """`gelu(weight @ norm(x) + bias)`, with GELU in its exact form and not its tanh form."""

    def gate_up(self, x: T, gate: Matrix, up: Matrix) -> T:
        """`silu(gate @ norm(x)) * (up @ norm(x))`"""

    def project(self, x: T, inputs: T, weight: Matrix, bias: Floats | None, norm: StreamNorm) -> T:
        """`x + weight @ inputs + bias`, which is then read through `norm`."""

    def pool(self, x: T, pooler: Pooler) -> T:
        """[input, element] of the stream, whose last norm must be `in_place`."""


PoolingForward = Callable[[PoolingOps[Any]], Any]
"""A model: calls the same operations on the same weights every time, and ends with `pool`."""


def list_matrices(forward: PoolingForward) -> list[Matrix]:
    """A model's matrices in the order of use, so that its table of tokens comes first."""
    lister = _Lister()
    forward(lister)
    return lister.matrices


class _Lister:
    def __init__(self) -> None:
        self.matrices: list[Matrix] = []

    def embed(self, embeddings: Embeddings, norm: StreamNorm) -> None:
        self.matrices.append(embeddings.table)

    def attend(self, x: None, attention: Attention, causal: bool) -> None:
        self.matrices += attention.matrices

    def up(self, x: None, weight: Matrix, bias: Floats) -> None:
        self.matrices.append(weight)

    def gate_up(self, x: None, gate: Matrix, up: Matrix) -> None:
        self.matrices += gate, up

    def project(
        self, x: None, inputs: None, weight: Matrix, bias: Floats | None, norm: StreamNorm
    ) -> None:
        self.matrices.append(weight)

    def pool(self, x: None, pooler: Pooler) -> None:
        pass
