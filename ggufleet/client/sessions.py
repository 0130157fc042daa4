"""A client's `sessions`: conversations that the fleet keeps."""

import secrets
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack, cast

from ggufleet.client.coordinators import Attempts, Coordinators, Send, sender
from ggufleet.client.options import ChatOptions, Conversation, Message, build, chat_request
from ggufleet.client.replay import ReplayFilter
from ggufleet.client.replies import Reply, ToolCall, read_response
from ggufleet.client.resuming import AsyncResumingCall, ResumingCall
from ggufleet.client.streams import AsyncStream, Stream
from ggufleet.rpc.status import UnknownSessionError
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1 import session_pb2 as wire
from ggufleet.v1.session_pb2_grpc import SessionServiceStub

_Turn = TypeVar("_Turn", wire.ContinueSessionRequest, wire.StreamContinueSessionRequest)


@dataclass(frozen=True, kw_only=True)
class Session:
    """A conversation as it stood when it was read."""

    id: str
    model: str
    messages: list[Message]
    turns: int
    """How many replies it has had."""
    ttl_seconds: float
    """How long it is kept after its creation or its last turn."""
    expires_in_seconds: float
    drop_oldest_turns: bool = False
    """Whether a prompt leaves out the oldest turns when its reply would have no room."""
    dropped_turns: int = 0
    """How many turns the last prompt left out. They are still among the messages."""


class Sessions:
    """A call that finds its coordinator unavailable goes on to the client's next.

    An id that is unknown, has expired or belongs to another API key raises UnknownSessionError.
    """

    def __init__(self, coordinators: Coordinators) -> None:
        self._coordinators = coordinators

    def create(
        self,
        messages: Conversation = (),
        *,
        model: str | None = None,
        ttl_seconds: float | None = None,
        drop_oldest_turns: bool = False,
        timeout: float | None = None,
    ) -> Session:
        """Start a session. It expires `ttl_seconds` after its last turn, by default a day."""
        request = _creation(messages, model, ttl_seconds, drop_oldest_turns)
        return _read(self._attempts(timeout).call(_sender("CreateSession", request)))

    def chat(
        self,
        session_id: str,
        messages: Conversation,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        """Add the new messages, and answer them.

        The same `request_id` and arguments give the same reply again, and no second turn. Raises
        SessionBusyError if another turn keeps the session for more than a few seconds.
        """
        request = _turn(wire.ContinueSessionRequest, session_id, request_id, messages, options)
        return read_response(self._attempts(timeout).call(_sender("ContinueSession", request)))

    def stream_chat(
        self,
        session_id: str,
        messages: Conversation,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """Like `chat`, piece by piece. Cancelled before the reply is complete, it is no turn."""
        kind, attempts = wire.StreamContinueSessionRequest, self._attempts(timeout)
        request = _turn(kind, session_id, request_id, messages, options)
        send, choices = _sender("StreamContinueSession", request), request.chat.options.n or 1
        return Stream(ResumingCall(send, attempts, ReplayFilter(request), choices))

    def get(self, session_id: str, *, timeout: float | None = None) -> Session:
        """The session, without any turn that is under way."""
        request = build(wire.GetSessionRequest, session_id=session_id)
        return _read(self._attempts(timeout).call(_sender("GetSession", request)))

    def fork(
        self,
        session_id: str,
        *,
        turns: int | None = None,
        ttl_seconds: float | None = None,
        drop_oldest_turns: bool | None = None,
        timeout: float | None = None,
    ) -> Session:
        """Copy the session, or only its first `turns` turns."""
        request = build(
            wire.ForkSessionRequest,
            session_id=session_id,
            turns=turns,
            ttl_seconds=ttl_seconds,
            drop_oldest_turns=drop_oldest_turns,
        )
        return _read(self._attempts(timeout).call(_sender("ForkSession", request)))

    def delete(self, session_id: str, *, timeout: float | None = None) -> None:
        """Remove the session. Its forks stay."""
        request = build(wire.DeleteSessionRequest, session_id=session_id)
        attempts = self._attempts(timeout)
        try:
            attempts.call(_sender("DeleteSession", request))
        except UnknownSessionError:
            if attempts.failures == 1:  # Otherwise an earlier attempt may have removed it.
                raise

    def _attempts(self, timeout: float | None) -> Attempts:
        return Attempts(self._coordinators, timeout)


class AsyncSessions:
    """The methods of Sessions, for asyncio."""

    def __init__(self, coordinators: Coordinators) -> None:
        self._coordinators = coordinators

    async def create(
        self,
        messages: Conversation = (),
        *,
        model: str | None = None,
        ttl_seconds: float | None = None,
        drop_oldest_turns: bool = False,
        timeout: float | None = None,
    ) -> Session:
        request = _creation(messages, model, ttl_seconds, drop_oldest_turns)
        return _read(await self._attempts(timeout).call_async(_sender("CreateSession", request)))

    async def chat(
        self,
        session_id: str,
        messages: Conversation,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        request = _turn(wire.ContinueSessionRequest, session_id, request_id, messages, options)
        send = _sender("ContinueSession", request)
        return read_response(await self._attempts(timeout).call_async(send))

    def stream_chat(
        self,
        session_id: str,
        messages: Conversation,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream:
        kind, attempts = wire.StreamContinueSessionRequest, self._attempts(timeout)
        request = _turn(kind, session_id, request_id, messages, options)
        send, choices = _sender("StreamContinueSession", request), request.chat.options.n or 1
        return AsyncStream(AsyncResumingCall(send, attempts, ReplayFilter(request), choices))

    async def get(self, session_id: str, *, timeout: float | None = None) -> Session:
        request = build(wire.GetSessionRequest, session_id=session_id)
        return _read(await self._attempts(timeout).call_async(_sender("GetSession", request)))

    async def fork(
        self,
        session_id: str,
        *,
        turns: int | None = None,
        ttl_seconds: float | None = None,
        drop_oldest_turns: bool | None = None,
        timeout: float | None = None,
    ) -> Session:
        request = build(
            wire.ForkSessionRequest,
            session_id=session_id,
            turns=turns,
            ttl_seconds=ttl_seconds,
            drop_oldest_turns=drop_oldest_turns,
        )
        return _read(await self._attempts(timeout).call_async(_sender("ForkSession", request)))

    async def delete(self, session_id: str, *, timeout: float | None = None) -> None:
        request = build(wire.DeleteSessionRequest, session_id=session_id)
        attempts = self._attempts(timeout)
        try:
            await attempts.call_async(_sender("DeleteSession", request))
        except UnknownSessionError:
            if attempts.failures == 1:
                raise

    def _attempts(self, timeout: float | None) -> Attempts:
        return Attempts(self._coordinators, timeout)


def _sender(method: str, request: object) -> Send:
    return sender(SessionServiceStub, method, request)


def _creation(
    messages: Conversation, model: str | None, ttl_seconds: float | None, drop_oldest_turns: bool
) -> wire.CreateSessionRequest:
    turns = chat_request(api.ChatRequest, messages, {}).messages
    return build(
        wire.CreateSessionRequest,
        model=model,
        messages=turns,
        ttl_seconds=ttl_seconds,
        drop_oldest_turns=drop_oldest_turns,
    )


def _turn(
    kind: type[_Turn],
    session_id: str,
    request_id: str | None,
    messages: Conversation,
    options: ChatOptions,
) -> _Turn:
    chat = chat_request(api.ChatRequest, messages, options)
    request_id = request_id or secrets.token_hex(16)
    return build(kind, session_id=session_id, request_id=request_id, chat=chat)


def _read(
    response: wire.CreateSessionResponse | wire.GetSessionResponse | wire.ForkSessionResponse,
) -> Session:
    session = response.session
    return Session(
        id=session.id,
        model=session.model,
        messages=[_read_message(message) for message in session.messages],
        turns=session.turns,
        ttl_seconds=session.ttl_seconds,
        expires_in_seconds=session.expires_in_seconds,
        drop_oldest_turns=session.drop_oldest_turns,
        dropped_turns=session.dropped_turns,
    )


def _read_message(message: api.Message) -> Message:
    """With a role, content, and whichever other fields are set."""
    fields: dict[str, Any] = {"content": ""} | {
        field.name: value for field, value in message.ListFields()
    }
    if message.tool_calls:
        fields["tool_calls"] = [
            ToolCall(id=call.id, name=call.name, arguments=call.arguments, index=call.index)
            for call in message.tool_calls
        ]
    return cast(Message, fields)
