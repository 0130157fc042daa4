"""Keeps the responses of /v1/responses in the session store. stored_response.proto has the format.

Each response holds its whole conversation, so conversations may branch at any response, and
deleting one harms none that followed it.
"""

import re

from ggufleet.rpc.status import UnavailableError, UnknownSessionError
from ggufleet.v1.stored_response_pb2 import StoredResponse
from ggufleet_coordinator.sessions.monitored import MonitoredStore

VERSION = b"1"
TTL_SECONDS = 24 * 3600

_ID = re.compile("resp_[0-9a-f]{32}")


class ResponseStore:
    """Raises UnknownSessionError for a response that is absent or is another owner's."""

    def __init__(self, store: MonitoredStore) -> None:
        self._store = store

    async def save(self, id: str, owner: str, response: StoredResponse) -> None:
        entries = [VERSION, response.SerializeToString()]
        try:
            await self._store.append(f"{id}:{owner}", 0, entries, TTL_SECONDS)
        except UnavailableError as error:
            raise UnavailableError(f"{error}, or send store: false") from None

    async def load(self, id: str, owner: str) -> StoredResponse:
        stored = await self._store.read(f"{id}:{owner}") if _ID.fullmatch(id) else None
        if stored is None:
            raise UnknownSessionError(
                f"there is no response {id[:60]!r}; it was not stored, has expired or was deleted",
                code="response_not_found",
            )
        if stored.entries[0] != VERSION:
            raise UnavailableError("a later release stored the response; upgrade the coordinator")
        return StoredResponse.FromString(stored.entries[1])

    async def delete(self, id: str, owner: str) -> None:
        await self.load(id, owner)
        await self._store.delete(f"{id}:{owner}")
