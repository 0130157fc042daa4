"""Turns a store's failures into errors for callers, and counts and logs them for operators."""

import logging
import time
from collections.abc import Awaitable
from typing import TypeVar

from prometheus_client import Counter

from ggufleet.rpc.status import UnavailableError
from ggufleet_coordinator.sessions.store import Store, Stored, StoreError

log = logging.getLogger(__name__)

_QUIET_SECONDS = 30.0
"""An outage of the store is logged at most once in this time."""

_Result = TypeVar("_Result")


class MonitoredStore:
    """Has the operations of a Store, but raises UnavailableError in place of StoreError."""

    def __init__(self, store: Store, errors: Counter) -> None:
        self._store = store
        self._errors = errors
        self._quiet_until = 0.0

    async def read(self, key: str, start: int = 0) -> Stored | None:
        return await self._watch(self._store.read(key, start))

    async def append(self, key: str, length: int, entries: list[bytes], seconds: float) -> bool:
        return await self._watch(self._store.append(key, length, entries, seconds))

    async def delete(self, key: str) -> None:
        await self._watch(self._store.delete(key))

    async def lease(self, key: str, holder: str, seconds: float) -> bool:
        return await self._watch(self._store.lease(key, holder, seconds))

    async def close(self) -> None:
        await self._store.close()

    async def _watch(self, operation: Awaitable[_Result]) -> _Result:
        try:
            return await operation
        except StoreError as error:
            self._errors.inc()
            if (now := time.monotonic()) >= self._quiet_until:
                self._quiet_until = now + _QUIET_SECONDS
                log.error("the session store is unavailable: %s", error)
            raise UnavailableError(
                f"the session store is unavailable: {error}; try again later, or check --sessions"
            ) from None
