"""The weights that operations take, from one matrix up to a whole block of a layer.

Weights are compared by identity: a back end prepares each object once.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

Floats = NDArray[np.float32]

Activation = Literal["silu", "gelu", "clamped_swiglu"]
"""How a gated feed-forward block joins its two halves.

With silu or gelu (in its tanh form) the result is `activation(gate) * up`. With clamped_swiglu it
is `a * sigmoid(1.702 * a) * (b + 1)`, where `a = min(gate, 7)` and `b = clip(up, -7, 7)`.
"""


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight matrix as a GGUF file stores it. It maps `columns` inputs to `rows` outputs."""

    name: str
    type: GGMLQuantizationType
    columns: int
    data: NDArray[np.uint8]  # [row, byte], as a rule a view of the mapped file
    order: NDArray[np.intp] | None = None  # the rows of `data` that it has, if not all in order
    stack: int = 1  # how many experts' matrices lie one under another in its rows

    @property
    def rows(self) -> int:
        return len(self.data if self.order is None else self.order)

    @property
    def nbytes(self) -> int:
        """What its rows take in the file."""
        return self.rows * int(self.data.shape[1])

    def read(self, rows: slice | NDArray[np.int32]) -> NDArray[np.uint8]:
        return self.data[rows if self.order is None else self.order[rows]]


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalization: `x / sqrt(mean(x * x) + epsilon) * gain`."""

    gain: Floats
    epsilon: float


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates the adjacent pair (2i, 2i + 1) of a head by `position * frequencies[i]`.

    Pairs past the last frequency stay as they are. A family that rotates halves has its Q and K
    rows reordered on loading, which leaves every Q.K product the same.
    """

    frequencies: Floats
    magnitude: float = 1.0

    def table(self, positions: NDArray[np.int32], head_size: int) -> Floats:
        """[position, pair, (cosine, sine)]"""
        angles = positions.astype(np.float32)[:, None] * self.frequencies
        table = np.zeros((len(positions), head_size // 2, 2), np.float32)
        table[..., 0] = 1
        table[:, : angles.shape[1], 0] = np.cos(angles) * self.magnitude
        table[:, : angles.shape[1], 1] = np.sin(angles) * self.magnitude
        return table


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention up to its output projection.

    Each object has its own KV cache, unless it has a `kv_source`.
    """

    q: Matrix
    k: Matrix
    v: Matrix
    head_size: int
    rope: Rope
    scale: float  # multiplies Q.K
    bias: Floats | None = None  # of Q, K and V, end to end
    head_norms: tuple[Norm, Norm] | None = None  # over each head of Q and of K, before RoPE
    window: int | None = None  # how many of the latest positions a token sees, its own included
    value_norm: Norm | None = None  # over each head of V; only together with `head_norms`
    gate: Matrix | None = None  # the result is multiplied by `sigmoid(gate @ norm(x))`
    sinks: Floats | None = None  # [head] one more logit in the softmax, unscaled and with no value
    kv_source: "Attention | None" = None
    """An earlier layer whose cache this one reads. It then computes only Q, and its `k`, `v` and
    `window` are that layer's."""

    @property
    def heads(self) -> int:
        return self.q.rows // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.k.rows // self.head_size

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """Those that `qkv` multiplies by."""
        own = (self.q,) if self.kv_source else (self.q, self.k, self.v)
        return (*own, self.gate) if self.gate else own


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """One layer's Gated DeltaNet up to its output projection. Each object has its own state.

    With `h = norm(x)`, and `u = qkv @ h` taken as 0 before a sequence's start:

        q, k, v = silu(sum over j of conv[:, j] * u[position - 3 + j]), cut into heads
        k /= sqrt(k.k + 1e-6);  q /= sqrt(q.q + 1e-6) * sqrt(head_size)
        b = sigmoid(beta @ h);  g = exp(decay_rate * softplus(alpha @ h + decay_bias))

    V head j takes the q and k of head `j % key_heads`, and keeps a matrix S that starts as 0:

        S *= g;  S += outer(k, b * (v - k @ S));  result = norm(q @ S) * silu(gate @ h)
    """

    qkv: Matrix
    gate: Matrix
    beta: Matrix
    alpha: Matrix
    conv: Floats  # [row of qkv, ggufleet.step.CONV_TAPS]
    decay_rate: Floats  # [V head], negative
    decay_bias: Floats  # [V head]
    norm: Norm  # over each head

    @property
    def head_size(self) -> int:
        return len(self.norm.gain)

    @property
    def heads(self) -> int:
        """How many V heads it has."""
        return self.beta.rows

    @property
    def key_heads(self) -> int:
        return (self.qkv.rows // self.head_size - self.heads) // 2

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.qkv, self.gate, self.beta, self.alpha


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """A gated feed-forward block that every token takes, beside its routed experts."""

    gate: Matrix
    up: Matrix
    down: Matrix
    router: Matrix | None = None  # one row; the expert's weight is its sigmoid, or else 1


@dataclass(frozen=True, eq=False)
class Experts:
    """A mixture of gated feed-forward blocks, whose matrices are stacked.

    A row takes the `used` experts with the highest router logits, and of equal logits the lowest
    index. Their weights are the softmax of those logits, times `scales`. Their results are added
    from the highest logit down, and the shared expert's last.
    """

    router: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    used: int
    activation: Activation = "silu"
    shared: SharedExpert | None = None
    router_bias: Floats | None = None  # [expert]
    biases: tuple[Floats, Floats, Floats] | None = None  # [expert, output] of gate, up and down
    scales: Floats | None = None  # [expert]

    @property
    def count(self) -> int:
        return self.router.rows

    @property
    def routed(self) -> tuple[Matrix, ...]:
        return self.gate, self.up, self.down

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        shared = self.shared
        others = (shared.gate, shared.up, shared.down, shared.router) if shared else ()
        return self.router, *self.routed, *filter(None, others)


@dataclass(frozen=True, eq=False)
class ParallelExperts:
    """Experts that run beside a dense feed-forward block, as Gemma 4's do. Its update is:

    post_norm(dense_norm(dense result) + mixture_norm(experts' result))
    """

    experts: Experts
    router_norm: Norm  # of the residual stream, for the router
    input_norm: Norm  # of the residual stream, for the experts
    dense_norm: Norm
    mixture_norm: Norm
    post_norm: Norm


@dataclass(frozen=True, eq=False)
class LayerEmbeddings:
    """A small embedding of the token for each layer, as Gemma 4's E models have.

    Both matrices give every layer's, end to end. With x the scaled embedding of the token, each is
    `(norm(projection @ x * projection_scale) + table[token] * table_scale) / sqrt(2)`.
    """

    table: Matrix
    table_scale: float
    projection: Matrix
    projection_scale: float
    norm: Norm  # over each layer's part
