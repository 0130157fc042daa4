"""Random models of one Gated DeltaNet or one mixture of experts, at real and at awkward shapes."""

from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
from gguf import GGMLQuantizationType as Type

from ggufleet_kernels.weights import (
    DeltaNet,
    Experts,
    LayerEmbeddings,
    Norm,
    ParallelExperts,
    SharedExpert,
)
from tests.kernels.cuda.layers import random_matrix

TOKENS = 1001


class _Model:
    context = 2048

    def __init__(self, shape):
        self.shape, self._kinds = shape, cycle(shape.types)
        self._random = np.random.default_rng(0)
        self.table = random_matrix(Type.Q8_0, TOKENS, shape.width, self._random)
        self.norms = [self._norm(shape.width) for _ in range(3)]
        self.usable = np.ones(TOKENS, bool)

    def _matrix(self, rows, columns, stack=1):
        matrix = random_matrix(next(self._kinds), stack * rows, columns, self._random)
        return replace(matrix, stack=stack)

    def _norm(self, size):
        return Norm(self._random.uniform(0.5, 1.5, size).astype("f4"), 1e-5)

    def _floats(self, mean, spread, *shape):
        return self._random.normal(mean, spread, shape).astype("f4")


@dataclass(frozen=True)
class DeltaShape:
    width: int
    key_heads: int
    heads: int
    head_size: int
    types: tuple  # of qkv, gate, beta, alpha and the output; repeated


DELTA_SHAPES = {
    "odd": DeltaShape(96, 3, 9, 32, (Type.Q8_0, Type.Q4_0, Type.F32, Type.F16)),
    "heads of 64": DeltaShape(256, 2, 4, 64, (Type.Q5_K,)),
    "35b": DeltaShape(2048, 16, 32, 128, (Type.Q6_K, Type.Q4_K, Type.F32, Type.F32)),
    "27b": DeltaShape(5120, 16, 48, 128, (Type.Q4_K,)),
}


class DeltaModel(_Model):
    def __init__(self, shape):
        super().__init__(shape)
        values = shape.heads * shape.head_size
        channels = 2 * shape.key_heads * shape.head_size + values
        self.layer = DeltaNet(
            *(self._matrix(rows, shape.width) for rows in (channels, values, *[shape.heads] * 2)),
            conv=self._floats(0, 0.5, channels, 4),
            decay_rate=-np.geomspace(0.01, 16, shape.heads, dtype="f4"),
            decay_bias=self._floats(-2, 1, shape.heads),
            norm=self._norm(shape.head_size),
        )
        self.out = self._matrix(shape.width, values)

    def forward(self, ops):
        x = ops.embed(self.table, self.norms[0], 30.0)
        x = ops.project(x, ops.delta_net(x, self.layer), self.out, self.norms[1])
        return ops.logits(x, self.table, self.usable, 1.0)


@dataclass(frozen=True)
class MixtureShape:
    width: int
    hidden: int
    count: int
    used: int
    types: tuple  # of gate, up and down, and then of the shared expert's; repeated
    shared: int = 0  # its width
    style: str = "qwen"  # or "granite", "gpt-oss" or "gemma"


_Q4_K_M = Type.Q4_K, Type.Q4_K, Type.Q6_K
MIXTURE_SHAPES = {
    "odd": MixtureShape(96, 96, 5, 3, (Type.Q8_0, Type.Q4_0, Type.F16, Type.Q5_0), 224, "granite"),
    "narrow shared": MixtureShape(256, 256, 3, 1, (Type.Q4_1,), 32),
    "35b": MixtureShape(2048, 512, 256, 8, (*_Q4_K_M, *[Type.Q8_0] * 3), 512),
    "30b": MixtureShape(2048, 768, 128, 8, _Q4_K_M),
    "gpt-oss": MixtureShape(2880, 2880, 6, 4, (Type.MXFP4,), style="gpt-oss"),
    "gemma": MixtureShape(768, 704, 40, 8, (Type.Q4_0, Type.Q4_0, Type.Q8_0), style="gemma"),
}


class MixtureModel(_Model):
    """gpt-oss's has that family's biases too, and Gemma's its embeddings for each layer."""

    def __init__(self, shape):
        super().__init__(shape)
        width, count, hidden = shape.width, shape.count, shape.hidden
        sizes = [(hidden, width), (hidden, width), (width, hidden)]
        router = random_matrix(Type.F32, count + 1, width, self._random)
        router.data[1] = router.data[0]  # a tie in every row
        self.experts = Experts(
            replace(router, data=router.data[:count]),
            *(self._matrix(*size, count) for size in sizes),
            used=shape.used,
        )
        if shape.shared:
            gate, up = (self._matrix(shape.shared, width) for _ in range(2))
            own = replace(router, data=router.data[count:]) if shape.style == "qwen" else None
            shared = SharedExpert(gate, up, self._matrix(width, shape.shared), own)
            self.experts = replace(self.experts, shared=shared)
        self.dense = self._matrix(160, width), self._matrix(160, width)
        self.down = random_matrix(Type.Q8_0, width, 160, self._random)
        if shape.style == "gpt-oss":
            self.bias = self._floats(0, 0.3, width)
            self.experts = replace(
                self.experts,
                activation="clamped_swiglu",
                router_bias=self._floats(0, 1, count),
                biases=tuple(self._floats(0, 3, count, rows) for rows, _ in sizes),
            )
        if shape.style == "gemma":
            scales = self._floats(1, 0.2, count)
            self.experts = replace(self.experts, activation="gelu", scales=scales)
            self.block = ParallelExperts(self.experts, *(self._norm(width) for _ in range(5)))
            table, projection = self._matrix(TOKENS, 3 * 160), self._matrix(3 * 160, width)
            self.embeddings = LayerEmbeddings(table, 20.0, projection, 0.1, self._norm(160))
            self.raw = Norm(np.ones(width, "f4"), 1e-5)

    def forward(self, ops):
        style, (first, second, last) = self.shape.style, self.norms
        if style == "gemma":
            embeddings = ops.embed_layers(self.table, 30.0, self.embeddings)
            x = ops.embed(self.table, first, 30.0)
            hidden = ops.gate_up(x, *self.dense, "gelu")
            x = ops.parallel_experts(x, hidden, self.down, self.block, self.raw, 0.8)
            gated = ops.gate_embedding(x, self.dense[0], embeddings, 2)
            x = ops.project(x, gated, self.down, last, 1.0, second, None, 0.6)
            return ops.logits(x, self.table, self.usable, 3.0, 5.0)
        x = ops.embed(self.table, first, 30.0)
        if style == "gpt-oss":
            x = ops.project(x, ops.gate_up(x, *self.dense), self.down, second, 0.9, None, self.bias)
        x = ops.experts(x, self.experts, last, 0.7 if style == "granite" else 1.0)
        return ops.logits(x, self.table, self.usable, 1.0)
