"""Accepts HTTP connections, and keeps their number within a bound.

uvicorn would accept until the process had no files left, and never times out a connection that
sends nothing or half a request. It also learns of a TLS connection only after the handshake.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 30.0
"""A request has this long to arrive, beyond the time for which a connection may be idle."""

_PAUSE_SECONDS = 0.05


class _Connection(H11Protocol):
    def __init__(
        self, config: uvicorn.Config, state: ServerState, since: OrderedDict["_Connection", float]
    ) -> None:
        super().__init__(config, state, {})
        self.opening: asyncio.Task[None] | None = None
        self._since = since
        since[self] = time.monotonic()

    @property
    def busy(self) -> bool:
        """Whether a whole request has come and its answer is not yet complete."""
        return bool(self.cycle) and not (self.cycle.response_complete or self.cycle.more_body)

    def on_response_complete(self) -> None:
        if self in self._since:
            self._since[self] = time.monotonic()
            self._since.move_to_end(self)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._since.pop(self, None)
        super().connection_lost(exc)

    def drop(self) -> None:
        self._since.pop(self, None)
        if self.transport:
            self.transport.abort()
        elif self.opening:
            self.opening.cancel()


class Connections:
    """When `limit` are open, a new one replaces the one that has been idle the longest."""

    def __init__(
        self,
        config: uvicorn.Config,
        state: ServerState,
        limit: int,
        tls: Callable[[], ssl.SSLContext] | None,
    ) -> None:
        self._config = config
        self._state = state
        self._limit = limit
        self._tls = tls
        self._since = OrderedDict[_Connection, float]()
        """When each was accepted or last finished an answer, earliest first."""

    async def serve(self, listener: socket.socket) -> None:
        """Accept until this is cancelled, and then close `listener`."""
        listener.setblocking(False)
        listener.listen(self._config.backlog)
        loop, pauses = asyncio.get_running_loop(), asyncio.Queue[float]()

        def pause(seconds: float) -> None:
            loop.remove_reader(listener)
            pauses.put_nowait(seconds)

        def accept() -> None:
            try:
                accepted, _ = listener.accept()
            except BlockingIOError:
                pass
            except OSError as error:
                log.debug("cannot accept an HTTP connection: %s", error)
                pause(_PAUSE_SECONDS)
            else:
                connection = _Connection(self._config, self._state, self._since)
                connection.opening = tasks.create_task(self._open(connection, accepted))
                if len(self._since) > self._limit:
                    pause(0)

        with listener:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._expire())
                while True:
                    # sock_accept would take seven more system calls for each connection.
                    loop.add_reader(listener, accept)
                    try:
                        await asyncio.sleep(await pauses.get())
                    finally:
                        loop.remove_reader(listener)
                    await self._make_room()

    async def _make_room(self) -> None:
        while len(self._since) > self._limit:
            if idle := next((each for each in self._since if not each.busy), None):
                idle.drop()
            await asyncio.sleep(0 if idle else _PAUSE_SECONDS)

    async def _open(self, connection: _Connection, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as undo, contextlib.suppress(OSError):
            undo.callback(accepted.close)
            undo.callback(self._since.pop, connection, None)
            tls = self._tls() if self._tls else None
            await loop.connect_accepted_socket(lambda: connection, accepted, ssl=tls)
            undo.pop_all()

    async def _expire(self) -> None:
        patience = self._config.timeout_keep_alive + _REQUEST_SECONDS
        while True:
            await asyncio.sleep(patience / 10)
            latest = time.monotonic() - patience
            for connection in [each for each, since in self._since.items() if since < latest]:
                if not connection.busy:
                    connection.drop()
