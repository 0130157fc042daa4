"""Turns a store's failures into errors for callers, and counts and logs them for operators."""

import logging
import math
import time
from collections.abc import Awaitable
from typing import TypeVar

from prometheus_client import Counter

from ggufleet.rpc.status import OverloadedError, UnavailableError
from ggufleet_coordinator.sessions.store import (
    TIMEOUT_SECONDS,
    Store,
    Stored,
    StoreError,
    StoreTimeoutError,
)

log = logging.getLogger(__name__)

_QUIET_SECONDS = 30.0
"""An outage of the store is logged at most once in this time."""

_Result = TypeVar("_Result")


class MonitoredStore:
    """Has the operations of a Store, but raises UnavailableError in place of StoreError.

    An operation that timed out while others were getting through raises OverloadedError instead.
    """

    def __init__(self, store: Store, errors: Counter) -> None:
        self._store = store
        self._errors = errors
        self._quiet_until = 0.0
        self._answered_at = -math.inf
        self._outage = ""
        """Why the last operation failed, if it did."""

    async def read(self, key: str, start: int = 0) -> Stored | None:
        return await self._watch(self._store.read(key, start))

    async def append(self, key: str, length: int, entries: list[bytes], seconds: float) -> bool:
        return await self._watch(self._store.append(key, length, entries, seconds))

    async def keep(self, key: str, seconds: float) -> None:
        await self._watch(self._store.keep(key, seconds))

    async def delete(self, key: str) -> None:
        await self._watch(self._store.delete(key))

    async def lease(self, key: str, holder: str, seconds: float) -> bool:
        return await self._watch(self._store.lease(key, holder, seconds))

    async def close(self) -> None:
        await self._store.close()

    def refusal(self) -> OverloadedError | UnavailableError:
        """Returns the error for a call that has waited too long for others that use the store."""
        return _unavailable(self._outage) if self._outage else _overloaded()

    async def _watch(self, operation: Awaitable[_Result]) -> _Result:
        try:
            result = await operation
        except StoreError as error:
            if isinstance(error, StoreTimeoutError) and self._is_only_busy():
                raise _overloaded() from None
            self._outage = str(error)
            self._errors.inc()
            if (now := time.monotonic()) >= self._quiet_until:
                self._quiet_until = now + _QUIET_SECONDS
                log.error("the session store is unavailable: %s", error)
            raise _unavailable(self._outage) from None
        self._answered_at, self._outage = time.monotonic(), ""
        return result

    def _is_only_busy(self) -> bool:
        """Whether the store served others during the second half of the operation's wait."""
        return time.monotonic() - self._answered_at < TIMEOUT_SECONDS / 2


def _unavailable(cause: str) -> UnavailableError:
    return UnavailableError(
        f"the session store is unavailable: {cause}; try again later, or check --sessions"
    )


def _overloaded() -> OverloadedError:
    return OverloadedError(
        f"too many calls are waiting for the session store; try again in {TIMEOUT_SECONDS:g} s",
        TIMEOUT_SECONDS,
    )
