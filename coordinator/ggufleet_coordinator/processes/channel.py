"""Calls between a dispatcher and one of its front ends, over a socket that nobody else can reach.

A plain method of the peer is told, and gives no answer. A coroutine is asked: its result or error
comes back, and cancelling the caller cancels it. Both begin in the order of their calls. All that
is sent in one turn of the event loop shares a write.
"""

import asyncio
import inspect
import itertools
import logging
import pickle
import socket
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from ggufleet.errors import GgufleetError
from ggufleet.rpc.local import Frames, frame
from ggufleet.rpc.status import INTERNAL_ERROR, ServerError, UnavailableError

log = logging.getLogger(__name__)

_TELL, _ASK, _CANCEL, _RESULT, _ERROR, _BEAT = range(6)

_LINGER_SECONDS = 0.006
"""How long an unhurried call waits for others to share its write."""

_SILENCE_SECONDS = 20
"""Each side sends a beat every second. One that falls silent for so long is taken for dead."""

_START_SECONDS = 40
"""A peer has this much longer for its first message, since its interpreter may be starting."""


class PeerLostError(UnavailableError):
    """The process at the other end has gone."""


class Channel(asyncio.Protocol):
    """Calls may be made before `open`. After the end, those that are told are dropped."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()
        self._handler: object = None
        self._transport: asyncio.Transport | None = None
        self._frames = Frames()
        self._unsent: list[bytes] = []
        self._flush_due: asyncio.Handle | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._silent_seconds = -_START_SECONDS
        self.fell_silent = False
        """Whether that is why it was closed."""

    def proxy(self, interface: type, *, hurried: bool = True) -> Any:
        """Returns an object that calls the peer's methods of those names that `interface` has."""
        tell = self._tell if hurried else self._tell_later
        return SimpleNamespace(
            **{
                name: partial(self._ask if inspect.iscoroutinefunction(method) else tell, name)
                for name, method in inspect.getmembers(interface, inspect.isfunction)
                if not name.startswith("_")
            }
        )

    async def open(self, connected: socket.socket, handler: object) -> None:
        """From now on, the peer's calls go to `handler`."""
        self._handler = handler
        await self._loop.connect_accepted_socket(lambda: self, connected)

    async def finish(self) -> None:
        """Send what is left, and close."""
        self._flush()
        if self._transport:
            self._transport.close()
            await self.closed.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = self._handler = None
        self.closed.set()
        for task in self._answering.values():
            task.cancel()
        for answer in self._asked.values():
            if not answer.done():
                answer.set_exception(_lost())

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0
        try:
            for message in self._frames.feed(data):
                self._receive(*pickle.loads(message))
        except Exception:
            # The two sides may no longer agree, and streams that are cut can resume.
            log.exception("a call between the coordinator's processes failed")
            assert self._transport
            self._transport.abort()

    def _receive(self, kind: int, number: int, name: str, value: Any) -> None:
        if kind == _TELL:
            getattr(self._handler, name)(*value)
        elif kind == _ASK:
            work = self._answer(number, getattr(self._handler, name), value)
            self._answering[number] = self._loop.create_task(work)
        elif kind == _CANCEL:
            if task := self._answering.get(number):
                self._loop.call_soon(task.cancel)  # The task begins first, as its caller assumes.
        elif kind != _BEAT and (answer := self._asked.get(number)) and not answer.done():
            (answer.set_result if kind == _RESULT else answer.set_exception)(value)

    async def _answer(self, number: int, method: Any, arguments: tuple[object, ...]) -> None:
        try:
            self._send(_RESULT, number, "", await method(*arguments))
        except GgufleetError as error:
            self._send(_ERROR, number, "", error)
        except Exception:
            log.exception("%s failed", method.__name__)
            self._send(_ERROR, number, "", ServerError(INTERNAL_ERROR))
        finally:
            del self._answering[number]

    async def _ask(self, name: str, *arguments: object) -> Any:
        if self.closed.is_set():
            raise _lost()
        answer = self._asked[number := next(self._numbers)] = self._loop.create_future()
        self._send(_ASK, number, name, arguments)
        try:
            return await answer
        except asyncio.CancelledError:
            self._send(_CANCEL, number, "", None)
            raise
        finally:
            del self._asked[number], answer  # An error's traceback would hold it in a cycle.

    def _tell(self, name: str, *arguments: object) -> None:
        self._send(_TELL, 0, name, arguments)

    def _tell_later(self, name: str, *arguments: object) -> None:
        self._queue(_TELL, 0, name, arguments)
        self._linger = self._linger or self._loop.call_later(_LINGER_SECONDS, self._flush)

    def _send(self, *message: object) -> None:
        self._queue(*message)
        self._flush_due = self._flush_due or self._loop.call_soon(self._flush)

    def _queue(self, *message: object) -> None:
        if not self.closed.is_set():
            self._unsent.append(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _flush(self) -> None:
        if self._linger:
            self._linger.cancel()
        self._flush_due = self._linger = None
        if self._unsent and self._transport and not self._transport.is_closing():
            self._transport.write(frame(*self._unsent))
            self._unsent.clear()

    def _watch(self) -> None:
        """It counts its own turns and not the clock, so that a pause of both condemns neither."""
        if not self._transport:
            return
        self._silent_seconds += 1
        if self._silent_seconds > _SILENCE_SECONDS:
            self.fell_silent = True
            self._transport.abort()
        self._send(_BEAT, 0, "", None)
        self._loop.call_later(1, self._watch)


def _lost() -> PeerLostError:
    return PeerLostError("a process of the coordinator has ended; try again")
