"""Hands out the pages of the KV cache, and finds those that already hold a prefix."""

from collections import OrderedDict
from collections.abc import Iterable
from hashlib import sha3_256, sha256


def root_key(salt: bytes) -> bytes:
    """What stands before a first page. It has a hash of its own, so no salt can spell a prefix."""
    return sha3_256(salt).digest()


def page_key(previous: bytes, tokens: bytes) -> bytes:
    """Names a full page by its tokens and, through the previous page's key, by all before them.

    A hit is never checked against the tokens, so the hash is one that nobody can make collide.
    """
    return sha256(previous + tokens).digest()


class PagePool:
    """Counts each page's users. A page with none is free, and keeps its key until it is retaken.

    The device runs steps in order, so a page may be released while a step still reads or writes it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # in order of eviction
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages that hold the longest cached run of `keys`, from the first on."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def count_in_use(self, pages: Iterable[int]) -> int:
        """How many of `pages` can be shared without using up a free one."""
        return sum(page not in self._free for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Become a user of pages that `find` returned. They must not be written."""
        for page in pages:
            self._free.pop(page, None)
            self._users[page] += 1

    def take(self) -> int:
        """A page to write. There must be a free one."""
        page, _ = self._free.popitem(last=False)
        self._users[page] = 1
        if key := self._key_of.pop(page, None):
            del self._page_of[key]
        return page

    def release(self, table: Iterable[int]) -> None:
        """Stop using a sequence's pages, given in order of position."""
        # Last page first: a page is of no use once the one before it has been evicted.
        for page in reversed(list(table)):
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                if page not in self._key_of:
                    self._free.move_to_end(page, last=False)

    def publish(self, page: int, key: bytes) -> None:
        """Let `find` return a full page, which must not be written from now on."""
        # An older copy would be evicted before the pages that follow this one, and strand them.
        self.forget(key)
        self._page_of[key] = page
        self._key_of[page] = key

    def forget(self, key: bytes) -> None:
        """Stop finding the page of `key`, if there is one. Its users keep it."""
        if (page := self._page_of.pop(key, None)) is not None:
            del self._key_of[page]
