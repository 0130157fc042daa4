"""Sessions as they are stored. stored_session.proto describes the format."""

import re
import secrets
from dataclasses import dataclass

from ggufleet.errors import RequestError
from ggufleet.rpc.status import NO_SESSION, UnavailableError, UnknownSessionError
from ggufleet.v1.inference_pb2 import Message
from ggufleet.v1.stored_session_pb2 import StoredHead, StoredTurn
from ggufleet_coordinator.sessions.monitored import MonitoredStore
from ggufleet_coordinator.sessions.store import Stored

VERSION = b"1"
MAX_STORED_BYTES = 32 * 2**20
"""This limit is on one session, with its token ids and the replies that are kept for retries."""

_ID = re.compile("[0-9a-f]{32}")
_LEADING_ENTRIES = 2
"""A session's list begins with the format version and the head, and then has the turns."""


@dataclass
class Record:
    """A session as it was when it was last read."""

    id: str
    owner: str
    head: StoredHead
    turns: list[StoredTurn]
    size: int
    seconds_left: float

    def messages(self) -> list[Message]:
        return [*self.head.messages, *(each for turn in self.turns for each in turn.messages)]

    def tokens(self) -> list[int]:
        """The last turn's prompt and reply."""
        tokens: list[int] = []
        for turn in self.turns:
            tokens[turn.kept_tokens :] = turn.new_tokens
        return tokens


class Records:
    """Raises UnknownSessionError for what is not there, and UnavailableError in an outage."""

    def __init__(self, store: MonitoredStore) -> None:
        self._store = store

    async def create(self, owner: str, head: StoredHead, turns: list[StoredTurn]) -> Record:
        id = secrets.token_hex(16)
        entries = [VERSION, head.SerializeToString(), *(turn.SerializeToString() for turn in turns)]
        await self._store.append(_key(id, owner), 0, entries, head.ttl_seconds)
        return Record(id, owner, head, turns, sum(map(len, entries)), head.ttl_seconds)

    async def load(self, id: str, owner: str) -> Record:
        entries, seconds_left = await self._read(id, owner, 0)
        if entries[0] != VERSION:
            # Unavailable, so that during an upgrade a client goes on to a newer coordinator.
            raise UnavailableError(
                f"the session has format version {entries[0][:16].decode(errors='replace')} and "
                f"this release reads up to {VERSION.decode()}; upgrade the coordinator"
            )
        head = StoredHead.FromString(entries[1])
        turns = [StoredTurn.FromString(entry) for entry in entries[_LEADING_ENTRIES:]]
        return Record(id, owner, head, turns, sum(map(len, entries)), seconds_left)

    async def refresh(self, record: Record) -> None:
        """Add the turns that others have stored since."""
        start = _LEADING_ENTRIES + len(record.turns)
        entries, record.seconds_left = await self._read(record.id, record.owner, start)
        record.turns += map(StoredTurn.FromString, entries)
        record.size += sum(map(len, entries))

    async def add(self, record: Record, turn: StoredTurn) -> StoredTurn | None:
        """Store the turn that follows `record`, unless another has been. Returns the one there."""
        entry, place = turn.SerializeToString(), len(record.turns)
        if (size := record.size + len(entry)) > MAX_STORED_BYTES:
            raise RequestError(
                f"this turn would bring the session to {size} stored bytes; the limit is "
                f"{MAX_STORED_BYTES}, so go on in a fork, which drops what is kept for retries"
            )
        key, seconds = _key(record.id, record.owner), record.head.ttl_seconds
        if await self._store.append(key, _LEADING_ENTRIES + place, [entry], seconds):
            return turn
        await self.refresh(record)
        # A server that has failed over to a replica may have fewer turns than it had.
        return record.turns[place] if place < len(record.turns) else None

    async def delete(self, record: Record) -> None:
        await self._store.delete(_key(record.id, record.owner))

    async def lease(self, record: Record, holder: str, seconds: float) -> bool:
        return await self._store.lease(record.id, holder, seconds)

    async def _read(self, id: str, owner: str, start: int) -> Stored:
        if _ID.fullmatch(id):
            stored = await self._store.read(_key(id, owner), start)
            if stored:
                return stored
        raise UnknownSessionError(
            f"{NO_SESSION} {id[:40]!r}; if it has expired or been deleted, create another"
        )


def _key(id: str, owner: str) -> str:
    """With the owner in the key, no operation can reach another's session."""
    return f"{id}:{owner}"
