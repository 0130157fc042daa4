"""A whole model on one kind of GPU: its launches at each batch size, and their buffers."""

from typing import NamedTuple

from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.attention_tiling import task_limits
from ggufleet_kernels.cuda.builder import GraphBuilder
from ggufleet_kernels.cuda.delta_net import slot_bytes
from ggufleet_kernels.cuda.layout import TILE, round_up
from ggufleet_kernels.cuda.program import Kernel, Launch, Target
from ggufleet_kernels.cuda.recorder import Recorder, repack_kernel
from ggufleet_kernels.cuda.storage import Storage
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.weights import Matrix


class Size(NamedTuple):
    """The steps that one graph serves: those of up to `rows` rows. Spare blocks exit at once."""

    rows: int
    decoding: bool  # one row to a sequence

    @classmethod
    def holding(cls, rows: int, decoding: bool) -> "Size":
        return cls(
            round_up(rows, TILE) if rows > 64 else max(8, 1 << (rows - 1).bit_length()), decoding
        )

    @classmethod
    def of(cls, step: Step) -> "Size":
        return cls.holding(len(step.tokens), len(step.tokens) == len(step.counts))


class Plan:
    def __init__(self, forward: Forward, capacity: Capacity, target: Target) -> None:
        inventory = Inventory()
        forward(inventory)
        shape = CacheShape(
            inventory.attentions, sum(map(slot_bytes, inventory.delta_nets)), capacity
        )
        self.storage = Storage(shape, inventory.matrices[-1].columns)
        self.launches: dict[Size, list[Launch]] = {}
        most_rows = {
            True: min(capacity.sequences, capacity.batch_tokens),
            False: capacity.batch_tokens,
        }
        sizes = {
            Size.holding(n + 1, decoding)
            for decoding, most in most_rows.items()
            for n in range(most)
        }
        for size in sorted(sizes):
            recorder = Recorder(GraphBuilder(self.storage, target, *size))
            self.logits = forward(recorder)
            recorder.select(self.logits)
            self.launches[size] = recorder.graph.launches
        self.task_limits = {
            size: task_limits(shape.windows, inventory.attentions, capacity.kv_type, *size, target)
            for size in sizes
        }

    def kernels(self) -> set[Kernel]:
        sources = [buffer.source for buffer in self.storage.buffers("weights")]
        repacks = {repack_kernel(source) for source in sources if isinstance(source, Matrix)}
        return repacks | {launch.kernel for step in self.launches.values() for launch in step}
