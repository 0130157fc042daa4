"""Where each layer's pages lie in the pool of blocks, and how many blocks and slots to make.

Both back ends share this. ggufleet.cache_layout describes the result as the scheduler sees it.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from operator import mul

from ggufleet.cache_layout import CacheLayout, PageGroup
from ggufleet.errors import DeviceError
from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels.backend import Capacity, KvType
from ggufleet_kernels.weights import Attention

_ALIGNMENT = 128
_LEAST_SLOTS = 2  # a sequence's own, and the snapshot that it starts from


def head_page_bytes(head_size: int, kv_type: KvType) -> int:
    """The size of one head's keys, or of its values, in one page."""
    if kv_type == "f16":
        return PAGE_TOKENS * head_size * 2
    if head_size % 32:
        raise DeviceError(
            f"a q8_0 KV cache needs heads that are a multiple of 32 wide, and this model's are "
            f"{head_size}; use --kv-type f16"
        )
    return PAGE_TOKENS * head_size // 32 * 34


def page_bytes(layer: Attention, kv_type: KvType) -> int:
    return 2 * layer.kv_heads * head_page_bytes(layer.head_size, kv_type)


class CacheShape:
    """The KV cache is several planes, and every block has one piece of each.

    A group's layers are dealt out over the planes, so a block holds the same memory whichever group
    has it. With one group, a plane is simply one layer's pages, end to end.

    Each layer of a drafter has a plane of its own after those. Whatever its window, it uses the
    page tables of the first group, which is that of full attention.

    A stage of a split model has planes for its own layers, and the blocks of `capacity.groups`.
    """

    def __init__(
        self,
        attentions: Iterable[Attention],
        state_bytes: int,
        capacity: Capacity,
        drafter: Iterable[Attention] = (),
    ):
        self.capacity = capacity
        self.state_bytes = state_bytes  # of one slot, over all recurrent layers
        layers: defaultdict[int | None, list[Attention]] = defaultdict(list)
        for layer in sorted(attentions, key=lambda layer: layer.window or 0):
            layers[layer.window].append(layer)
        self._planes = min(map(len, layers.values()), default=1)

        self._places: dict[Attention, tuple[int, int]] = {}  # plane, and offset in a page there
        # Of each group's page in its fullest plane. A model with no attention still has a group.
        widths: dict[int | None, int] = {} if layers else {None: _ALIGNMENT}
        for window, group in layers.items():
            filled = [0] * self._planes
            for index, layer in enumerate(group):
                plane = index % self._planes
                self._places[layer] = plane, filled[plane]
                filled[plane] += page_bytes(layer, capacity.kv_type)
            widths[window] = max(filled)

        self.groups = capacity.groups or _groups_of(widths)
        self._groups = {group.window: group for group in self.groups}
        self.windows = list(layers if capacity.groups else widths)  # of its own groups, in order
        pages = [self._groups[window].pages for window in self.windows]
        fullest = max(map(mul, pages, widths.values()), default=_ALIGNMENT)
        grain = max(pages, default=1) * _ALIGNMENT
        self._piece_bytes = fullest + -fullest % grain
        self.block_bytes = self._planes * self._piece_bytes
        self._empty = CacheLayout(0, self.groups)

        self._drafter: dict[Attention, tuple[int, int]] = {}  # bytes before it in a block; stride
        for layer in drafter:
            stride = -(-page_bytes(layer, capacity.kv_type) // _ALIGNMENT) * _ALIGNMENT
            self._drafter[layer] = self.block_bytes, stride
            self.block_bytes += stride * self._groups[None].pages

    def for_drafter(self) -> "CacheShape":
        """The same cache, with the windows that a pass of the drafter has."""
        view = copy.copy(self)
        view.windows = list(dict.fromkeys(layer.window for layer in self._drafter))
        return view

    def costing(self, block_bytes: int, state_bytes: int) -> "CacheShape":
        """The same cache, to be sized for a device on which a block and a slot take so much."""
        view = copy.copy(self)
        view.block_bytes, view.state_bytes = block_bytes, state_bytes
        return view

    def page_stride(self, layer: Attention) -> int:
        """The distance from one of the layer's pages to the next, in bytes."""
        if place := self._drafter.get(layer.kv_source or layer):
            return place[1]
        return self._piece_bytes // self._groups[layer.window].pages

    def offset(self, layer: Attention, blocks: int) -> int:
        """Where the layer's page 0 lies in a cache of `blocks` blocks."""
        if place := self._drafter.get(layer.kv_source or layer):
            return place[0] * blocks
        plane, within = self._places[layer.kv_source or layer]
        return plane * blocks * self._piece_bytes + within

    @property
    def table_entries(self) -> int:
        """The most that one sequence's page tables hold together."""
        context, groups = self.capacity.context, self._empty.groups
        return sum(-(-context // group.block_tokens) * group.pages for group in groups)

    def nbytes(self, layout: CacheLayout) -> dict[str, int]:
        """The size of such a cache, by purpose."""
        sizes = {"kv_cache": layout.blocks * self.block_bytes}
        if self.state_bytes:
            sizes["recurrent_state"] = layout.state_slots * self.state_bytes
        return sizes

    def total_bytes(self, layout: CacheLayout) -> int:
        return sum(self.nbytes(layout).values())

    def holding(self, tokens: int) -> CacheLayout:
        """The smallest cache for one sequence of this length."""
        blocks = self._empty.blocks_for(tokens, self.capacity.batch_tokens)
        slots = self.capacity.state_slots or _LEAST_SLOTS
        return replace(self._empty, blocks=blocks, state_slots=slots if self.state_bytes else 0)

    def least(self) -> CacheLayout:
        """The smallest cache that the capacity accepts. `kv_tokens` counts every layer's pages."""
        if (tokens := self.capacity.kv_tokens) is None:
            return self.holding(self.capacity.least_kv_tokens)
        return replace(self.holding(1), blocks=self._empty.blocks_for(tokens, tokens))

    @property
    def most_blocks(self) -> int:
        """As many as were asked for, or else as could be used."""
        capacity = self.capacity
        if capacity.kv_tokens:
            return self.least().blocks
        return capacity.sequences * self._empty.blocks_for(capacity.context, capacity.context)

    def within(self, room: int) -> CacheLayout:
        """The cache to make in `room` bytes. It has too few blocks if `least` does not fit.

        Recurrent state takes up to half of the room, for a slot and a snapshot for each sequence.
        """
        capacity, least = self.capacity, self.least()
        slots = least.state_slots
        if slots and not capacity.state_slots:
            share = min(room // 2, room - least.blocks * self.block_bytes)
            slots = max(min(share // self.state_bytes, 2 * capacity.sequences), slots)
        fit = (room - slots * self.state_bytes) // self.block_bytes
        return replace(least, blocks=min(fit, self.most_blocks), state_slots=slots)


def _groups_of(widths: dict[int | None, int]) -> tuple[PageGroup, ...]:
    """A block holds as many pages of the narrowest group as come closest to one of the widest."""
    narrowest, widest = min(widths.values()), max(widths.values())
    return tuple(
        PageGroup(window, round(widest / narrowest) if width == narrowest else 1)
        for window, width in widths.items()
    )
