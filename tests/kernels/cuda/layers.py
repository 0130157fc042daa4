"""One random layer, at real models' shapes and at awkward ones, in any weight types."""

import functools
from dataclasses import dataclass, replace
from itertools import cycle

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ggufleet_kernels.grids import GRID_TYPES
from ggufleet_kernels.weights import Attention, Matrix, Norm, Rope

# Where the types that the gguf package cannot quantize keep their fp16 scales.
_SCALES_AT = {
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q4_K: (0, 2),
    Type.Q5_K: (0, 2),
    Type.Q6_K: (208,),
    Type.IQ4_NL: (0,),
    Type.IQ4_XS: (0,),
    **dict.fromkeys(GRID_TYPES, (0,)),  # but see set_scale for IQ1_M
}
_POOL_WEIGHTS = 1 << 19


def set_scale(blocks, kind, scales):
    """Write the fp16 fields of blocks of random bytes. `scales` is a column."""
    if kind == Type.IQ1_M:  # Its scale is the top nibbles of the last four 16-bit words.
        nibbles = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return
    for at in _SCALES_AT[kind]:
        blocks[:, at : at + 2] = (scales * (1 + at % 4)).astype(np.float16).view(np.uint8)


@functools.cache
def _blocks(kind):
    """Blocks of `kind` whose weights are about 0.03 in size."""
    random = np.random.default_rng(kind.value)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if kind not in _SCALES_AT:
        values = random.normal(0, 0.03, (_POOL_WEIGHTS // 32, 32)).astype(np.float32)
        return gguf.quantize(values, kind).view(np.uint8)
    blocks = random.integers(0, 256, (_POOL_WEIGHTS // weights, size), np.uint8)
    scales = random.uniform(0.5, 1, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))
    for _ in range(2):  # the first pass measures what scales near 1 give
        set_scale(blocks, kind, scales)
        scales *= 0.03 / gguf.dequantize(blocks, kind).std()
    return blocks


def random_matrix(kind, rows, columns, random):
    assert columns % gguf.GGML_QUANT_SIZES[kind][0] == 0, "no file has a row of part of a block"
    pool = _blocks(kind)
    count = rows * columns * len(pool) // _POOL_WEIGHTS
    data = pool[random.integers(0, len(pool), count)].reshape(rows, -1)
    return Matrix(f"{kind.name} {rows}x{columns}", kind, columns, data)


@dataclass(frozen=True)
class Shape:
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    types: tuple = (Type.Q8_0,)  # of embeddings, Q, K, V, output, gate, up, down, logits; repeated
    tokens: int = 1001
    extras: bool = False  # head norms, norms after the blocks, GELU and scales
    window: int | None = None
    kv_type: str = "f16"
    attention: tuple = ()  # which of Attention's gate, sinks, value_norm and kv_source it has
    sharpness: float = 0.5  # of attention. With a high one, later keys often raise a row's peak.


_Q4_K_M = (Type.Q4_K,) * 3 + (Type.Q6_K,) + (Type.Q4_K,) * 3 + (Type.Q6_K,) * 2
_GEMMA4 = "value_norm", "kv_source"
SHAPES = {
    "odd": Shape(96, 160, 6, 2, 16, (Type.F16, Type.Q8_0, Type.F32, Type.Q4_0, Type.BF16)),
    "smollm2": Shape(576, 1536, 9, 3, 64, (Type.Q5_0, Type.Q4_1, Type.Q5_1, Type.IQ4_NL)),
    "window": Shape(
        768, 1280, 8, 8, 96, (Type.Q2_K, Type.Q3_K, Type.Q5_K, Type.IQ4_XS), window=100
    ),
    "mxfp4": Shape(2880, 736, 4, 2, 64, (Type.MXFP4,)),
    "grids": Shape(768, 1280, 4, 2, 64, GRID_TYPES),
    "gemma": Shape(1152, 1696, 4, 1, 256, extras=True, window=300),
    "qwen": Shape(896, 992, 7, 1, 128, extras=True),
    "q8_0-cache": Shape(512, 512, 20, 1, 96, kv_type="q8_0"),
    "q8_0-cache-qwen": Shape(512, 512, 4, 2, 128, extras=True, kv_type="q8_0"),
    "qwen35": Shape(512, 512, 6, 1, 256, extras=True, attention=("gate",)),
    "gpt-oss": Shape(512, 512, 24, 3, 64, window=128, attention=("sinks", "gate")),
    "small-normed": Shape(256, 256, 6, 3, 32, extras=True, attention=(*_GEMMA4, "sinks")),
    "odd-normed": Shape(256, 256, 6, 3, 80, extras=True, attention=(*_GEMMA4, "gate")),
    "gemma4": Shape(512, 512, 16, 2, 512, extras=True, attention=_GEMMA4),
    "q8_0-cache-gemma4": Shape(512, 512, 16, 1, 512, extras=True, kv_type="q8_0"),
    "sharp": Shape(512, 256, 8, 2, 128, sharpness=6),
    "1b": Shape(2048, 8192, 32, 8, 64, tokens=20000),
    "3b": Shape(3072, 8192, 24, 8, 128, tokens=20000),
    "8b-Q8_0": Shape(4096, 14336, 32, 8, 128, tokens=20000),
    "8b-Q4_K_M": Shape(4096, 14336, 32, 8, 128, _Q4_K_M, tokens=20000),
    "8b-F16": Shape(4096, 14336, 32, 8, 128, (Type.F16,), tokens=20000),
}


class Layer:
    """A model of one layer, which uses every operation."""

    context = 2048

    def __init__(self, shape, seed=0):
        random = np.random.default_rng(seed)
        kinds = cycle(shape.types)

        def matrix(rows, columns):
            return random_matrix(next(kinds), rows, columns, random)

        def norm(size, needed=True):
            return Norm(random.uniform(0.5, 1.5, size).astype("f4"), 1e-5) if needed else None

        width, size = shape.width, shape.head_size
        q_size, kv_size = shape.heads * size, shape.kv_heads * size
        self.shape = shape
        self.table = matrix(shape.tokens, width)
        self.attention = Attention(
            *(matrix(rows, width) for rows in (q_size, kv_size, kv_size)),
            head_size=size,
            rope=Rope(np.geomspace(1, 1e-4, size // 2 - 2 * shape.extras, dtype="f4"), 1.1),
            scale=size**-0.5 * shape.sharpness,
            bias=random.normal(0, 0.3, q_size + 2 * kv_size).astype("f4"),
            head_norms=(norm(size), norm(size)) if shape.extras else None,
            window=shape.window,
            value_norm=norm(size, "value_norm" in shape.attention),
            gate=matrix(q_size, width) if "gate" in shape.attention else None,
            sinks=random.normal(2, 2, shape.heads).astype("f4")
            if "sinks" in shape.attention
            else None,
        )
        self.borrower = None
        if "kv_source" in shape.attention:
            q = matrix(q_size, width)
            self.borrower = replace(self.attention, q=q, kv_source=self.attention)
        self.out = matrix(width, q_size)
        self.gate, self.up = matrix(shape.ffn, width), matrix(shape.ffn, width)
        self.down = matrix(width, shape.ffn)
        self.head = matrix(shape.tokens, width)
        self.norms = [norm(width) for _ in range(3)]
        self.post_norms = [norm(width, shape.extras) for _ in range(2)]
        self.usable = np.arange(shape.tokens) % 100 != 99

    def forward(self, ops):
        scale = 0.7 if self.shape.extras else 1.0
        x = ops.embed(self.table, self.norms[0], 30.0 * scale)
        attended = ops.attend(ops.qkv(x, self.attention), self.attention)
        if self.borrower:
            attended = ops.attend(ops.qkv(x, self.borrower), self.borrower)
        x = ops.project(x, attended, self.out, self.norms[1], 0.9, self.post_norms[0])
        hidden = ops.gate_up(x, self.gate, self.up, "gelu" if self.shape.extras else "silu")
        x = ops.project(x, hidden, self.down, self.norms[2], scale, self.post_norms[1])
        return ops.logits(x, self.head, self.usable, scale)
