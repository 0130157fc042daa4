"""The cache groups of attention layers: one keeps every page, and one only those of a window."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from ggufleet.cache_layout import PageGroup
from ggufleet_worker.kv_cache.block_pool import BlockPool
from ggufleet_worker.kv_cache.group import CachedSequence


@dataclass(slots=True)
class PageTable:
    pages: "array[int]"
    first: int  # the number in the sequence of `pages[0]`, which begins a block
    published: int  # blocks of the sequence that came from the prefix cache or were offered to it


class FullPages:
    """A sequence holds pages for all of its tokens from its admission on. See CacheGroup."""

    def __init__(self, pool: BlockPool, shape: PageGroup, lookahead: int) -> None:
        self.pool = pool
        self.shape = shape
        self.max_run_ahead = lookahead if shape.window else None
        self.tables: dict[CachedSequence, PageTable] = {}
        self._lookahead = lookahead
        self._size = shape.block_tokens
        self._tag = str(shape.window or "").encode()  # groups share a pool, and so its keys

    def longest_hit(self, sequence: CachedSequence, limit: int) -> int:
        count = limit // self._size
        missing = (i for i in range(count) if self._key(sequence, i) not in self.pool)
        return next(missing, count) * self._size

    def blocks_to_admit(self, sequence: CachedSequence, hit: int, running: int) -> int:
        held = self.shape.blocks_for(len(sequence.tokens), self._lookahead)
        # Leave each running sequence its next block, or the newcomer would be preempted at once.
        return held - self.pool.count_in_use(self._hit_keys(sequence, hit)) + running

    def admit(self, sequence: CachedSequence, hit: int, shared: int) -> None:
        first = self._first_block(hit) * self.shape.pages
        table = self.tables[sequence] = PageTable(array("i"), first, hit // self._size)
        self._append(table, [self.pool.share(key) for key in self._hit_keys(sequence, hit)])

    def extend(self, sequence: CachedSequence, length: int) -> int | None:
        return self._cover(self.tables[sequence], length)

    def publish(self, sequence: CachedSequence) -> None:
        table, pages = self.tables[sequence], self.shape.pages
        for index in range(table.published, sequence.final // self._size):
            block = table.pages[index * pages - table.first] // pages
            self.pool.publish(block, self._key(sequence, index))
            table.published = index + 1

    def release(self, sequence: CachedSequence) -> None:
        self._release(self.tables.pop(sequence).pages)

    def forget(self, sequence: CachedSequence) -> None:
        for index in range(len(sequence.keys) // self.shape.pages):
            self.pool.forget(self._key(sequence, index))

    def _first_block(self, position: int) -> int:
        """The number of the earliest block that the token at `position` reads."""
        return 0

    def _key(self, sequence: CachedSequence, index: int) -> bytes:
        return sequence.key_at((index + 1) * self._size) + self._tag

    def _hit_keys(self, sequence: CachedSequence, hit: int) -> Iterator[bytes]:
        return (self._key(sequence, i) for i in range(self._first_block(hit), hit // self._size))

    def _cover(self, table: PageTable, length: int) -> int | None:
        held = (table.first + len(table.pages)) // self.shape.pages
        wanted = -(-length // self._size)
        if wanted - held > self.pool.free:
            return None
        if wanted > held:
            self._append(table, self.pool.take_many(wanted - held))
        return max(held, wanted) * self._size

    def _append(self, table: PageTable, blocks: list[int]) -> None:
        if (pages := self.shape.pages) == 1:
            table.pages.fromlist(blocks)
        else:
            for block in blocks:
                table.pages.extend(range(block * pages, (block + 1) * pages))

    def _release(self, pages: "array[int]") -> None:
        self.pool.release(page // self.shape.pages for page in pages[:: self.shape.pages])


class WindowedPages(FullPages):
    """A sequence holds pages from the window of its first token that may yet be computed again,
    to `lookahead` tokens after that token. Those that it frees stay in the prefix cache.
    """

    def longest_hit(self, sequence: CachedSequence, limit: int) -> int:
        end = index = limit // self._size
        while index > self._first_block(end * self._size):
            index -= 1
            if self._key(sequence, index) not in self.pool:
                end = index
        return end * self._size

    def extend(self, sequence: CachedSequence, length: int) -> int | None:
        table, final = self.tables[sequence], sequence.final
        unseen = self._first_block(final) * self.shape.pages - table.first
        self._release(table.pages[:unseen])
        del table.pages[:unseen]
        table.first += unseen
        return self._cover(table, min(length, final + self._lookahead))

    def _first_block(self, position: int) -> int:
        assert self.shape.window
        return max(position - self.shape.window + 1, 0) // self._size
