"""Which of a pool's workers gets a request."""

import itertools
import weakref
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ggufleet.step import PAGE_TOKENS
from ggufleet_coordinator.requests.generation import Generation
from ggufleet_coordinator.workers.link import Link

_MAX_KEYED_TOKENS = 2**16
"""Of a sequence, which bounds the time that one request can take from the loop."""

_MAX_KEYS = 2**16
"""For each worker. They take about 130 bytes each."""

_SPARE_SEQUENCES = 4
"""A worker is much busier than another with twice its load and this many sequences more."""


class RoundRobin:
    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, links: Sequence[Link], generation: Generation) -> Link:
        return links[next(self._turns) % len(links)]

    def remember(self, link: Link, generation: Generation) -> None:
        """It goes by nothing."""


@dataclass
class _Cache:
    """A guess at a worker's prefix cache. A key is never there without those before it."""

    keys: OrderedDict[int, None] = field(default_factory=OrderedDict)
    chosen_at: int = 0

    def pages_of(self, keys: Sequence[int]) -> int:
        return bisect_left(keys, True, key=lambda key: key not in self.keys)

    def add(self, keys: Sequence[int], kv_tokens: int) -> None:
        for key in reversed(keys):  # so that a sequence is forgotten from its end, as a worker does
            self.keys[key] = None
            self.keys.move_to_end(key)
        for _ in range(len(self.keys) - min(kv_tokens // PAGE_TOKENS, _MAX_KEYS)):
            self.keys.popitem(last=False)


class Affinity:
    """Prefers the worker that holds most of a request's tokens, unless it is much busier.

    It goes by what this coordinator has sent. A wrong guess costs time and nothing else.
    """

    def __init__(self) -> None:
        self._caches = weakref.WeakKeyDictionary[Link, _Cache]()
        self._clock = itertools.count(1)

    def choose(self, links: Sequence[Link], generation: Generation) -> Link:
        if len(links) == 1:
            return links[0]
        keys = _page_keys(generation)
        least = min(link.shared_load for link in links)
        caches = {link: self._cache(link) for link in links if not _much_busier(link, least)}
        # Ties go round, or an idle fleet would keep all its conversations in one cache.
        link = min(
            caches,
            key=lambda each: (
                -caches[each].pages_of(keys),
                each.shared_load,
                caches[each].chosen_at,
            ),
        )
        caches[link].chosen_at = next(self._clock)
        caches[link].add(keys, link.status.kv_tokens)
        return link

    def remember(self, link: Link, generation: Generation) -> None:
        """Note that `link` has computed `generation`, its reply included."""
        self._cache(link).add(_page_keys(generation), link.status.kv_tokens)

    def _cache(self, link: Link) -> _Cache:
        if link not in self._caches:
            self._caches[link] = _Cache()
        return self._caches[link]


def _much_busier(link: Link, least: float) -> bool:
    """Each whole unit of load is a round of waiting, which no prefix is worth."""
    load = link.shared_load
    return load > 2 * least + _SPARE_SEQUENCES / link.capacity or int(load) > int(least)


def _page_keys(generation: Generation) -> list[int]:
    """One for each full page before the last token, standing for the salt and all tokens so far."""
    tokens = array("i", generation.prompt[:_MAX_KEYED_TOKENS])
    tokens.extend(generation.reply[: _MAX_KEYED_TOKENS - len(tokens)])
    packed, size = tokens[:-1].tobytes(), PAGE_TOKENS * tokens.itemsize
    key = hash(generation.cache_salt)
    return [
        key := hash((key, packed[end - size : end])) for end in range(size, len(packed) + 1, size)
    ]
