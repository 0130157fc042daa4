"""A pooling model's operations on a GPU: each records the launches that compute it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ggufleet.errors import DeviceError
from ggufleet_kernels.cuda.attention import pad_bias, pad_parts, rope_table
from ggufleet_kernels.cuda.builder import GraphBuilder, Value
from ggufleet_kernels.cuda.layout import HEADROOM, TILE, ceil_div, round_up
from ggufleet_kernels.cuda.program import Buffer, Define, Kernel
from ggufleet_kernels.pooling_ops import Embeddings, Pooler, StreamNorm
from ggufleet_kernels.weights import Attention, Floats, Matrix

QUERY_TILE = 64  # queries that a block of packed_attention.cu takes, and keys too
_HEAD_SIZES = 16, 32, 64, 128
_NORM_ROWS = 4  # in a block of packed_norm.cu


class PoolingRecorder:
    """PoolingOps that add to `graph.launches`, the last of which writes `results`."""

    def __init__(self, graph: GraphBuilder, results: Buffer) -> None:
        self.graph = graph
        self._storage = graph.storage
        self._results = results
        self._update = graph.storage.activations("floats", graph.storage.width, 4)

    def embed(self, embeddings: Embeddings, norm: StreamNorm) -> Value:
        graph, table = self.graph, embeddings.table
        if table.columns % 4:
            raise _unsupported(f"rows are {table.columns} wide", "multiples of 4")
        arguments = (
            self._storage.matrix(table),
            self._floats("position embeddings", embeddings, embeddings.positions),
            self._floats("segment embeddings", embeddings, embeddings.segments),
            self._update,
        )
        kernel = Kernel.of("packed_embed", FORMAT=table.type.name, **graph.activations)
        graph.launch("embed", kernel, (graph.rows, 1, 1), 128, arguments)
        return self._add_update(norm, first=True)

    def attend(self, x: Value, attention: Attention, causal: bool) -> Value:
        graph, size = self.graph, attention.head_size
        if size not in _HEAD_SIZES:
            raise _unsupported(f"heads are {size} wide", ", ".join(map(str, _HEAD_SIZES)))
        k_begin, v_begin, row_size = accumulate(round_up(m.rows, TILE) for m in attention.matrices)
        qkv = self._storage.activations("packed Q, K and V", row_size, 2)
        self._qkv(x, attention, v_begin, qkv)

        shared_bytes = 2 * 2 * QUERY_TILE * (size + 8) * 2  # two stages, each of keys and values
        kernel = Kernel.of(
            "packed_attention",
            HEAD_SIZE=size,
            HEADS=attention.heads,
            KV_HEADS=attention.kv_heads,
            CAUSAL=causal,
            K_BEGIN=k_begin,
            V_BEGIN=v_begin,
            ROW_SIZE=row_size,
            RESIDENT=4 if size <= 64 else 2,
            SHARED_BYTES=shared_bytes,
            SCALE=attention.scale,
            WINDOW=0,
            **graph.activations,
        )
        out = self._storage.activations("attended", attention.q.rows, 2)
        grid = ceil_div(graph.rows, QUERY_TILE) * attention.heads, 1, 1
        graph.launch("attention", kernel, grid, 128, (qkv, out), shared_bytes)
        return Value(out, attention.q.rows)

    def up(self, x: Value, weight: Matrix, bias: Floats) -> Value:
        out = self._storage.activations("hidden", weight.rows, 2)
        arguments = self._floats("bias", weight, bias), out
        self.graph.matmul("up", x, (weight,), "EXACT_GELU", arguments)
        return Value(out, weight.rows, HEADROOM)

    def gate_up(self, x: Value, gate: Matrix, up: Matrix) -> Value:
        out = self._storage.activations("hidden", gate.rows, 2)
        self.graph.matmul("gate_up", x, (gate, up), "GATED", (out,), {"ACTIVATION": "silu"})
        return Value(out, gate.rows, HEADROOM)

    def project(
        self, x: Value, inputs: Value, weight: Matrix, bias: Floats | None, norm: StreamNorm
    ) -> Value:
        arguments = self._floats("bias", weight, bias), self._update
        self.graph.matmul(f"project {weight.columns}", inputs, (weight,), "FLOATS", arguments)
        return self._add_update(norm, first=False)

    def pool(self, x: Value, pooler: Pooler) -> Value:
        graph, head = self.graph, pooler.head
        kernel = Kernel.of(
            "packed_pool",
            ROWS=pooler.rows,
            RANKED=head is not None,
            BIAS=head.bias if head else 0.0,
            **graph.activations,
        )
        parts: Sequence[Floats | None] = (
            (head.dense, head.dense_bias, head.output) if head else (None,) * 3
        )
        weights = [self._floats("rank head", (head, i), part) for i, part in enumerate(parts)]
        arguments = self._storage.residual, *weights, self._results
        graph.launch("pool", kernel, (graph.sequences, 1, 1), 1024, arguments)
        return Value(self._results, 1 if head else x.columns)

    def _qkv(self, x: Value, attention: Attention, v_begin: int, out: Buffer) -> None:
        storage, rotated = self._storage, len(attention.rope.frequencies) > 0
        defines: dict[str, Define] = {
            "HEAD_SIZE": attention.head_size,
            "V_BEGIN": v_begin,
            "ROTATED": rotated,
        }
        bias = gains = None
        if (values := attention.bias) is not None:
            bias = storage.constant("bias", attention, lambda: pad_bias(values, attention))
        if norms := attention.head_norms:
            parts = [
                np.resize(n.gain, m.rows) for n, m in zip(norms, attention.matrices, strict=False)
            ]
            gains = storage.constant("head gains", attention, lambda: pad_parts(parts))
            defines["HEAD_EPSILON"] = norms[0].epsilon
        arguments = bias, gains, rope_table(storage, attention) if rotated else None, out
        self.graph.matmul("qkv", x, attention.matrices, "PACKED_QKV", arguments, defines)

    def _add_update(self, norm: StreamNorm, first: bool) -> Value:
        graph, storage = self.graph, self._storage
        kernel = Kernel.of(
            "packed_norm",
            EPSILON=norm.epsilon,
            FIRST=first,
            LAYER_NORM=norm.bias is not None,
            IN_PLACE=norm.in_place,
            **graph.activations,
        )
        out = storage.activations("normed", storage.width, 2)
        gain, bias = self._floats("gain", norm, norm.gain), self._floats("bias", norm, norm.bias)
        arguments = self._update, gain, bias, storage.residual, out
        grid = ceil_div(graph.rows, _NORM_ROWS), 1, 1
        graph.launch("norm", kernel, grid, 32 * _NORM_ROWS, arguments)
        return Value(out, storage.width)

    def _floats(self, name: str, owner: object, values: Floats | None) -> Buffer | None:
        return None if values is None else self._storage.constant(name, owner, lambda: values)


def _unsupported(found: str, taken: str) -> DeviceError:
    return DeviceError(f"this model's {found}; the CUDA kernels take {taken}; use --device cpu")
