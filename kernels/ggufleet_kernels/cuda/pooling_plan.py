"""A whole pooling model on one kind of GPU: its launches at each size, and the steps they read."""

from dataclasses import replace

import numpy as np

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.attention_tasks import Ints, expand
from ggufleet_kernels.cuda.builder import GraphBuilder
from ggufleet_kernels.cuda.layout import TILE, ceil_div, round_up
from ggufleet_kernels.cuda.memory import fixed_memory, size
from ggufleet_kernels.cuda.pooling_recorder import QUERY_TILE, PoolingRecorder
from ggufleet_kernels.cuda.program import Buffer, Kernel, Launch, Target
from ggufleet_kernels.cuda.recorder import repack_kernel
from ggufleet_kernels.cuda.storage import Storage
from ggufleet_kernels.pooling_backend import PackedStep
from ggufleet_kernels.pooling_ops import PoolingForward, list_matrices
from ggufleet_kernels.weights import Matrix

_HEADER_WORDS, _TILE_WORDS = 4, 3


def graph_rows(rows: int) -> int:
    """The size of the graph that serves a step. Its spare blocks exit at once."""
    power = max(16, 1 << (rows - 1).bit_length())
    return power if power <= TILE else round_up(rows, max(TILE, power // 8))


class PoolingPlan:
    """Making it needs no GPU."""

    def __init__(self, forward: PoolingForward, capacity: Capacity, target: Target) -> None:
        self.capacity = capacity
        most = max(capacity.batch_tokens, capacity.context)
        table, *_ = list_matrices(forward)
        no_cache = CacheShape((), 0, replace(capacity, batch_tokens=graph_rows(most)))
        self.storage = Storage(no_cache, table.columns)
        tiles = ceil_div(most, QUERY_TILE) + capacity.sequences
        words = _HEADER_WORDS + 3 * most + capacity.sequences + 1 + _TILE_WORDS * tiles
        self.storage.scratch("step", 4 * words)
        self.results = Buffer("results", "workspace", 0)  # host memory that the device writes to
        self.launches: dict[int, list[Launch]] = {}
        for rows in sorted({graph_rows(n + 1) for n in range(most)}):
            graph = GraphBuilder(self.storage, target, rows, decoding=False)
            self.result_width: int = forward(PoolingRecorder(graph, self.results)).columns
            self.launches[rows] = graph.launches
        self.memory = fixed_memory(self.storage, self.launches.values())  # bytes by purpose

    def kernels(self) -> set[Kernel]:
        sources = [buffer.source for buffer in self.storage.buffers("weights")]
        repacks = {repack_kernel(source) for source in sources if isinstance(source, Matrix)}
        return repacks | {launch.kernel for step in self.launches.values() for launch in step}

    def check_fit(self, free: int) -> None:
        """Raises a DeviceError if the model needs more than may be used of `free` bytes."""
        memory = self.memory
        needed, allowed = sum(memory.values()), int(free * self.capacity.memory_fraction)
        if needed > allowed:
            raise DeviceError(
                f"the model needs {size(needed)} (weights {size(memory['weights'])}, workspace "
                f"{size(memory['workspace'])}), but {size(free)} is free and {size(allowed)} of "
                "that may be used; lower --context and --max-batch-tokens, raise "
                "--memory-fraction or choose a smaller file"
            )


def pack_inputs(step: PackedStep, first_result: int, out: Ints) -> int:
    """Fills the front of `out` as src/packed.cuh reads it, and returns how many words that took."""
    bounds = step.bounds
    owner, place = expand((step.lengths + QUERY_TILE - 1) // QUERY_TILE)
    # In causal attention an input's last queries take longest, so they start first.
    tiles = np.column_stack((bounds[owner], step.lengths[owner], place * QUERY_TILE))[::-1]
    header = np.array([len(step.tokens), len(step.lengths), len(tiles), first_result])
    arrays = [header, step.tokens, *step.places(), bounds, tiles.ravel()]
    words = sum(map(len, arrays))
    np.concatenate(arrays, out=out[:words], casting="same_kind")
    return words
