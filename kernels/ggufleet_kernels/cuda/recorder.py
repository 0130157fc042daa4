"""The operations on a GPU: each records the launches that compute it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import CANDIDATES, GREEDY_BELOW, MAX_ALTERNATIVES
from ggufleet_kernels.cuda import layout
from ggufleet_kernels.cuda.inputs import QUERY_ROWS, SEGMENT, most_parts, step_words
from ggufleet_kernels.cuda.layout import CHUNK, HEADROOM, PANEL_ROWS, TILE, ceil_div, round_up
from ggufleet_kernels.cuda.program import Buffer, Kernel, Launch, Target
from ggufleet_kernels.cuda.storage import Storage
from ggufleet_kernels.cuda.tiling import Shape, tile_attention, tile_product
from ggufleet_kernels.weights import Activation, Attention, Floats, Matrix, Norm

_SLICE = 16384  # logits for a block of select.cu
Define = int | float | str


@dataclass(frozen=True)
class Value:
    """An operation's result. As the input of a product it is tiled halves."""

    buffer: Buffer
    columns: int
    scale: float = 1.0  # what the stored numbers must be multiplied by
    # Of the residual stream only, whose `buffer` holds x * gain: see src/activations.cuh.
    stats: Buffer | None = None
    epsilon: float | None = None


class Recorder:
    """Ops for a step of up to `rows` rows, each of its own sequence if `decoding`.

    Run `launches` in order to compute it.
    """

    def __init__(self, storage: Storage, target: Target, rows: int, decoding: bool) -> None:
        self.launches: list[Launch] = []
        self.task_rows = QUERY_ROWS  # tokens that one block of attention can take
        self._storage = storage
        self._target = target
        self._rows = rows
        self._decoding = decoding
        self._samples = min(rows, storage.capacity.sequences)
        self._activations: dict[str, Define] = {}

    def embed(self, table: Matrix, next_norm: Norm, scale: float = 1.0) -> Value:
        self._activations = {
            "CAPACITY": self._storage.rows,
            "WIDTH": table.columns,
            "HEADROOM": HEADROOM,
        }
        x, residual = self._residual(next_norm, None)
        kernel = Kernel.of("embed", FORMAT=table.type.name, SCALE=scale, **self._activations)
        arguments = *self._tokens(), self._storage.matrix(table), *residual
        self._launch("embed", kernel, (self._rows, 1, 1), 1024, arguments)
        return x

    def qkv(self, x: Value, attention: Attention) -> Value:
        storage, size = self._storage, attention.head_size
        matrices = attention.q, attention.k, attention.v
        context = storage.capacity.context
        rope = storage.constant(
            "RoPE table",
            (attention.rope, size),
            lambda: attention.rope.table(np.arange(context, dtype=np.int32), size),
        )
        q = Value(storage.activations("queries", attention.q.rows, 2), attention.q.rows)
        heads = q.buffer, storage.cache(attention), rope
        bias = None
        if (values := attention.bias) is not None:
            bias = storage.constant("bias", attention, lambda: _pad_parts(values, matrices))

        if attention.head_norms is None:
            self._matmul("qkv", x, matrices, "QKV", (bias, *heads), self._heads(attention))
            return q
        floats = storage.activations("floats", sum(round_up(m.rows, TILE) for m in matrices), 4)
        self._matmul("qkv", x, matrices, "FLOATS", (bias, floats))
        q_norm, k_norm = attention.head_norms
        kernel = Kernel.of(
            "norm_heads",
            Q_EPSILON=q_norm.epsilon,
            K_EPSILON=k_norm.epsilon,
            **self._heads(attention),
        )
        grid = self._rows, ceil_div(attention.heads + 2 * attention.kv_heads, 4), 1
        arguments = floats, self._gain(q_norm), self._gain(k_norm), *heads
        self._launch("norm_heads", kernel, grid, 128, arguments)
        return q

    def attend(self, q: Value, attention: Attention) -> Value:
        storage, target, size = self._storage, self._target, attention.head_size
        group = attention.heads // attention.kv_heads
        kv_type = storage.capacity.kv_type
        tiling = tile_attention(size, group, kv_type, self._rows, self._decoding, target)
        self.task_rows = min(self.task_rows, QUERY_ROWS // group)
        kernel = Kernel.of(
            "attention",
            DECODING=tiling.decoding,
            USE_WGMMA=tiling.wgmma,
            SLOTS=tiling.slots,
            RESIDENT=tiling.resident,
            SHARED_BYTES=tiling.shared_bytes,
            SEGMENT=SEGMENT,
            SCALE=attention.scale,
            WINDOW=attention.window or 0,
            **self._heads(attention),
            **self._activations,
        )
        out = storage.activations("attended", q.columns, 2)
        parts = most_parts(storage.capacity)
        arguments = (
            *(q.buffer, storage.cache(attention), out),
            storage.scratch("attention parts", parts * attention.heads * (size + 4) * 4),
            self._counters(parts * attention.kv_heads),
            storage.progress,
        )
        grid = tiling.resident * target.multiprocessors, 1, 1
        self._launch("attention", kernel, grid, 128, arguments, tiling.shared_bytes)
        return Value(out, q.columns)

    def gate_up(self, x: Value, gate: Matrix, up: Matrix, activation: Activation = "silu") -> Value:
        out = self._storage.activations("hidden", gate.rows, 2)
        self._matmul("gate_up", x, (gate, up), "GATED", (out,), {"ACTIVATION": activation})
        return Value(out, gate.rows, HEADROOM)

    def project(
        self,
        x: Value,
        inputs: Value,
        weight: Matrix,
        next_norm: Norm,
        scale: float = 1.0,
        post_norm: Norm | None = None,
    ) -> Value:
        new, residual = self._residual(next_norm, x)
        label = f"project {weight.columns}"
        if post_norm is None:
            inputs = Value(inputs.buffer, inputs.columns, inputs.scale * scale, x.stats)
            self._matmul(label, inputs, (weight,), "RESIDUAL", residual)
            return new
        floats = self._storage.activations("floats", weight.rows, 4)
        self._matmul(label, inputs, (weight,), "FLOATS", (None, floats))
        kernel = Kernel.of(
            "add_normed", EPSILON=post_norm.epsilon, SCALE=scale, **self._activations
        )
        arguments = floats, self._gain(post_norm), *residual
        self._launch("add_normed", kernel, (self._rows, 1, 1), 1024, arguments)
        return new

    def logits(
        self, x: Value, weight: Matrix, usable: NDArray[np.bool_], scale: float = 1.0
    ) -> Value:
        storage = self._storage
        sampled = Value(
            storage.activations("sampled", x.columns, 2),
            x.columns,
            scale,
            self._stats("sampled", x.columns),
            x.epsilon,
        )
        arguments = x.buffer, x.stats, sampled.buffer, sampled.stats
        kernel = Kernel.of("gather", **self._activations)
        self._launch("gather", kernel, (self._samples, 1, 1), 512, arguments)

        mask = storage.constant("usable tokens", weight, lambda: usable.astype(np.float32))
        out = storage.scratch("logits", storage.capacity.sequences * mask.nbytes)
        self._matmul("logits", sampled, (weight,), "LOGITS", (mask, out))
        return Value(out, weight.rows)

    def select(self, logits: Value) -> None:
        """Fills `storage.proposals`."""
        storage, tokens = self._storage, round_up(logits.columns, TILE)
        slices, most = ceil_div(tokens, _SLICE), storage.capacity.sequences
        storage.scratch("step", 4 * step_words(storage.capacity, tokens))
        kernel = Kernel.of(
            "select",
            TOKENS=tokens,
            SLICE=_SLICE,
            CANDIDATES=CANDIDATES,
            ALTERNATIVES=MAX_ALTERNATIVES,
            GREEDY_BELOW=GREEDY_BELOW,
        )
        arguments = (
            logits.buffer,
            storage.scratch("adjusted logits", logits.buffer.nbytes),
            storage.scratch("logit slices", most * slices * (24 + 8 * MAX_ALTERNATIVES)),
            *(self._counters(most), *self._tokens(), storage.proposals),
        )
        self._launch("select", kernel, (slices, self._samples, 1), 1024, arguments)

    def _matmul(
        self,
        label: str,
        inputs: Value,
        matrices: Sequence[Matrix],
        epilogue: str,
        arguments: Sequence[Buffer | None],
        defines: dict[str, Define] | None = None,
    ) -> None:
        storage, target = self._storage, self._target
        tiles = [ceil_div(matrix.rows, TILE) for matrix in matrices]
        shape = Shape(
            tiles=ceil_div(matrices[0].rows, PANEL_ROWS) if epilogue == "GATED" else sum(tiles),
            chunks=ceil_div(inputs.columns, CHUNK),
            chunk_bytes=max(map(layout.chunk_bytes, matrices)),
        )
        rows = self._samples if epilogue == "LOGITS" else self._rows
        tiling = tile_product(shape, rows, target)
        three = [*matrices, matrices[0], matrices[0]][:3]
        finish: dict[str, Define] = {
            **(defines or {}),
            **self._activations,
            **({} if inputs.epsilon is None else {"EPSILON": inputs.epsilon}),
            f"EPILOGUE_{epilogue}": 1,
            "SCALE": inputs.scale,
            "SEGMENTS": tiling.segments,
            "TILES": shape.tiles,
        }
        kernel = Kernel.of(
            "matmul",
            CHUNKS=shape.chunks,
            BLOCKS=tiling.blocks,
            COMBINE=tiling.combine,
            TOKENS=tiling.tokens,
            STAGES=tiling.stages,
            THREADS=tiling.threads,
            RESIDENT=tiling.resident,
            SHARED_BYTES=tiling.shared_bytes,
            HOPPER=target.hopper,
            USE_WGMMA=tiling.wgmma,
            **{f"FORMAT_{i}": matrix.type.name for i, matrix in enumerate(three)},
            **{f"TILES_{i}": count for i, count in enumerate([*tiles, 0][:2])},
            **finish,
        )
        grid = tiling.blocks, ceil_div(rows, tiling.tokens), shape.tiles
        partial_bytes = rows * tiling.segments * shape.tiles * TILE * 4
        partials = storage.scratch("partial products", partial_bytes) if tiling.blocks > 1 else None
        ending = partials, inputs.stats, *arguments
        counters = self._counters(grid[1] * grid[2])
        arguments = inputs.buffer, *map(storage.matrix, three), counters, *ending
        self._launch(label, kernel, grid, tiling.threads, arguments, tiling.shared_bytes)
        if tiling.combine:
            grid = 1, ceil_div(rows, 16), shape.tiles
            self._launch(label, Kernel.of("combine", **finish), grid, 256, ending)

    def _launch(
        self,
        label: str,
        kernel: Kernel,
        grid: tuple[int, int, int],
        threads: int,
        arguments: Sequence[Buffer | None],
        shared_bytes: int = 0,
    ) -> None:
        arguments = self._storage.step, *arguments
        self.launches.append(Launch(label, kernel, grid, threads, arguments, shared_bytes))

    def _residual(self, norm: Norm, old: Value | None) -> tuple[Value, tuple[Buffer | None, ...]]:
        """The next residual stream, and a kernel's arguments for writing it."""
        width = len(norm.gain)
        # A kernel reads the old statistics while it writes the new, so two buffers take turns.
        even, odd = self._stats("even", width), self._stats("odd", width)
        stats = odd if old and old.stats is even else even
        x = self._storage.activations("residual", width, 4)
        gained = self._storage.activations("gained", width, 2)
        return Value(gained, width, 1.0, stats, norm.epsilon), (x, gained, stats, self._gain(norm))

    def _stats(self, name: str, width: int) -> Buffer:
        return self._storage.scratch(
            f"{name} statistics", self._storage.rows * layout.row_stats_bytes(width)
        )

    def _heads(self, attention: Attention) -> dict[str, Define]:
        return {
            "HEAD_SIZE": attention.head_size,
            "HEADS": attention.heads,
            "KV_HEADS": attention.kv_heads,
            "KV_Q8": self._storage.capacity.kv_type == "q8_0",
        }

    def _gain(self, norm: Norm) -> Buffer:
        return self._storage.constant("gain", norm, lambda: norm.gain)

    def _tokens(self) -> tuple[Buffer, Buffer]:
        """The last step's guesses, and this step's input tokens."""
        guesses = self._storage.scratch("guesses", 4 * self._storage.capacity.sequences)
        return guesses, self._storage.scratch("input tokens", 4 * self._storage.rows)

    def _counters(self, count: int) -> Buffer:
        """Every kernel leaves these at zero, so all can share them."""
        return self._storage.scratch("counters", 4 * count)


def _pad_parts(bias: Floats, matrices: Sequence[Matrix]) -> Floats:
    parts = np.split(bias, np.cumsum([matrix.rows for matrix in matrices[:-1]]))
    return np.concatenate([np.pad(part, (0, -len(part) % TILE)) for part in parts])


def repack_kernel(matrix: Matrix) -> Kernel:
    return Kernel.of("repack", **layout.repack_defines(matrix))
