"""A client's connections to its coordinators, and the failover of a call between them."""

import asyncio
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypedDict

import grpc

from ggufleet.errors import GgufleetError, RequestError
from ggufleet.rpc.channel import CHANNEL_OPTIONS
from ggufleet.rpc.credentials import bearer, channel_credentials, is_secret
from ggufleet.rpc.status import (
    REQUEST_ID,
    OverloadedError,
    UnavailableError,
    check_request_id,
    error_of,
    task_is_cancelled,
    trailers_of,
)

_PAUSE_SECONDS = 0.1
"""A call pauses this long in each further round of the addresses."""

Send = Callable[..., Any]
"""Makes a gRPC call, given a channel and the call's keywords."""


def sender(stub: Callable[[Any], Any], method: str, request: object) -> Send:
    return lambda channel, **keywords: getattr(stub(channel), method)(request, **keywords)


class ConnectionOptions(TypedDict, total=False):
    """How a client reaches its coordinators."""

    api_key: str | None
    """Default: the variable GGUFLEET_API_KEY."""
    tls: bool
    """Use TLS, and trust the public authorities."""
    tls_ca: str | os.PathLike[str] | None
    """Use TLS, and trust the authorities in this PEM file instead."""
    reconnect_seconds: float
    """How long a call that has lost its coordinator looks for another. Default 5."""


class Coordinators:
    """Holds a channel to each coordinator. Calls go to one of them until it fails.

    `library` is the module grpc, or grpc.aio.
    """

    def __init__(
        self,
        addresses: str | Sequence[str],
        library: ModuleType,
        *,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: str | os.PathLike[str] | None = None,
        reconnect_seconds: float = 5.0,
    ) -> None:
        self.addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        if not self.addresses:
            raise RequestError("address is an empty list; it must name a coordinator")
        key = (os.environ.get("GGUFLEET_API_KEY", "") if api_key is None else api_key).strip()
        if key and not is_secret(key):  # gRPC's own refusal would quote it.
            raise RequestError("the API key must be one word of up to 1024 ASCII characters")
        self.metadata = bearer(key)
        self._credentials = grpc.ssl_channel_credentials() if tls else None
        if tls_ca:
            self._credentials = channel_credentials(Path(tls_ca))
        self.reconnect_seconds = reconnect_seconds
        self._library = library
        self._channels: list[Any] = []
        self._dialling = threading.Lock()
        self.current = 0
        self.answered = False
        """Until a coordinator has answered, the addresses may be wrong, so no call waits."""
        self.closed = False

    @property
    def channels(self) -> list[Any]:
        """Channels open on first use, because an asyncio one belongs to the loop that opens it."""
        with self._dialling:
            self._channels = self._channels or [self._dial(each) for each in self.addresses]
        return self._channels

    def retire(self) -> list[Any]:
        """Stop all retries, and return the channels for the caller to close."""
        self.closed = True
        return self.channels

    def _dial(self, address: str) -> Any:
        if self._credentials:
            return self._library.secure_channel(address, self._credentials, CHANNEL_OPTIONS)
        return self._library.insecure_channel(address, CHANNEL_OPTIONS)


class Attempts:
    """Retries one call on each coordinator in turn. Its timeout covers all the attempts.

    The call fails once every coordinator has refused it. If one is lost, the call
    goes on round for `reconnect_seconds`: a name may lead to another, or the same may come back.
    """

    def __init__(
        self, coordinators: Coordinators, timeout: float | None, request_id: str | None = None
    ) -> None:
        self.request_id = request_id or secrets.token_hex(16)
        check_request_id(self.request_id)
        self._metadata = (*coordinators.metadata, (REQUEST_ID, self.request_id))
        self._coordinators = coordinators
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._index = coordinators.current
        self._begun = False
        self._lost_at: float | None = None
        self._refusal: GgufleetError | None = None
        """The last error that a coordinator sent. It says more than a failure to connect."""
        self.failures = 0
        """How many attempts have failed since the last answer."""

    def send(self, send: Send) -> Any:
        if self._coordinators.closed:
            raise UnavailableError("the client is closed; make another")
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        channel = self._coordinators.channels[self._index]
        return send(channel, timeout=timeout, metadata=self._metadata)

    def note_answer(self) -> None:
        self._coordinators.answered = self._begun = True
        self._lost_at, self._refusal, self.failures = None, None, 0

    def move_on(self, failure: grpc.RpcError | asyncio.CancelledError) -> float:
        """Turn to the next coordinator, and return the seconds to wait. Or raise the error."""
        coordinators, now = self._coordinators, time.monotonic()
        error = error_of(failure, coordinators.addresses[self._index])
        count = len(coordinators.addresses)
        self.failures += 1
        # A lost coordinator's calls may overload the others for a moment. A stream that has begun
        # has lost its coordinator even if that one could still say so.
        overloaded = isinstance(error, OverloadedError)
        if overloaded and self._begun and self.failures > 1 and self._lost_at is None:
            self._lost_at = now
        crowded = overloaded and self._lost_at is not None
        if coordinators.closed or not (crowded or isinstance(error, UnavailableError)):
            raise error from None
        if REQUEST_ID in trailers_of(failure):
            self._refusal = error
        elif self._lost_at is None:
            self._lost_at = now
        self._index = coordinators.current = (self._index + 1) % count
        if self.failures < count + (self._lost_at is not None):
            return 0.0
        patience = coordinators.reconnect_seconds if coordinators.answered else 0.0
        if self._lost_at is None or now >= self._lost_at + patience:
            raise self._refusal or error from None
        return _PAUSE_SECONDS / count

    def call(self, send: Send) -> Any:
        while True:
            try:
                response = self.send(send)
            except grpc.RpcError as failure:
                time.sleep(self.move_on(failure))
            else:
                self.note_answer()
                return response

    async def call_async(self, send: Send) -> Any:
        while True:
            try:
                response = await self.send(send)
            except (grpc.RpcError, asyncio.CancelledError) as failure:
                if isinstance(failure, asyncio.CancelledError) and task_is_cancelled():
                    raise
                await asyncio.sleep(self.move_on(failure))
            else:
                self.note_answer()
                return response
