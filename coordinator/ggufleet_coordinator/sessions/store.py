"""What sessions need of a store: lists that expire, and leases."""

from typing import NamedTuple, Protocol

TIMEOUT_SECONDS = 3.0
"""How long a store gets for one operation."""


class StoreError(Exception):
    """The store cannot be used just now. The message says why, and holds no password."""


class StoreTimeoutError(StoreError):
    """An operation ran out of time. The store may be down, or only busy with others."""


class Stored(NamedTuple):
    entries: list[bytes]
    seconds_left: float


class Store(Protocol):
    """Each operation is atomic, also between processes, and connects if need be.

    It raises StoreError within TIMEOUT_SECONDS, in which case a write may have happened. An append
    never begins after that, however long the store has paused.
    """

    async def read(self, key: str, start: int = 0) -> Stored | None:
        """The list from index `start` on, or None if there is none or it has expired."""

    async def append(self, key: str, length: int, entries: list[bytes], seconds: float) -> bool:
        """If the list has `length` entries, add to it for good and have it expire in `seconds`.

        One that does not exist has 0.
        """

    async def keep(self, key: str, seconds: float) -> None:
        """If the list would expire within `seconds`, have it expire then instead."""

    async def delete(self, key: str) -> None:
        """Remove the list, if there is one."""

    async def lease(self, key: str, holder: str, seconds: float) -> bool:
        """Unless another holder has the lease, have it for `seconds` from now. 0 gives it up."""

    async def close(self) -> None: ...
