"""The one `forward` of embedding and reranking models, which encode an input as a whole."""

from dataclasses import dataclass

from gguf import PoolingType

from ggufleet_kernels.ops import T
from ggufleet_kernels.pooling_ops import Embeddings, PooledRows, Pooler, PoolingOps, StreamNorm
from ggufleet_kernels.weights import Attention, Floats, Matrix

POOLED_ROWS: dict[PoolingType, PooledRows] = {
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "first",
    PoolingType.LAST: "last",
}


@dataclass(frozen=True, eq=False)
class Projection:
    """The end of a block: what it adds to the residual stream, and the norm that follows."""

    weight: Matrix
    bias: Floats | None
    norm: StreamNorm

    def forward(self, ops: PoolingOps[T], x: T, inputs: T) -> T:
        return ops.project(x, inputs, self.weight, self.bias, self.norm)


@dataclass(frozen=True, eq=False)
class GeluHidden:
    up: Matrix
    bias: Floats

    def forward(self, ops: PoolingOps[T], x: T) -> T:
        return ops.up(x, self.up, self.bias)


@dataclass(frozen=True, eq=False)
class GatedHidden:
    gate: Matrix
    up: Matrix

    def forward(self, ops: PoolingOps[T], x: T) -> T:
        return ops.gate_up(x, self.gate, self.up)


@dataclass(frozen=True, eq=False)
class EncoderLayer:
    attention: Attention
    attention_output: Projection
    hidden: GeluHidden | GatedHidden
    down: Projection


@dataclass(frozen=True, eq=False)
class Encoder:
    """A model's weights. A decoder with pooling is one too, whose attention is `causal`."""

    context: int
    pooling: PoolingType
    embeddings: Embeddings
    first_norm: StreamNorm
    layers: tuple[EncoderLayer, ...]
    pooler: Pooler
    causal: bool = False

    @property
    def result_width(self) -> int:
        return 1 if self.pooler.head else self.embeddings.table.columns

    def forward(self, ops: PoolingOps[T]) -> T:
        x = ops.embed(self.embeddings, self.first_norm)
        for layer in self.layers:
            x = layer.attention_output.forward(ops, x, ops.attend(x, layer.attention, self.causal))
            x = layer.down.forward(ops, x, layer.hidden.forward(ops, x))
        return ops.pool(x, self.pooler)
