"""How a back end has divided its memory for the past of sequences, as the scheduler sees it.

Attention layers with the same window form a group, which has one page table for each sequence. All
groups draw on one pool of equal blocks, so no memory is set aside for any of them. A block holds
one page of the group that has the most layers, or several consecutive pages of a smaller one.
"""

from bisect import bisect_right
from dataclasses import dataclass

from ggufleet.step import PAGE_TOKENS


@dataclass(frozen=True)
class PageGroup:
    """The attention layers that have one window. Block b holds the pages from `b * pages` on."""

    window: int | None
    pages: int = 1  # in a block

    @property
    def block_tokens(self) -> int:
        return self.pages * PAGE_TOKENS

    def blocks_for(self, length: int, lookahead: int) -> int:
        """The most blocks that a sequence holds on its way to `length` tokens.

        It computes at most `lookahead` tokens beyond those that are both computed and committed.
        """
        whole = -(-length // self.block_tokens)
        if self.window is None:
            return whole
        return min(whole, -(-(self.window - 1 + lookahead) // self.block_tokens) + 1)


@dataclass(frozen=True)
class CacheLayout:
    blocks: int
    groups: tuple[PageGroup, ...] = (PageGroup(None),)
    state_slots: int = 0  # of recurrent state; 0 for a model that has none

    @property
    def tokens(self) -> int:
        """How many tokens the blocks hold in every layer. Windows let sequences have more."""
        return round(self.blocks / sum(1 / group.block_tokens for group in self.groups))

    def blocks_for(self, length: int, lookahead: int) -> int:
        return sum(group.blocks_for(length, lookahead) for group in self.groups)

    def longest(self, context: int, lookahead: int) -> int:
        """The length of the longest sequence that fits alone, up to `context`."""
        lengths = range(1, context + 1)
        return bisect_right(lengths, self.blocks, key=lambda n: self.blocks_for(n, lookahead))
