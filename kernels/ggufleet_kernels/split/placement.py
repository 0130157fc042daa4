"""Which layers go on which device, and the cache that they then have room for. Needs no device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ggufleet.cache_layout import CacheLayout
from ggufleet_kernels.cache_shape import CacheShape


@dataclass(frozen=True)
class Share:
    """One stage's share of a model. The first also has the embeddings, and the last the head."""

    device: str  # "cpu" or "cuda:N", which several shares may name
    layers: range
    cpu_experts: bool = False  # whether these layers' routed experts stay on the CPU


Placement = Sequence[Share]
"""In the order of the layers. The CPU's comes first, so that a GPU has the head and samples."""


@dataclass(frozen=True)
class Needs:
    """The bytes that a stage takes of its device's memory."""

    fixed: int  # weights, workspace and graphs
    block: int  # for each block of the KV cache
    slot: int  # for each slot of recurrent state

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(self.fixed + other.fixed, self.block + other.block, self.slot + other.slot)

    def total(self, layout: CacheLayout) -> int:
        return self.fixed + layout.blocks * self.block + layout.state_slots * self.slot


def common_layout(whole: CacheShape, devices: Iterable[tuple[Needs, int]]) -> CacheLayout:
    """The largest cache that fits every device, given its stages' needs and the bytes it may use.

    All stages have the same blocks and slots, so one page table serves them all. The result has
    fewer blocks than `whole.least()` if the model does not fit.
    """
    rooms = [(needs, allowed - needs.fixed) for needs, allowed in devices]
    alone = [whole.costing(needs.block, needs.slot).within(room) for needs, room in rooms]
    slots = min((layout.state_slots for layout in alone if layout.state_slots), default=0)
    fits = ((room - slots * needs.slot) // needs.block for needs, room in rooms)
    return replace(alone[0], blocks=min(whole.most_blocks, *fits), state_slots=slots)
