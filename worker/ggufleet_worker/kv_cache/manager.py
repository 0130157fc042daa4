"""Makes a model's cache groups act as one, so that the scheduler need know none of their kinds."""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, cycle, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.step import NO_STATES, STATE
from ggufleet_worker.kv_cache.block_pool import BlockPool
from ggufleet_worker.kv_cache.group import CachedSequence, CacheGroup
from ggufleet_worker.kv_cache.pages import FullPages, WindowedPages
from ggufleet_worker.kv_cache.recurrent import RecurrentState


class StepMemory(NamedTuple):
    """The fields of a Step that say where each run's past is."""

    pages: NDArray[np.int32]
    page_offsets: NDArray[np.int32]
    window_offsets: dict[int, NDArray[np.int32]]
    states: NDArray[np.void]


class KvCacheManager:
    """Gives sequences their memory. A sequence computes up to `lookahead` tokens in a step."""

    def __init__(self, layout: CacheLayout, lookahead: int, prefix_cache: bool = True) -> None:
        self.layout = layout
        self.pool = BlockPool(layout.blocks)
        self.paged = [
            (WindowedPages if group.window else FullPages)(self.pool, group, lookahead)
            for group in layout.groups
        ]
        self.recurrent = None
        self._groups: list[CacheGroup] = [*self.paged]
        if layout.state_slots:
            self.recurrent = RecurrentState(layout.state_slots, prefix_cache)
            self._groups.append(self.recurrent)
        self._prefix_cache = prefix_cache
        self._windowed = any(group.window for group in layout.groups)

    @property
    def max_run_ahead(self) -> int | None:
        """The lowest of the groups' limits on a sequence's uncommitted tokens, if any has one."""
        return min(filter(None, (group.max_run_ahead for group in self._groups)), default=None)

    def admit(self, sequence: CachedSequence, reusable: int, running: int) -> bool:
        """Start it after its longest hit, up to `reusable` tokens. False if there is no room."""
        if not self._prefix_cache:
            reusable = 0
        shared = hit = self._groups[0].longest_hit(sequence, reusable)
        # A hit that one group shortens may be out of another's reach, so ask until all agree.
        others, agreeing = islice(cycle(self._groups), 1, None), 1
        while agreeing < len(self._groups):
            asked, hit = hit, next(others).longest_hit(sequence, hit)
            agreeing = agreeing + 1 if hit == asked else 1

        needed = Counter[BlockPool]()
        for group in self._groups:
            needed[group.pool] += group.blocks_to_admit(sequence, hit, running)
        if any(count > pool.free for pool, count in needed.items()):
            return False
        for group in self._groups:
            group.admit(sequence, hit, shared)
        sequence.computed = hit
        return self.extend(sequence)  # which takes no more than was counted

    def extend(self, sequence: CachedSequence, drafts: int = 0) -> bool:
        """Move `covered` on as far as it can go for now. False if another must give up memory."""
        if self._windowed or self.recurrent:
            self.publish(sequence)  # before a window lets go of its pages, and to free snapshots
        wanted = len(sequence.tokens) + drafts
        lengths = [group.extend(sequence, wanted) for group in self._groups]
        if None in lengths:
            return False
        sequence.covered = min(filter(None, lengths))
        return True

    def publish(self, sequence: CachedSequence) -> None:
        """Offer the prefix cache what is final, for sequences admitted to later steps."""
        if self._prefix_cache:
            sequence.extend_keys(sequence.final)
            for group in self._groups:
                group.publish(sequence)

    def release(self, sequence: CachedSequence) -> None:
        for group in self._groups:
            group.release(sequence)
        sequence.computed = sequence.covered = 0

    def forget(self, sequence: CachedSequence) -> None:
        """Take its prefixes out of the prefix cache."""
        for group in self._groups:
            group.forget(sequence)

    def place(self, sequences: Sequence[CachedSequence]) -> StepMemory:
        """For a step that brings each of them to its `computed`."""
        pages: list[array[int]] = []
        offsets, begin = {}, 0
        for group in self.paged:
            tables = [group.tables[each] for each in sequences]
            own = [table.pages for table in tables]
            *begins, begin = accumulate(map(len, own), initial=begin)
            if group.shape.window:
                begins = [at - table.first for at, table in zip(begins, tables, strict=True)]
            offsets[group.shape.window or 0] = np.array(begins, np.int32)
            pages += own
        page_offsets = offsets.pop(0) if 0 in offsets else next(iter(offsets.values()))
        states = NO_STATES
        if self.recurrent:
            words = array("i")
            for sequence in sequences:
                words.extend(self.recurrent.plan_run(sequence))
            states = np.frombuffer(words, STATE)
        joined = np.frombuffer(bytearray().join(pages), np.int32)
        return StepMemory(joined, page_offsets, offsets, states)
