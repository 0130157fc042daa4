"""Routing policies, which choose the worker of a pool that gets a sequence.

To add one, write a Router, list it in ROUTERS, and add its name to `Routing` in settings.py.
"""

import itertools
import weakref
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ggufleet.step import PAGE_TOKENS
from ggufleet_coordinator.settings import Routing
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.sequence import TokenSequence

_MAX_KEYED_TOKENS = 2**16
"""Only this many of a sequence's tokens are hashed, to bound its time on the event loop."""

_MAX_KEYS = 2**16
"""The most page hashes that are kept for one worker. They take about 130 bytes each."""

_SPARE_SEQUENCES = 4
"""A worker is much busier than another with twice its load and this many sequences more."""


class Router(Protocol):
    def choose(self, links: Sequence[Link], sequence: TokenSequence) -> Link:
        """Returns the one of `links`, which is never empty, that is to run `sequence`."""

    def remember(self, link: Link, sequence: TokenSequence) -> None:
        """Note that `link` has computed `sequence`, its reply included."""


class RoundRobin:
    def __init__(self) -> None:
        self._count = itertools.count()

    def choose(self, links: Sequence[Link], sequence: TokenSequence) -> Link:
        return links[next(self._count) % len(links)]

    def remember(self, link: Link, sequence: TokenSequence) -> None:
        """Round-robin keeps no prefix index, so there is nothing to record."""


@dataclass
class _PrefixIndex:
    """A guess at a worker's prefix cache. A key is never there without those before it."""

    keys: OrderedDict[int, None] = field(default_factory=OrderedDict)
    chosen_at: int = 0

    def pages_of(self, keys: Sequence[int]) -> int:
        if not keys or keys[0] not in self.keys:
            return 0
        return bisect_left(keys, True, key=lambda key: key not in self.keys)

    def add(self, keys: Sequence[int], kv_tokens: int) -> None:
        for key in reversed(keys):  # so that a sequence is forgotten from its end, as a worker does
            self.keys[key] = None
            self.keys.move_to_end(key)
        for _ in range(len(self.keys) - min(kv_tokens // PAGE_TOKENS, _MAX_KEYS)):
            self.keys.popitem(last=False)


class Affinity:
    """Prefers the worker that holds most of a request's tokens, unless it is much busier.

    It knows only what this coordinator has sent. A wrong guess costs time and nothing else.
    """

    def __init__(self) -> None:
        self._indexes = weakref.WeakKeyDictionary[Link, _PrefixIndex]()
        self._clock = itertools.count(1)

    def choose(self, links: Sequence[Link], sequence: TokenSequence) -> Link:
        if len(links) == 1:
            return links[0]
        keys = _page_keys(sequence)
        loads = {link: link.shared_load for link in links}
        least = min(loads.values())
        indexes = {
            link: self._index(link)
            for link, load in loads.items()
            if not _much_busier(load, least, link.capacity)
        }
        # Ties rotate, or an idle fleet would keep all its conversations in one cache.
        link = min(
            indexes,
            key=lambda each: (-indexes[each].pages_of(keys), loads[each], indexes[each].chosen_at),
        )
        indexes[link].chosen_at = next(self._clock)
        indexes[link].add(keys, link.status.kv_tokens)
        return link

    def remember(self, link: Link, sequence: TokenSequence) -> None:
        self._index(link).add(_page_keys(sequence), link.status.kv_tokens)

    def _index(self, link: Link) -> _PrefixIndex:
        if (index := self._indexes.get(link)) is None:
            index = self._indexes[link] = _PrefixIndex()
        return index


ROUTERS: dict[Routing, Callable[[], Router]] = {"affinity": Affinity, "round-robin": RoundRobin}


def _much_busier(load: float, least: float, capacity: int) -> bool:
    """Each whole unit of load is a round of waiting, which no prefix is worth."""
    return load > 2 * least + _SPARE_SEQUENCES / capacity or int(load) > int(least)


def _page_keys(sequence: TokenSequence) -> list[int]:
    """Returns a chained hash, salt included, of each full page before the last token."""
    tokens = array("i", sequence.prompt[:_MAX_KEYED_TOKENS])
    tokens.extend(sequence.reply[: _MAX_KEYED_TOKENS - len(tokens)])
    packed, size = tokens[:-1].tobytes(), PAGE_TOKENS * tokens.itemsize
    key = hash(sequence.start.cache_salt)
    return [
        key := hash((key, packed[end - size : end])) for end in range(size, len(packed) + 1, size)
    ]
