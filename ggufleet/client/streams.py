"""Replies that are read as they are made."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Generic, Self, TypeVar

from ggufleet.client.replies import (
    Finish,
    Piece,
    Reply,
    gather_choices,
    read_finish,
    read_piece,
    read_reply,
)
from ggufleet.client.resuming import AsyncResumingCall, ResumingCall
from ggufleet.v1 import inference_pb2 as api

_Call = TypeVar("_Call", ResumingCall, AsyncResumingCall)


class _Reading(Generic[_Call]):
    """Collects a stream's pieces, for both the blocking and the async kind."""

    def __init__(self, call: _Call) -> None:
        self._call: _Call = call
        self._began = time.monotonic()
        self._first_token_seconds = 0.0
        self._cancelled_seconds: float | None = None
        self._pieces = defaultdict[int, list[api.Reply]](list)

    def cancel(self) -> None:
        """Stop the work. It does nothing to a reply that has ended."""
        if self._cancelled_seconds is None:
            self._cancelled_seconds = time.monotonic() - self._began
        self._call.cancel()

    def _take(self, piece: api.Reply) -> Piece:
        if not self._pieces:
            self._first_token_seconds = time.monotonic() - self._began
        self._pieces[piece.choice].append(piece)
        return read_piece(piece)

    def _whole(self) -> Reply:
        return gather_choices([self._choice(index) for index in range(self._call.choices)])

    def _choice(self, index: int) -> Reply:
        joined = join_pieces(index, self._pieces.get(index, ()))
        if joined.HasField("finish"):
            return read_reply(joined, read_finish(joined.finish))
        opened = joined.HasField("opening")
        cancelled = Finish(
            reason="cancelled",
            request_id=self._call.request_id,
            seed=joined.opening.seed if opened else None,
            prompt_tokens=joined.opening.prompt_tokens,
            cached_tokens=joined.opening.cached_tokens,
            completion_tokens=len(joined.token_ids),
            first_token_seconds=self._first_token_seconds if opened else 0.0,
            total_seconds=self._cancelled_seconds or 0.0,
        )
        return read_reply(joined, cancelled)


class Stream(_Reading[ResumingCall]):
    """A reply to iterate over. Leaving the loop or the `with` block cancels the rest.

    Any thread may call `cancel`.
    """

    def __iter__(self) -> Iterator[Piece]:
        try:
            yield from map(self._take, self._call)
        finally:
            self.cancel()

    def result(self) -> Reply:
        """Read what is left and return the whole reply, or what was read before a cancel."""
        for _ in self:
            pass
        return self._whole()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class AsyncStream(_Reading[AsyncResumingCall]):
    """A reply to iterate over. Leaving the loop or the `async with` block cancels the rest."""

    _looped = False

    async def __aiter__(self) -> AsyncIterator[Piece]:
        # The event loop closes a generator some turns after it is left. A reader who is back
        # sooner must not find the stream running.
        if self._looped:
            self.cancel()
        self._looped = True
        try:
            while (piece := await self._call.read()) is not None:
                yield self._take(piece)
        finally:
            self.cancel()

    async def result(self) -> Reply:
        """Read what is left and return the whole reply, or what was read before a cancel."""
        async for _ in self:
            pass
        return self._whole()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


def join_pieces(choice: int, pieces: Sequence[api.Reply]) -> api.Reply:
    joined = api.Reply(choice=choice)
    calls = defaultdict[int, list[api.ToolCall]](list)
    for piece in pieces:
        joined.MergeFrom(piece)
        for part in piece.tool_calls:
            calls[part.index].append(part)
    joined.text = "".join(piece.text for piece in pieces)
    joined.reasoning = "".join(piece.reasoning for piece in pieces)
    del joined.tool_calls[:]
    for index, parts in calls.items():
        arguments = "".join(part.arguments for part in parts)
        joined.tool_calls.add(id=parts[0].id, name=parts[0].name, arguments=arguments, index=index)
    return joined
