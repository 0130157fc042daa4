"""Hands out equal blocks of device memory, and finds those that already hold a prefix."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice


class BlockPool:
    """Counts each block's users. A block with none is free, and keeps its key until it is retaken.

    The device runs steps in order, so a block may be released while a step still uses it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # in order of eviction
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def count_in_use(self, keys: Iterable[bytes]) -> int:
        """How many of these cached blocks can be shared without using up a free one."""
        return sum(self._block_of[key] not in self._free for key in keys)

    def share(self, key: bytes) -> int:
        """Become a user of a cached block, which must not be written."""
        block = self._block_of[key]
        self._free.pop(block, None)
        self._users[block] += 1
        return block

    def take(self) -> int:
        """A block to write. There must be a free one."""
        return self.take_many(1)[0]

    def take_many(self, count: int) -> list[int]:
        """Blocks to write. There must be so many free ones."""
        blocks = list(islice(self._free, count))
        for block in blocks:
            del self._free[block]
            self._users[block] = 1
            if block in self._key_of:
                del self._block_of[self._key_of.pop(block)]
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        """Stop using a sequence's blocks, given in order of position."""
        # Last block first: a block is of no use once the one before it has been evicted.
        for block in reversed(list(blocks)):
            self._users[block] -= 1
            if not self._users[block]:
                self._free[block] = None
                if block not in self._key_of:
                    self._free.move_to_end(block, last=False)

    def publish(self, block: int, key: bytes) -> None:
        """Let other sequences share a full block, which must not be written from now on."""
        # An older copy would be evicted before the blocks that follow this one, and strand them.
        self.forget(key)
        self._block_of[key] = block
        self._key_of[block] = key

    def forget(self, key: bytes) -> None:
        """Take the block of `key` out of the prefix cache, if it is there. Its users keep it."""
        if (block := self._block_of.pop(key, None)) is not None:
            del self._key_of[block]
            if block in self._free:
                self._free.move_to_end(block, last=False)
