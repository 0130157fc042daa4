"""Turns a pooling model's `forward` into jobs for the kernels."""

from functools import partial

import numpy as np

from ggufleet_kernels.cpu.builder import Builder, Matmul, Rows, pad
from ggufleet_kernels.cpu.native.matmul import embed
from ggufleet_kernels.cpu.native.packed import (
    add_and_norm,
    add_looked_up,
    attend_packed,
    encode_gelu,
    rotate_heads,
)
from ggufleet_kernels.cpu.program import Call, Job
from ggufleet_kernels.cpu.storage import Storage
from ggufleet_kernels.pooling_backend import PackedStep
from ggufleet_kernels.pooling_ops import Embeddings, Pooler, StreamNorm
from ggufleet_kernels.reference.pooling import pool_rows
from ggufleet_kernels.weights import Attention, Floats, Matrix, Rope


class PoolingRecorder:
    """PoolingOps that record one program, `layers`, for a pass of up to `rows` rows.

    Call `describe` before a pass and `results` after it. An operation's `x` is the stream's norm.
    """

    def __init__(self, storage: Storage, rows: int) -> None:
        self.layers = Builder(storage, rows)
        self._storage = storage
        self._tokens, self._positions, self._segments, self._lengths = (
            storage.array(name, np.int32, rows)
            for name in ("tokens", "positions", "segments", "lengths")
        )
        self._rotations: dict[tuple[Rope, int], Floats] = {}

    def describe(self, step: PackedStep) -> None:
        rows = len(step.tokens)
        self._tokens[:rows], self._lengths[:rows] = step.tokens, step.lengths.repeat(step.lengths)
        self._positions[:rows], self._segments[:rows] = step.places()
        for (rope, head_size), rotations in self._rotations.items():
            rotations[:rows] = rope.table(self._positions[:rows], head_size)

    def results(self, step: PackedStep) -> Floats:
        with np.errstate(all="ignore"):  # The worker reports a result that is not finite.
            return pool_rows(self._stream[:, : self._width], step.bounds, self._pooler)

    def embed(self, embeddings: Embeddings, norm: StreamNorm) -> Floats:
        layers, table = self.layers, embeddings.table
        self._width = table.columns
        self._stream = layers.activations("residual", table.columns)
        weights = self._storage.weights[table]
        call = Call(
            embed,
            table.type,
            weights=weights,
            blocks=weights.shape[1],
            tokens=self._tokens,
            scale=1.0,
            out=self._stream,
        )
        layers.phase(Job(call))
        for rows, indices in (
            (embeddings.positions, self._positions),
            (embeddings.segments, self._segments),
        ):
            if rows is not None:
                arguments = {"x": self._stream, "table": pad(rows), "indices": indices}
                layers.phase(Job(Call(add_looked_up, **arguments, width=self._width)))
        return self._norm(None, norm)

    def attend(self, x: Floats, attention: Attention, causal: bool) -> Rows:
        layers, size = self.layers, attention.head_size
        weights = dict(zip("qkv", attention.matrices, strict=True))
        outs = {name: layers.activations(name, weight.rows) for name, weight in weights.items()}
        biases: list[Floats | None] = [None] * 3
        if attention.bias is not None:
            ends = attention.q.rows, attention.q.rows + attention.k.rows
            biases = [pad(bias) for bias in np.split(attention.bias, ends)]
        layers.matmul(Rows.plain(x), *map(Matmul, weights.values(), outs.values(), biases))
        if len(attention.rope.frequencies):
            layers.phase(
                *(self._rotating(attention, part, outs[name]) for part, name in enumerate("qk"))
            )
        out = layers.activations("mixed", attention.q.rows)
        call = Call(
            attend_packed,
            *(size, attention.heads, attention.kv_heads, causal),
            **outs,
            scale=float(attention.scale),
            positions=self._positions,
            lengths=self._lengths,
            out=out,
        )
        layers.phase(Job(call, attention.heads))
        return Rows.plain(out)

    def up(self, x: Floats, weight: Matrix, bias: Floats) -> Rows:
        ups = self.layers.activations("up", weight.rows)
        self.layers.matmul(Rows.plain(x), Matmul(weight, ups, pad(bias)))
        return Rows(partial(Call, encode_gelu, x=ups))

    def gate_up(self, x: Floats, gate: Matrix, up: Matrix) -> Rows:
        gates, ups = (self.layers.activations(name, up.rows) for name in ("gate", "up"))
        self.layers.matmul(Rows.plain(x), Matmul(gate, gates), Matmul(up, ups))
        return Rows.gated(gates, ups, "silu")

    def project(
        self, x: Floats, inputs: Rows, weight: Matrix, bias: Floats | None, norm: StreamNorm
    ) -> Floats:
        self.layers.matmul(inputs, Matmul(weight, self._stream, self._stream))
        return self._norm(bias, norm)

    def pool(self, x: Floats, pooler: Pooler) -> Floats:
        """Pooling is too little work to be worth a kernel, so `results` leaves it to NumPy."""
        self._pooler = pooler
        return x

    def _rotating(self, attention: Attention, part: int, heads: Floats) -> Job:
        """The job that norms and rotates Q (0) or K (1)."""
        size, rope = attention.head_size, attention.rope
        table = self._storage.array(rope, np.float32, self.layers.rows, size // 2, 2)
        norm = attention.head_norms[part] if attention.head_norms else None
        call = Call(
            rotate_heads,
            *(size, norm is not None),
            x=heads,
            width=attention.matrices[part].rows,
            gain=self._padded(norm.gain if norm else None),
            epsilon=float(norm.epsilon if norm else 0),
            rotations=self._rotations.setdefault((rope, size), table),
        )
        return Job(call)

    def _norm(self, term: Floats | None, norm: StreamNorm) -> Floats:
        out = self._stream if norm.in_place else self.layers.activations("normed", self._width)
        call = Call(
            add_and_norm,
            norm.bias is not None,
            x=self._stream,
            term=self._padded(term),
            gain=pad(norm.gain),
            bias=self._padded(norm.bias),
            epsilon=float(norm.epsilon),
            width=self._width,
            out=out,
        )
        self.layers.phase(Job(call))
        return out

    def _padded(self, vector: Floats | None) -> Floats:
        return self.layers.zeros(self._width) if vector is None else pad(vector)
