"""Resumes a streaming call on another coordinator when its own is lost."""

import asyncio
import threading
import time
from collections.abc import Iterator
from typing import Protocol

import grpc

from ggufleet.aliases import keep_old_names
from ggufleet.client.coordinators import Attempts, Send
from ggufleet.errors import GgufleetError
from ggufleet.rpc.status import task_is_cancelled
from ggufleet.v1 import inference_pb2 as api

_INSTANT_SECONDS = 1e-6


class StreamProgress(Protocol):
    """Tracks what a stream has delivered, so that its next attempt repeats nothing."""

    def news(self, piece: api.Reply) -> api.Reply | None:
        """Record a piece, and return the part of it that is new to the reader, if any."""

    def rewind(self) -> None:
        """Get ready for another attempt."""


class ResumeCursor:
    """A StreamProgress that fills in `request.resume`, to ask for only the rest of the reply."""

    def __init__(self, request: api.StreamChatRequest | api.StreamGenerateRequest) -> None:
        self._request = request
        self._fresh: list[api.Reply] = []
        self._ends_at = time.monotonic() + request.options.time_limit_seconds

    def news(self, piece: api.Reply) -> api.Reply:
        self._fresh.append(piece)
        return piece

    def rewind(self) -> None:
        options, resume = self._request.options, self._request.resume
        for piece in self._fresh:
            if not resume.choices:  # The first piece of all is some choice's first.
                options.seed, resume.origin = piece.opening.seed, piece.opening.origin
                resume.choices.extend([api.Received()] * (options.n or 1))
            resume.choices[piece.choice].token_ids.extend(piece.token_ids)
            resume.choices[piece.choice].finished = piece.HasField("finish")
        self._fresh.clear()
        if options.time_limit_seconds:
            options.time_limit_seconds = max(self._ends_at - time.monotonic(), _INSTANT_SECONDS)


class _Resuming:
    """The state of a streaming call across attempts, shared by the blocking and async kinds."""

    def __init__(
        self, send: Send, attempts: Attempts, memory: StreamProgress, choices: int
    ) -> None:
        self._send, self._attempts, self._progress = send, attempts, memory
        self.choices = self._unfinished = choices
        self.request_id = attempts.request_id
        self._call = attempts.send(send)
        self._cancelled = False
        self._changing = threading.Lock()
        self._error: GgufleetError | None = None

    def cancel(self) -> None:
        """End the stream where it is, with no error."""
        with self._changing:
            self._cancelled = True
            self._call.cancel()

    def _undelivered(self, piece: api.Reply) -> api.Reply | None:
        fresh = self._progress.news(piece)
        if fresh is not None:
            self._attempts.note_answer()
            self._unfinished -= fresh.HasField("finish")
        return fresh

    def _pause(self, failure: grpc.RpcError | asyncio.CancelledError) -> float | None:
        """The seconds until the next attempt, or None if the stream is over."""
        if self._cancelled or not self._unfinished:
            return None
        return self._attempts.move_on(failure)

    def _retry(self) -> None:
        with self._changing:
            if not self._cancelled:
                self._progress.rewind()
                self._call = self._attempts.send(self._send)


class ResumingCall(_Resuming):
    def __iter__(self) -> Iterator[api.Reply]:
        """A failure is raised again by every later loop."""
        while not self._error:
            try:
                try:
                    for response in self._call:
                        if (fresh := self._undelivered(response.reply)) is not None:
                            yield fresh
                    return
                except grpc.RpcError as failure:
                    if (seconds := self._pause(failure)) is None:
                        return
                time.sleep(seconds)
                self._retry()
            except GgufleetError as error:
                self._error = error
        raise self._error


class AsyncResumingCall(_Resuming):
    async def read(self) -> api.Reply | None:
        """The next piece, or None at the end. A failure is raised again by every later read."""
        while not self._error:
            try:
                try:
                    while (response := await self._call.read()) is not grpc.aio.EOF:
                        if (fresh := self._undelivered(response.reply)) is not None:
                            return fresh
                    return None
                except (grpc.RpcError, asyncio.CancelledError) as failure:
                    if isinstance(failure, asyncio.CancelledError) and task_is_cancelled():
                        raise
                    if (seconds := self._pause(failure)) is None:
                        return None
                await asyncio.sleep(seconds)
                self._retry()
            except GgufleetError as error:
                self._error = error
        raise self._error


keep_old_names(__name__)
