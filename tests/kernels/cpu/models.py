"""Small random models that use the operations beyond a dense layer's, at awkward sizes too."""

from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quantize

from ggufleet.step import CONV_TAPS
from ggufleet_kernels.weights import (
    Attention,
    DeltaNet,
    Experts,
    LayerEmbeddings,
    Matrix,
    Norm,
    ParallelExperts,
    Rope,
    SharedExpert,
)
from tests.kernels.cuda.layers import random_matrix

TOKENS = 101


class Model:
    """Subclasses make their weights in `__init__`, and add their layers to x in `layers`."""

    context = 1024
    softcap = None

    def __init__(self, width, kind=Type.F16):
        self.random, self.width, self.kind = np.random.default_rng(0), width, kind
        self.table, self.head = self.matrix(TOKENS), self.matrix(TOKENS)
        self.next_norm = self.norm()

    def floats(self, *shape, mean=0.0, std=0.5):
        return self.random.normal(mean, std, shape).astype(np.float32)

    def matrix(self, rows, columns=None, stack=1, kind=None):
        kind, columns = self.kind if kind is None else kind, columns or self.width
        data = quantize(self.floats(stack * rows, columns, std=columns**-0.5), kind)
        return Matrix("random", kind, columns, data.view(np.uint8), stack=stack)

    def norm(self, size=None):
        return Norm(self.floats(size or self.width, mean=1, std=0.2), 1e-5)

    def attention(self, heads, kv_heads, size, **fields):
        matrices = (self.matrix(count * size) for count in (heads, kv_heads, kv_heads))
        rope = Rope(np.geomspace(1, 1e-4, size // 4, dtype="f4"))
        return Attention(*matrices, size, rope, size**-0.5, **fields)

    def mixture(self, count, used, hidden, **fields):
        gate, up = (self.matrix(hidden, stack=count) for _ in range(2))
        down = self.matrix(self.width, hidden, count)
        return Experts(self.matrix(count, kind=Type.F32), gate, up, down, used, **fields)

    def forward(self, ops):
        x = self.layers(ops, ops.embed(self.table, self.next_norm, 8.0))
        return ops.logits(x, self.head, np.arange(TOKENS) != 99, 2.0, self.softcap)


class Hybrid(Model):
    """Two Gated DeltaNets, with gated attention between them."""

    def __init__(self, width, heads, key_heads, size):
        super().__init__(width)
        channels = (2 * key_heads + heads) * size
        self.delta_nets = [
            DeltaNet(
                *map(self.matrix, (channels, heads * size, heads, heads)),
                conv=self.floats(channels, CONV_TAPS),
                decay_rate=-np.geomspace(1e-3, 2, heads, dtype="f4"),
                decay_bias=self.floats(heads, std=2),
                norm=self.norm(size),
            )
            for _ in range(2)
        ]
        self.gated = self.attention(2, 1, 32, gate=self.matrix(64))
        self.outs = [self.matrix(width, columns) for columns in (heads * size, 64, heads * size)]

    def layers(self, ops, x):
        (first, second), norm = self.delta_nets, self.next_norm
        x = ops.project(x, ops.delta_net(x, first), self.outs[0], norm)
        x = ops.project(x, ops.attend(ops.qkv(x, self.gated), self.gated), self.outs[1], norm)
        return ops.project(x, ops.delta_net(x, second), self.outs[2], norm)


class Mixtures(Model):
    """Many experts with a gated shared one, and then a few with a plain shared one."""

    def __init__(self, width, hidden, kind=Type.F16):
        super().__init__(width, kind)
        shared = SharedExpert(self.matrix(hidden), self.matrix(hidden), self.matrix(width, hidden))
        gated = replace(shared, router=self.matrix(1, kind=Type.F32))
        self.many = self.mixture(37, 4, hidden, shared=gated)
        self.few = self.mixture(3, 2, width, shared=shared)

    def layers(self, ops, x):
        return ops.experts(ops.experts(x, self.many, self.next_norm), self.few, self.next_norm, 0.4)


class Sinks(Model):
    """As gpt-oss: sinks, biases everywhere, and a SwiGLU whose clamps are reached."""

    def __init__(self):
        super().__init__(64)
        self.sunk = self.attention(4, 2, 32, sinks=self.floats(4, mean=2), window=20)
        self.out, self.bias = self.matrix(64, 128), self.floats(64)
        self.experts = self.mixture(
            *(37, 4, 40),
            activation="clamped_swiglu",
            router_bias=self.floats(37),
            biases=(self.floats(37, 40, std=6), self.floats(37, 40, std=6), self.floats(37, 64)),
        )

    def layers(self, ops, x):
        mixed = ops.attend(ops.qkv(x, self.sunk), self.sunk)
        x = ops.project(x, mixed, self.out, self.next_norm, 0.8, None, self.bias, 0.9)
        return ops.experts(x, self.experts, self.next_norm, 0.1)


class Parallel(Model):
    """As Gemma 4: wide heads, a V norm, shared KV, parallel experts and per-layer embeddings."""

    softcap = 3.0

    def __init__(self):
        super().__init__(64)
        norms = {"head_norms": (self.norm(512), self.norm(512)), "value_norm": self.norm(512)}
        own = self.attention(2, 1, 512, **norms)
        self.attentions = own, replace(own, q=self.matrix(1024), kv_source=own)
        self.out, self.post_norm = self.matrix(64, 1024), self.norm()
        self.dense = self.matrix(96), self.matrix(96), self.matrix(64, 96)
        experts = self.mixture(37, 4, 40, activation="gelu", scales=self.floats(37, mean=1))
        self.block = ParallelExperts(experts, *(self.norm() for _ in range(5)))
        self.embeddings = LayerEmbeddings(
            self.matrix(TOKENS, 48), 5.0, self.matrix(48), 0.3, self.norm(24)
        )
        self.embedding_gate, self.embedding_out = self.matrix(24), self.matrix(64, 24)

    def forward(self, ops):
        self.embedded = ops.embed_layers(self.table, 8.0, self.embeddings)
        return super().forward(ops)

    def layers(self, ops, x):
        (gate, up, down), norm = self.dense, self.next_norm
        for index, attention in enumerate(self.attentions):
            mixed = ops.attend(ops.qkv(x, attention), attention)
            x = ops.project(x, mixed, self.out, norm, 1.0, self.post_norm)
            hidden = ops.gate_up(x, gate, up, "gelu")
            x = ops.parallel_experts(x, hidden, down, self.block, norm, 0.8)
            gated = ops.gate_embedding(x, self.embedding_gate, self.embedded, index)
            x = ops.project(x, gated, self.embedding_out, norm, 1.0, self.post_norm, None, 0.7)
        return x


def _quantized_mixtures():
    """One layer's gate and up read different records, and its gate has blocks of 256."""
    model = Mixtures(256, 96, Type.Q8_0)
    gate = replace(random_matrix(Type.Q4_K, 3 * 256, 256, model.random), stack=3)
    model.few = replace(model.few, gate=gate, up=model.matrix(256, stack=3, kind=Type.F16))
    return model


MODELS = {
    "hybrid": lambda: Hybrid(64, 4, 2, 64),
    "odd-hybrid": lambda: Hybrid(50, 3, 1, 10),
    "mixtures": lambda: Mixtures(50, 77),
    "quantized-mixtures": _quantized_mixtures,
    "sinks": Sinks,
    "parallel": Parallel,
}
