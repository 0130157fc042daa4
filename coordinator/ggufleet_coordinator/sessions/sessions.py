"""What can be done with sessions, whatever the protocol that asks."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from ggufleet.client.streams import join_pieces
from ggufleet.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from ggufleet.rpc.status import SessionBusyError, UnavailableError, UnknownModelError
from ggufleet.v1 import session_pb2 as wire
from ggufleet.v1.inference_pb2 import Reply
from ggufleet.v1.stored_session_pb2 import StoredHead
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.requests import validation
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.requests.replies import Replies
from ggufleet_coordinator.sessions import truncation
from ggufleet_coordinator.sessions.lease import Lease, Leases
from ggufleet_coordinator.sessions.monitored import MonitoredStore
from ggufleet_coordinator.sessions.records import Record, Records
from ggufleet_coordinator.sessions.store import TIMEOUT_SECONDS
from ggufleet_coordinator.sessions.turn import Turn, TurnRequest
from ggufleet_coordinator.settings import CoordinatorSettings

DEFAULT_TTL_SECONDS = 24 * 3600
MAX_TTL_SECONDS = 365 * 24 * 3600

_OPERATIONS = ("create", "continue", "retry", "read", "fork", "delete")
_FORKS_AT_ONCE = 2
"""A fork holds a whole session in memory, and turns wait behind its write. So forks queue."""
_FORK_WAIT_SECONDS = TIMEOUT_SECONDS + 1
"""A fork waits longer than those ahead of it take to find out that the store is down."""

Send = Callable[[Reply], Awaitable[None]]


class Sessions:
    """It raises the errors of ggufleet.rpc.status. `owner` is the name of the caller's API key."""

    def __init__(
        self,
        inference: Inference,
        store: MonitoredStore,
        settings: CoordinatorSettings,
        metrics: Metrics,
    ) -> None:
        self._inference = inference
        self._stall_seconds = settings.stall_seconds
        self._store = store
        self._records = Records(store)
        self._forking = asyncio.Semaphore(_FORKS_AT_ONCE)
        self._leases = Leases(self._records)
        self._done = {name: metrics.sessions.labels(name) for name in _OPERATIONS}

    async def create(self, request: wire.CreateSessionRequest, owner: str) -> wire.Session:
        if request.messages:
            validation.check_messages(request.messages)
        head = StoredHead(
            ttl_seconds=_ttl(request, DEFAULT_TTL_SECONDS),
            model=self._inference.model(request.model).name,
            messages=request.messages,
            drop_oldest_turns=request.drop_oldest_turns,
        )
        if request.model != head.model:
            head.alias = request.model
        record = await self._records.create(owner, head, [])
        self._done["create"].inc()
        return _describe(record)

    async def read(self, request: wire.GetSessionRequest, owner: str) -> wire.Session:
        record = await self._records.load(request.session_id, owner)
        self._done["read"].inc()
        return _describe(record)

    async def fork(self, request: wire.ForkSessionRequest, owner: str) -> wire.Session:
        try:
            async with asyncio.timeout(_FORK_WAIT_SECONDS):
                await self._forking.acquire()
        except TimeoutError:
            raise self._store.refusal() from None
        try:
            return await self._fork(request, owner)
        finally:
            self._forking.release()

    async def _fork(self, request: wire.ForkSessionRequest, owner: str) -> wire.Session:
        original = await self._records.load(request.session_id, owner)
        head, turns = original.head, original.turns
        if request.HasField("turns"):
            if not 0 <= request.turns <= len(turns):
                raise RequestError.about(
                    "turns", f"is {request.turns}; it must be from 0 to {len(turns)}"
                )
            turns = turns[: request.turns]
        head.ttl_seconds = _ttl(request, head.ttl_seconds)
        if request.HasField("drop_oldest_turns"):
            head.drop_oldest_turns = request.drop_oldest_turns
        for turn in turns:
            turn.request_id, turn.digest = "", b""
            turn.ClearField("replies")
            if not head.drop_oldest_turns:
                turn.dropped_turns = 0
        record = await self._records.create(owner, head, turns)
        self._done["fork"].inc()
        return _describe(record)

    async def delete(self, request: wire.DeleteSessionRequest, owner: str) -> None:
        await self._records.delete(await self._records.load(request.session_id, owner))
        self._done["delete"].inc()

    async def take_turn(
        self, request: TurnRequest, owner: str, send: Send | None = None
    ) -> Sequence[Reply]:
        """Answer and store a turn, or find it stored. Returns what is left to tell the caller.

        That is every choice, whole. With `send`, which gets pieces as they come, it may be only
        each choice's last piece: no caller sees a reply end before it is stored.
        """
        record = await self._records.load(request.session_id, owner)
        turn = Turn(request, record)
        if not turn.stored_replies():
            async with self._leases.hold(record, turn.identity) as lease:
                await self._records.refresh(record)
                if not turn.stored_replies():
                    return await self._answer(turn, record, lease, send)
        self._done["retry"].inc()
        return turn.stored_replies()

    async def close(self) -> None:
        """Wait until every lease is given up. No call may be under way."""
        await self._leases.released()

    async def _answer(
        self, turn: Turn, record: Record, lease: Lease, send: Send | None
    ) -> Sequence[Reply]:
        earlier = record.tokens()
        replies, dropped_turns = await self._ask(turn, record.head, earlier)
        with replies:
            if send is None:
                whole = unsent = await replies.whole()
            else:
                pieces, unsent = defaultdict[int, list[Reply]](list), []
                async for piece in replies:
                    pieces[piece.choice].append(piece)
                    if piece.HasField("finish"):
                        unsent.append(piece)
                        continue
                    # A caller that stops reading holds this up, and must not hold the session.
                    lease.wanted_until = time.monotonic() + self._stall_seconds
                    await send(piece)
                    lease.wanted_until = math.inf
                whole = [join_pieces(choice, pieces[choice]) for choice in sorted(pieces)]

        ours = turn.to_store(earlier, replies.prompt, whole)
        ours.dropped_turns = dropped_turns
        lease.wanted_until = 0  # A renewal after the write would put off the session's expiry.
        stored = await self._records.add(record, ours)
        if stored == ours:
            self._done["continue"].inc()
            return unsent
        # Another attempt at this same turn may be what got there first.
        theirs = turn.stored_replies()
        if theirs and (send is None or _tokens(theirs) == _tokens(whole)):
            self._done["retry"].inc()
            return unsent if send else theirs
        raise SessionBusyError("another turn was stored during this one; send this one again")

    async def _ask(
        self, turn: Turn, head: StoredHead, earlier: Sequence[int]
    ) -> tuple[Replies, int]:
        """Start the turn's reply. Also returns how many of the oldest turns its prompt lacks."""
        drops = head.drop_oldest_turns
        try:
            dropped_turns = await truncation.turns_to_drop(turn, self._inference) if drops else 0
            chat = turn.chat(dropped_turns)
            truncation.check_size(chat)
            return await self._inference.chat(
                turn.keep_to_file(chat), whole=True, earlier=earlier, exact=True
            ), dropped_turns
        except UnknownModelError:
            raise UnavailableError(
                f"no worker serves the session's model, {head.model}; try again later"
            ) from None
        except RequestError as error:
            if error.code == CONTEXT_LENGTH_EXCEEDED:
                raise truncation.with_ways_on(error, drops=drops) from None
            raise


def _ttl(request: wire.CreateSessionRequest | wire.ForkSessionRequest, default: float) -> float:
    seconds = request.ttl_seconds if request.HasField("ttl_seconds") else default
    if not 0 < seconds <= MAX_TTL_SECONDS:
        raise RequestError.about(
            "ttl_seconds", f"is {seconds:g}; it must be above 0 and at most {MAX_TTL_SECONDS}"
        )
    return seconds


def _describe(record: Record) -> wire.Session:
    return wire.Session(
        id=record.id,
        model=record.head.model,
        messages=record.messages(),
        turns=len(record.turns),
        ttl_seconds=record.head.ttl_seconds,
        expires_in_seconds=record.seconds_left,
        drop_oldest_turns=record.head.drop_oldest_turns,
        dropped_turns=record.dropped_turns,
    )


def _tokens(replies: Sequence[Reply]) -> list[Sequence[int]]:
    return [list(reply.token_ids) for reply in replies]
