"""Sessions as they are stored. stored_session.proto describes the format."""

import asyncio
import re
import secrets
import time
from dataclasses import dataclass, field
from itertools import takewhile

from ggufleet.errors import RequestError
from ggufleet.rpc.status import NO_SESSION, OverloadedError, UnavailableError, UnknownSessionError
from ggufleet.v1.inference_pb2 import Message
from ggufleet.v1.stored_session_pb2 import StoredHead, StoredTurn
from ggufleet_coordinator.sessions.monitored import MonitoredStore
from ggufleet_coordinator.sessions.store import Stored

VERSION = b"1"
MAX_STORED_BYTES = 32 * 2**20
"""This limit is on one session, with its token ids and the replies that are kept for retries."""
WRITE_SECONDS = 8.0
"""A finished turn's write is tried again for this long, to outlast a pause or a failover."""

_RETRY_SECONDS = 0.1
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
    read_at: float = field(default_factory=time.monotonic)

    @property
    def dropped_turns(self) -> int:
        """How many of the oldest turns the last turn's prompt left out."""
        return self.turns[-1].dropped_turns if self.turns else 0

    def messages(self, dropped_turns: int = 0) -> list[Message]:
        """What precedes the first turn's user message, such as a system message, always stays."""
        opening = self.turns[0].messages if dropped_turns else ()
        return [
            *self.head.messages,
            *takewhile(lambda message: not is_from_user(message), opening),
            *(each for turn in self.turns[dropped_turns:] for each in turn.messages),
        ]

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
        record.read_at = time.monotonic()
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
        deadline = time.monotonic() + WRITE_SECONDS
        while True:
            # A write that landed unanswered makes the next one fail, and is then read back.
            try:
                if await self._store.append(key, _LEADING_ENTRIES + place, [entry], seconds):
                    return turn
                await self.refresh(record)
                break
            except (UnavailableError, OverloadedError):
                if time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
        # A server that has failed over to a replica may have fewer turns than it had.
        return record.turns[place] if place < len(record.turns) else None

    async def keep(self, record: Record, seconds: float) -> None:
        """Have the session last for at least `seconds` more. Most need no write for that."""
        if record.read_at + record.seconds_left < time.monotonic() + seconds:
            await self._store.keep(_key(record.id, record.owner), seconds)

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


def is_from_user(message: Message) -> bool:
    return message.role.strip().lower() in ("user", "human")


def _key(id: str, owner: str) -> str:
    """With the owner in the key, no operation can reach another's session."""
    return f"{id}:{owner}"
