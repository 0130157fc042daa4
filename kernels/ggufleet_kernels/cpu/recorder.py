"""Turns a model's `forward` into jobs for the kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cpu.native.attention import Heads, attend, rotate_and_store
from ggufleet_kernels.cpu.native.formats import FORMATS, Quantized
from ggufleet_kernels.cpu.native.matmul import embed, multiply
from ggufleet_kernels.cpu.native.rows import (
    SPAN,
    TILE,
    add_normed,
    encode,
    encode_gated,
    encode_normed,
    record_bytes,
)
from ggufleet_kernels.cpu.pool import Call, Job
from ggufleet_kernels.cpu.storage import Storage
from ggufleet_kernels.weights import Activation, Attention, Floats, Matrix, Norm, Rope

PASS_ROWS = 256
"""A longer step goes through the layers in several passes, whose activations stay in the cache."""


@dataclass(frozen=True)
class Rows:
    """Activations, and how to make a product's inputs of them: `encode(quantized, width, out)`."""

    values: Floats
    encode: Callable[..., Call]


@dataclass(frozen=True)
class Product:
    """`out = base + weight @ inputs * scale`, where `base` is one row for all, or `out` itself."""

    weight: Matrix
    out: Floats
    base: Floats | None = None
    scale: float = 1.0


class Recorder:
    """Ops that note phases of jobs: `layers` for each pass, and then `head` for the sampled rows.

    Before a pass, `tokens`, `positions`, `tables`, `pages` and `rotations` must describe its rows.
    After it, those of `residual` that are sampled must be copied to `sampled`.
    """

    def __init__(self, storage: Storage, shape: CacheShape, layout: CacheLayout) -> None:
        self._storage, self._shape, self._capacity = storage, shape, shape.capacity
        self._blocks = layout.blocks
        self._kv_cache = storage.allocate("kv_cache", layout.blocks * shape.block_bytes)
        self.layers: list[list[Job]] = []
        self.head: list[list[Job]] = []
        self.tokens = storage.array("tokens", np.int32, PASS_ROWS)
        self.positions = storage.array("positions", np.int32, PASS_ROWS)
        self.tables = {
            window: storage.array(("tables", window), np.int32, PASS_ROWS)
            for window in shape.windows
        }
        self.pages = storage.array(
            "pages", np.int32, self._capacity.sequences * shape.table_entries
        )
        self.rotations: dict[tuple[Rope, int], Floats] = {}  # by RoPE and head size

    def embed(self, table: Matrix, next_norm: Norm, scale: float = 1.0) -> Rows:
        self.residual = self._activations("residual", table.columns)
        weights = self._storage.weights[table]
        call = Call(
            embed,
            table.type,
            weights=weights,
            blocks=weights.shape[1],
            tokens=self.tokens,
            scale=float(scale),
            out=self.residual,
        )
        self.layers.append([Job(call)])
        return _normed(self.residual, next_norm)

    def qkv(self, x: Rows, attention: Attention) -> Rows:
        matrices = {"q": attention.q, "k": attention.k, "v": attention.v}
        q, k, v = outs = [self._activations(name, m.rows) for name, m in matrices.items()]
        biases: list[Floats | None] = [None] * 3
        if attention.bias is not None:
            biases = [
                *map(_padded, np.split(attention.bias, [attention.q.rows, -attention.v.rows]))
            ]
        self.layers += self._multiply(x, *map(Product, matrices.values(), outs, biases))

        size, norms = attention.head_size, attention.head_norms or ()
        rotations = self._storage.array(attention.rope, np.float32, PASS_ROWS, size // 2, 2)
        self.rotations[attention.rope, size] = rotations
        call = Call(
            rotate_and_store,
            self._heads(attention),
            bool(norms),
            q=q,
            k=k,
            v=v,
            gains=np.array([norm.gain for norm in norms], np.float32),
            epsilons=np.array([norm.epsilon for norm in norms], np.float32),
            rotations=rotations,
            **self._paging(attention),
        )
        self.layers.append([Job(call, attention.kv_heads)])
        return _plain(q)

    def attend(self, q: Rows, attention: Attention) -> Rows:
        heads = self._heads(attention)
        out = self._activations("mixed", attention.q.rows)
        call = Call(
            attend,
            heads,
            q=q.values,
            scale=float(attention.scale),
            window=attention.window or self._capacity.context,
            out=out,
            **self._paging(attention),
        )
        self.layers.append([Job(call, heads.count // heads.together)])
        return _plain(out)

    def gate_up(self, x: Rows, gate: Matrix, up: Matrix, activation: Activation = "silu") -> Rows:
        gates, ups = self._activations("gate", gate.rows), self._activations("up", up.rows)
        self.layers += self._multiply(x, Product(gate, gates), Product(up, ups))
        return Rows(gates, partial(Call, encode_gated, activation, gate=gates, up=ups))

    def project(
        self,
        x: Rows,
        inputs: Rows,
        weight: Matrix,
        next_norm: Norm,
        scale: float = 1.0,
        post_norm: Norm | None = None,
    ) -> Rows:
        if post_norm is None:
            self.layers += self._multiply(inputs, Product(weight, x.values, x.values, scale))
        else:
            update = self._activations("update", weight.rows)
            self.layers += self._multiply(inputs, Product(weight, update))
            call = Call(
                add_normed,
                x=x.values,
                update=update,
                gain=_padded(post_norm.gain),
                epsilon=float(post_norm.epsilon),
                scale=float(scale),
                width=weight.rows,
            )
            self.layers.append([Job(call)])
        return _normed(x.values, next_norm)

    def logits(
        self, x: Rows, weight: Matrix, usable: NDArray[np.bool_], scale: float = 1.0
    ) -> Rows:
        rows = self._capacity.sequences
        self.sampled = self._storage.activations("sampled", rows, weight.columns)
        out = self._storage.activations("logits", rows, weight.rows)
        mask = _padded(np.where(usable, np.float32(0), np.float32(-np.inf)))
        inputs = Rows(self.sampled, partial(x.encode, x=self.sampled))
        self.head = self._multiply(inputs, Product(weight, out, mask, scale))
        return _plain(out[:, : weight.rows])

    def _multiply(self, inputs: Rows, *products: Product) -> list[list[Job]]:
        """Two phases: to encode the inputs in each form that is needed, and to multiply."""
        encoders, multipliers = {}, []
        for product in products:
            weight, weights = product.weight, self._storage.weights[product.weight]
            quantized = isinstance(FORMATS[weight.type], Quantized)
            shape = len(inputs.values), -(-weight.columns // SPAN), record_bytes(quantized)
            records = self._storage.array("records", np.uint8, *shape)
            encoders[quantized] = Job(inputs.encode(quantized, width=weight.columns, out=records))
            base = product.base
            if base is None:
                base = self._storage.activations("zeros", 1, weight.rows)[0]
            call = Call(
                multiply,
                weight.type,
                weights=weights,
                blocks=weights.shape[1],
                inputs=records,
                scale=float(product.scale),
                base=base,
                base_stride=base.shape[1] if base.ndim == 2 else 0,
                out=product.out,
                out_stride=product.out.shape[1],
            )
            multipliers.append(Job(call, len(weights), TILE))
        return [list(encoders.values()), multipliers]

    def _activations(self, name: str, width: int) -> Floats:
        return self._storage.activations(name, PASS_ROWS, width)

    def _heads(self, attention: Attention) -> Heads:
        shape = attention.head_size, attention.heads, attention.kv_heads
        return Heads(*shape, self._capacity.kv_type, self._shape.page_stride(attention))

    def _paging(self, attention: Attention) -> dict[str, NDArray[np.integer]]:
        return {
            "positions": self.positions,
            "tables": self.tables[attention.window],
            "pages": self.pages,
            "cache": self._kv_cache[self._shape.offset(attention, self._blocks) :],
        }


def _plain(values: Floats) -> Rows:
    return Rows(values, partial(Call, encode, x=values))


def _normed(values: Floats, norm: Norm) -> Rows:
    gain, epsilon = _padded(norm.gain), float(norm.epsilon)
    return Rows(values, partial(Call, encode_normed, x=values, gain=gain, epsilon=epsilon))


def _padded(vector: Floats) -> Floats:
    padded = np.zeros(len(vector) + -len(vector) % SPAN, np.float32)
    padded[: len(vector)] = vector
    return padded
