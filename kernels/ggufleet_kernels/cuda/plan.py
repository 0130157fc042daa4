"""A whole model on one kind of GPU: its launches at each batch size, and their buffers."""

from typing import NamedTuple

import numpy as np

from ggufleet.step import MAX_DRAFTS, Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.attention_tasks import TaskLimits
from ggufleet_kernels.cuda.attention_tiling import task_limits
from ggufleet_kernels.cuda.builder import GraphBuilder
from ggufleet_kernels.cuda.crossing import CrossingRecorder
from ggufleet_kernels.cuda.delta_net import slot_bytes
from ggufleet_kernels.cuda.inputs import outgrow_ring
from ggufleet_kernels.cuda.layout import TILE, round_up
from ggufleet_kernels.cuda.program import Kernel, Launch, Target
from ggufleet_kernels.cuda.recorder import repack_kernel
from ggufleet_kernels.cuda.sampled_tail import tail_of
from ggufleet_kernels.cuda.storage import Storage
from ggufleet_kernels.drafter import Drafter, DraftInventory
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.mailbox import Mailbox
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.weights import Matrix

# About where the two kinds of graph take as long on an H100.
_KEYS_READ_AGAIN, _KEYS_READ_AGAIN_IN_HYBRIDS = 12288, 49152


class Size(NamedTuple):
    """The steps that one graph serves: those of up to `rows` rows. Spare blocks exit at once."""

    rows: int
    decoding: bool  # one row to a sequence, or a few that are all sampled

    @classmethod
    def holding(cls, rows: int, decoding: bool) -> "Size":
        return cls(
            round_up(rows, TILE) if rows > 64 else max(8, 1 << (rows - 1).bit_length()), decoding
        )

    @classmethod
    def of(cls, step: Step) -> "Size":
        rows = len(step.tokens)
        return cls.holding(rows, rows == len(step.counts) or _decodes_drafts(step))


class Plan:
    """`launches` and `task_limits` are the model's, and those named `draft_` a drafter's pass's.

    With `cpu_experts`, the model's routed experts are left to the CPU. A drafter's never are.
    """

    def __init__(
        self,
        forward: Forward,
        capacity: Capacity,
        target: Target,
        drafter: Drafter | None = None,
        cpu_experts: bool = False,
    ) -> None:
        inventory, drafting = Inventory(), DraftInventory(drafter)
        forward(inventory)
        states = sum(map(slot_bytes, inventory.delta_nets + drafting.delta_nets))
        shape = CacheShape(inventory.attentions, states, capacity, drafting.attentions)
        self.storage = Storage(shape, inventory.width)
        if cpu_experts and inventory.mixtures:
            self.storage.mailbox = Mailbox(inventory.mixtures, capacity.batch_tokens)
        self.follows = bool(drafter and drafter.follows)
        self.draft_matrices = {*drafting.tables, *drafting.matrices}
        self.draft_matrices -= {*inventory.tables, *inventory.matrices}
        self.receives = inventory.receives
        self.launches: dict[Size, list[Launch]] = {}
        self.draft_launches: dict[Size, list[Launch]] = {}
        self.task_limits: dict[Size, dict[int | None, TaskLimits]] = {}
        self.draft_task_limits: dict[Size, dict[int | None, TaskLimits]] = {}

        def limits(storage: Storage, of: Inventory, size: Size) -> dict[int | None, TaskLimits]:
            windows = storage.cache_shape.windows
            return task_limits(windows, of.attentions, capacity.kv_type, *size, target)

        tail = None if self.follows else tail_of(forward)  # An MTP block reads every row's result.
        for size in _sizes(capacity):
            recorder = CrossingRecorder(GraphBuilder(self.storage, target, *size, tail))
            if logits := forward(recorder):  # Only the last stage of a split model has any.
                self.logits = logits
                recorder.select(logits)
            if drafter and drafter.follow:
                drafter.follow(recorder, recorder.last_stream)
            self.launches[size] = recorder.graph.launches
            self.task_limits[size] = limits(self.storage, inventory, size)
        if drafter is None:
            return

        storage = self.storage.for_drafter(drafting.matrices[-1].columns)
        for size in _sizes(capacity):
            if size.decoding or not drafter.follows:  # only a draft model has a backlog to read
                recorder = CrossingRecorder(GraphBuilder(storage, target, *size))
                recorder.select(drafter.forward(recorder))
                self.draft_launches[size] = recorder.graph.launches
                self.draft_task_limits[size] = limits(storage, drafting, size)

    @property
    def graphs(self) -> list[list[Launch]]:
        return [*self.launches.values(), *self.draft_launches.values()]

    def kernels(self) -> set[Kernel]:
        sources = [buffer.source for buffer in self.storage.buffers("weights")]
        repacks = {repack_kernel(source) for source in sources if isinstance(source, Matrix)}
        return repacks | {launch.kernel for graph in self.graphs for launch in graph}


def _decodes_drafts(step: Step) -> bool:
    """Whether a step's runs of drafts are quicker on a graph for decoding than on one for prompts.

    Each row then reads its keys by itself. In return attention has less latency, and each recurrent
    layer is spared two launches that would find no work.
    """
    if len(step.sampled_rows) < len(step.tokens) or step.counts.max() > 1 + MAX_DRAFTS:
        return False
    keys_read_again = int((step.counts - 1).astype(np.int64) @ step.starts)
    if not len(step.states):
        return keys_read_again <= _KEYS_READ_AGAIN
    return keys_read_again <= _KEYS_READ_AGAIN_IN_HYBRIDS and not outgrow_ring(step).any()


def _sizes(capacity: Capacity) -> list[Size]:
    most_rows = {True: min(capacity.sequences, capacity.batch_tokens), False: capacity.batch_tokens}
    return sorted(
        {Size.holding(n + 1, decoding) for decoding, most in most_rows.items() for n in range(most)}
    )
