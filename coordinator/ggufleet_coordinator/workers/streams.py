"""The two ways in which a worker's stream is carried: gRPC, and a Unix socket."""

import asyncio
import socket
from collections import deque
from contextlib import suppress
from typing import Protocol, Self

import grpc

from ggufleet.proposals import join_proposals
from ggufleet.rpc.local import Frames, frame, is_own
from ggufleet.v1.worker_pb2 import AttachRequest, AttachResponse

_ENDED = grpc.aio.AioRpcError, grpc.aio.InternalError, asyncio.InvalidStateError
"""What a write or a half-close raises once the stream has ended, which its reader reports."""

_READ_BYTES = 2**20


class Stream(Protocol):
    async def read(self) -> AttachResponse | None:
        """Returns None at the end. A stream that breaks raises AioRpcError or ConnectionError."""

    async def write(self, commands: AttachRequest) -> bool:
        """Returns False once the stream has ended."""

    async def dismiss(self) -> None:
        """Say that the worker is no longer needed, and wait for the stream's end."""


class GrpcStream:
    def __init__(self, call: grpc.aio.StreamStreamCall[AttachRequest, AttachResponse]) -> None:
        self._call = call
        self._writing = asyncio.Lock()

    async def read(self) -> AttachResponse | None:
        event = await self._call.read()
        return event if isinstance(event, AttachResponse) else None

    async def write(self, commands: AttachRequest) -> bool:
        try:
            async with self._writing:
                await self._call.write(commands)
        except _ENDED:
            return False
        return True

    async def dismiss(self) -> None:
        with suppress(*_ENDED):
            async with self._writing:
                await self._call.write(AttachRequest(dismiss=True))
                await self._call.done_writing()  # for a worker that knows no dismissal
                await self._call.code()


class LocalStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._frames = Frames()
        self._events = deque[AttachResponse]()

    @classmethod
    async def open(cls, name: str) -> Self | None:
        """Returns None unless a process of this user listens there."""
        with socket.socket(socket.AF_UNIX) as connected:
            connected.setblocking(False)  # A Unix socket connects at once, or fails.
            if connected.connect_ex(name) or not is_own(connected):
                return None
            return cls(*await asyncio.open_unix_connection(sock=connected.dup(), limit=_READ_BYTES))

    async def read(self) -> AttachResponse | None:
        """Steps that came together are one event, so a loop that is behind draws once for all."""
        while not self._events:
            if not (data := await self._reader.read(_READ_BYTES)):
                raise ConnectionResetError("the worker hung up with no farewell")
            self._events += join_proposals(map(AttachResponse.FromString, self._frames.feed(data)))
        return self._events.popleft()

    async def write(self, commands: AttachRequest) -> bool:
        if self._writer.is_closing():
            return False
        self._writer.write(frame(commands.SerializeToString()))
        try:
            await self._writer.drain()
        except OSError:
            return False
        return True

    async def dismiss(self) -> None:
        await self.write(AttachRequest(dismiss=True))
        self._writer.close()
        with suppress(OSError):
            await self._writer.wait_closed()

    def close(self) -> None:
        self._writer.transport.abort()
