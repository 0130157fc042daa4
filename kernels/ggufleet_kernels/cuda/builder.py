"""Collects one graph's launches, with what every kind of layer needs to describe its own."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ggufleet_kernels.cache_shape import head_page_bytes
from ggufleet_kernels.cuda import layout
from ggufleet_kernels.cuda.layout import CHUNK, HEADROOM, PANEL_ROWS, TILE, ceil_div, round_up
from ggufleet_kernels.cuda.prefetching import (
    MATRICES,
    Burst,
    Keys,
    Role,
    Source,
    Weights,
    habit_of,
    pieces_of,
)
from ggufleet_kernels.cuda.program import Argument, Buffer, Define, Kernel, Launch, Target, Within
from ggufleet_kernels.cuda.sampled_tail import Tail
from ggufleet_kernels.cuda.storage import Storage
from ggufleet_kernels.cuda.tiling import WIDE, MatmulShape, PersistentTiling, tile_matmul
from ggufleet_kernels.weights import Matrix, Norm

_PREFETCH_TABLE = slice(3 + MATRICES, 4 + 2 * MATRICES)  # among its arguments
_NEAR = 2  # launches, within which what a matmul prefetched is still in L2
_WIDE_TYPES = "Q4_K", "Q6_K"  # Before adding one, read the warning in src/matmul_wide.cu.


@dataclass(frozen=True)
class Value:
    """An operation's result. As the input of a matmul it is tiled fp16."""

    buffer: Buffer
    columns: int
    scale: float = 1.0  # what the stored numbers must be multiplied by
    # Of the residual stream only, whose `buffer` holds x * gain: see src/activations.cuh.
    stats: Buffer | None = None
    epsilon: float | None = None


class _Prefetcher(NamedTuple):
    place: int  # among the launches
    bursts: tuple[Burst, ...]
    weights: Weights
    keys: Keys | None
    pieces: int


class GraphBuilder:
    """For a step of up to `rows` rows, each of its own sequence if `decoding`.

    From `tail` on, only the sampled rows are needed: see sampled_tail.py.
    """

    def __init__(
        self,
        storage: Storage,
        target: Target,
        rows: int,
        decoding: bool,
        tail: Tail | None = None,
    ) -> None:
        self.launches: list[Launch] = []
        self.storage = storage
        self.target = target
        self.rows = rows
        self.decoding = decoding
        self.sequences = min(rows, storage.capacity.samples)  # and sampled rows
        self.tail = tail if rows >= 2 * self.sequences and rows > TILE else None
        self.only_sampled = False  # see `gather`
        self._stream = storage.residual
        self._prefetcher: _Prefetcher | None = None  # the last launch that can prefetch
        self.activations: dict[str, Define] = {
            "CAPACITY": storage.rows,
            "WIDTH": storage.width,
            "HEADROOM": HEADROOM,
        }
        """The macros of src/activations.cuh."""

    def launch(
        self,
        label: str,
        kernel: Kernel,
        grid: tuple[int, int, int],
        threads: int,
        arguments: Sequence[Argument],
        shared_bytes: int = 0,
    ) -> None:
        """Every kernel takes the step before `arguments`."""
        arguments = self.storage.step, *arguments
        self.launches.append(Launch(label, kernel, grid, threads, arguments, shared_bytes))

    def matmul(
        self,
        label: str,
        inputs: Value,
        matrices: Sequence[Matrix],
        epilogue: str,
        arguments: Sequence[Argument],
        defines: Mapping[str, Define] | None = None,
    ) -> None:
        """Multiply by each matrix, and finish as src/epilogues.cuh says. Outputs lie end to end,
        each padded to a whole tile.
        """
        storage, target = self.storage, self.target
        tiles = [ceil_div(matrix.rows, TILE) for matrix in matrices]
        shape = MatmulShape(
            tiles=ceil_div(matrices[0].rows, PANEL_ROWS) if epilogue == "GATED" else sum(tiles),
            chunks=ceil_div(inputs.columns, CHUNK),
            chunk_bytes=max(map(layout.chunk_bytes, matrices)),
            gated=epilogue == "GATED",
            fits_wide=epilogue == "RESIDUAL" and matrices[0].type.name in _WIDE_TYPES,
        )
        rows = self.rows
        tiling = tile_matmul(shape, rows, storage.rows, target)
        padded = [*matrices, *[matrices[0]] * (MATRICES - len(matrices))]
        weights = [storage.matrix(matrix) for matrix in padded]
        macros: dict[str, Define] = {
            "CHUNKS": shape.chunks,
            "TOKENS": tiling.tokens,
            "STAGES": tiling.stages,
            "HOPPER": target.hopper,
            "MATRICES": len(matrices),
            **{f"FORMAT_{i}": matrix.type.name for i, matrix in enumerate(padded)},
            **{f"BEGIN_{i}": sum(tiles[:i]) for i in range(1, MATRICES)},
            **self.finishing(inputs, epilogue, tiling.splits, shape.tiles),
            **(defines or {}),
        }
        if isinstance(tiling, PersistentTiling):
            blocked = tiling.kernel == "matmul_wide" and self._follows_wide_gate(inputs)
            if blocked:
                self._have_gate_store_blocked()
            kernel = Kernel.of(
                tiling.kernel,
                BLOCKED=blocked,
                CLUSTER=tiling.cluster,
                BAND=tiling.band,
                LEAST_SAVING=tiling.least_saving,
                ONE_ROW_TILE=rows <= tiling.tokens,
                SHARED_BYTES=target.shared_per_block,
                USE_WGMMA=True,
                **macros,
            )
            handed = self.handed(tiling.blocks * tiling.tokens * TILE * 4)
            arguments = inputs.buffer, *weights, handed, inputs.stats, *arguments
            grid = tiling.blocks, 1, 1
            self.launch(label, kernel, grid, 384, arguments, target.shared_per_block)
            return

        habit = habit_of(self._role(epilogue) if tiling.prefetches else "other", rows)
        kernel = Kernel.of(
            "matmul",
            STARTS_NEXT_EARLY=habit.starts_next_early,
            BLOCKS=tiling.blocks,
            PREFETCHES=tiling.prefetches,
            THREADS=tiling.threads,
            RESIDENT=tiling.resident,
            SHARED_BYTES=tiling.shared_bytes,
            USE_WGMMA=tiling.wgmma,
            **macros,
        )
        handed_rows = round_up(rows, 8) * (tiling.blocks > 1)  # split_sums.cuh's fragments have 8
        handed = self.handed(handed_rows * tiling.splits * shape.tiles * TILE * 4)
        no_table = [None] * (MATRICES + 1)
        arguments = inputs.buffer, *weights, handed, *no_table, inputs.stats, *arguments
        grid = tiling.blocks, ceil_div(rows, tiling.tokens), shape.tiles
        self.launch(label, kernel, grid, tiling.threads, arguments, tiling.shared_bytes)
        if tiling.prefetches:
            sizes = tuple(
                (ceil_div(matrix.rows, PANEL_ROWS), PANEL_ROWS * layout.chunk_bytes(matrix))
                for matrix in matrices
            )
            own, place = Weights(sizes, shape.chunks, tiling.blocks), len(self.launches) - 1
            if (before := self._prefetcher) and place - before.place <= _NEAR:
                self._prefetch(before, own, weights)
            keys = self._keys(macros) if epilogue == "QKV" and self.decoding else None
            self._prefetcher = _Prefetcher(place, habit.bursts, own, keys, tiling.prefetches)
            self._prefetch(self._prefetcher, None, weights)

    def handed(self, nbytes: int) -> Buffer:
        """The buffer of src/handover.cuh, which every kernel leaves as zeros."""
        return self.storage.scratch("handed sums", max(nbytes, TILE * 4))

    def _follows_wide_gate(self, hidden: Value) -> bool:
        """Whether the last launch is gate and up, making `hidden` in the widest tiles."""
        last = self.launches[-1]
        macros = dict(last.kernel.defines)
        wide_gate = "EPILOGUE_GATED" in macros and macros["TOKENS"] == str(WIDE)
        return wide_gate and last.arguments[-1] is hidden.buffer

    def _have_gate_store_blocked(self) -> None:
        """See store_blocked in src/matmul_persistent.cu."""
        gate = self.launches[-1]
        kernel = Kernel.of(gate.kernel.name, **(dict(gate.kernel.defines) | {"BLOCKED": "1"}))
        self.launches[-1] = replace(gate, kernel=kernel)

    def _role(self, epilogue: str) -> Role:
        """Of the matmul that is launched next."""
        by_epilogue: dict[str, Role] = {"QKV": "qkv", "GATED": "gate_up"}
        by_launch_before: dict[str, Role] = {"attention": "output", "gate_up": "down"}
        before = self.launches[-1].label if self.launches else ""
        return by_epilogue.get(epilogue) or by_launch_before.get(before, "other")

    def _keys(self, macros: Mapping[str, Define]) -> Keys:
        """From the macros of src/heads.cuh."""
        nbytes = 2 * head_page_bytes(int(macros["HEAD_SIZE"]), self.storage.capacity.kv_type)
        return Keys(self.rows * int(macros["KV_HEADS"]), nbytes)

    def _prefetch(
        self, matmul: _Prefetcher, following: Weights | None, buffers: Sequence[Buffer]
    ) -> None:
        """Give a matmul its table. `buffers` hold the weights of the `following` one, if any."""
        place, bursts, own, keys, count = matmul
        if not any(following or burst.source is Source.OWN for burst in bursts):
            return
        key = bursts, own, following, keys if following else None, count
        table = self.storage.constant("prefetches", key, lambda: pieces_of(*key).view(np.float32))
        arguments = list(self.launches[place].arguments)
        arguments[_PREFETCH_TABLE] = *(Within(buffer, 0) for buffer in buffers), table
        self.launches[place] = replace(self.launches[place], arguments=tuple(arguments))

    def finishing(self, inputs: Value, epilogue: str, splits: int, tiles: int) -> dict[str, Define]:
        """The macros of src/finish.cuh, and how many sums make a total."""
        return {
            **self.activations,
            **({} if inputs.epsilon is None else {"EPSILON": inputs.epsilon}),
            **({"ONLY_SAMPLED": 1} if self.only_sampled else {}),
            f"EPILOGUE_{epilogue}": 1,
            "SCALE": inputs.scale,
            "SPLITS": splits,
            "TILES": tiles,
        }

    def partials(self, rows: int, splits: int, tiles: int) -> Buffer:
        return self.storage.scratch("partial sums", rows * splits * tiles * TILE * 4)

    def residual(self, norm: Norm, old: Value | None) -> tuple[Value, tuple[Buffer | None, ...]]:
        """The next residual stream, and a kernel's arguments for writing it."""
        storage = self.storage
        # A kernel reads the old statistics while it writes the new, so two buffers take turns.
        even, odd = self.stats("even"), self.stats("odd")
        stats = odd if old and old.stats is even else even
        gained = storage.activations("gained", storage.width, 2)
        new = Value(gained, storage.width, 1.0, stats, norm.epsilon)
        return new, (self._stream, gained, stats, self.gain(norm))

    def gather(
        self, x: Value, inputs: Value, *, with_stream: bool
    ) -> tuple["GraphBuilder", Value, Value]:
        """This graph as it goes on for the sampled rows alone, and those rows of each value."""
        storage, stats, narrow = self.storage, self.stats("sampled"), copy.copy(self)
        narrow.rows, narrow.only_sampled = self.sequences, True
        if with_stream:
            row_bytes = storage.residual.nbytes // storage.rows
            narrow._stream = storage.scratch("sampled residual", self.sequences * row_bytes)
        buffer = storage.activations("sampled", inputs.columns, 2)
        every_row = inputs.buffer, x.stats, self._stream
        sampled = buffer, stats, narrow._stream if with_stream else None
        kernel = Kernel.of("gather", COLUMNS=inputs.columns, **self.activations)
        self.launch("gather", kernel, (self.sequences, 1, 1), 512, (*every_row, *sampled))
        return narrow, replace(x, stats=stats), replace(inputs, buffer=buffer)

    def stats(self, name: str) -> Buffer:
        """Each width gets its own, so that its padding stays zero."""
        width, rows = self.storage.width, self.storage.rows
        each = layout.row_stats_bytes(width)
        return self.storage.scratch(f"{name} statistics [{width}]", rows * each)

    def gain(self, norm: Norm) -> Buffer:
        return self.storage.constant("gain", norm, lambda: norm.gain)

    def counters(self, count: int) -> Buffer:
        """Every kernel leaves these at zero, so all can share them."""
        return self.storage.scratch("counters", 4 * count)
