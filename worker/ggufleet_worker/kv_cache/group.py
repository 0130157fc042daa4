"""What the cache knows of a sequence, and what it asks of each kind of memory."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha3_256, sha256
from typing import Protocol

from ggufleet.step import PAGE_TOKENS
from ggufleet_worker.kv_cache.block_pool import BlockPool


@dataclass(eq=False, slots=True, kw_only=True)
class CachedSequence:
    tokens: "array[int]"
    cache_salt: bytes = b""
    branch_points: tuple[int, ...] = ()  # lengths of prefixes that later requests should share

    committed: int = field(init=False)  # tokens that are final
    redrawable: bool = False  # whether the token after those may have to be drawn again
    computed: int = 0  # tokens that the cache holds, or that a submitted step is computing
    covered: int = 0  # tokens that the cache has made room for; 0 unless it is running
    keys: list[bytes] = field(default_factory=list)  # of committed pages, so they never go stale

    @property
    def stable(self) -> int:
        """No rewind goes back before so many tokens. To draw again takes the row before."""
        return self.committed - self.redrawable

    @property
    def final(self) -> int:
        """How many of its tokens are computed for good."""
        return min(self.committed - self.redrawable, self.computed)

    def extend_keys(self, length: int) -> None:
        """Make `keys` name each full page of the first `length` tokens, which are committed.

        A key hashes its page's tokens and the key before it. A hit is never checked against the
        tokens, so the hash is one that nobody can make collide. The salt goes through another
        hash, so that no salt can spell a prefix.
        """
        keys, tokens = self.keys, self.tokens
        key = keys[-1] if keys else sha3_256(self.cache_salt).digest()
        for end in range((len(keys) + 1) * PAGE_TOKENS, length + 1, PAGE_TOKENS):
            key = sha256(key + tokens[end - PAGE_TOKENS : end].tobytes()).digest()
            keys.append(key)

    def key_at(self, length: int) -> bytes:
        """Names the first `length` tokens, a whole number of pages, all committed."""
        if length > len(self.keys) * PAGE_TOKENS:
            self.extend_keys(length)
        return self.keys[length // PAGE_TOKENS - 1]


class CacheGroup(Protocol):
    """Manages one kind of memory for all sequences. A hit is the length of a cached prefix.

    No group is told of a rewind: each keeps what it needs to go back to any token from `final` on.
    """

    pool: BlockPool
    max_run_ahead: int | None
    """How many uncommitted tokens of a sequence it has room to compute. None is any number."""

    def longest_hit(self, sequence: CachedSequence, limit: int) -> int:
        """The longest hit that this group can serve, up to `limit` tokens."""

    def blocks_to_admit(self, sequence: CachedSequence, hit: int, running: int) -> int:
        """How many blocks of `pool` must be free to start it beside `running` others."""

    def admit(self, sequence: CachedSequence, hit: int, shared: int) -> None:
        """Share the blocks of the hit. An earlier sequence had the same first `shared` tokens."""

    def extend(self, sequence: CachedSequence, length: int) -> int | None:
        """Make room towards `length`. Returns the length covered, or None if blocks ran out."""

    def publish(self, sequence: CachedSequence) -> None:
        """Offer the prefix cache what has become final."""

    def release(self, sequence: CachedSequence) -> None:
        """Free all that it holds."""

    def forget(self, sequence: CachedSequence) -> None:
        """Take its prefixes out of the prefix cache."""
