"""What every gRPC call of the public API goes through."""

import asyncio
import inspect
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message

from ggufleet.errors import GgufleetError, RequestError
from ggufleet.rpc.credentials import authorization
from ggufleet.rpc.status import (
    INTERNAL_ERROR,
    REQUEST_ID,
    UnauthenticatedError,
    error_trailers,
    status_of,
    task_is_cancelled,
)
from ggufleet_coordinator.api.auth import Gate
from ggufleet_coordinator.api.tracebacks import drop_tracebacks
from ggufleet_coordinator.requests import validation
from ggufleet_coordinator.requests.bounds import CallerSemaphores
from ggufleet_coordinator.requests.context import current_request

log = logging.getLogger(__name__)

_MAX_DETAIL_CHARACTERS = 500
"""Clients drop a status of over 8 KiB, and a character can take 12 bytes in one."""

_READS_AT_ONCE = 64
"""gRPC tells a request's size only once it has it all, so a caller's are read few at a time."""

_HEALTH = "/grpc.health.v1.Health/"

Context = grpc.aio.ServicerContext[Any, Any]
_Request = TypeVar("_Request", bound=Message)


class _UnansweredError(Exception):
    """A call that never became a request."""

    def __init__(self, status: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.status = status


class RpcHandlers(grpc.aio.ServerInterceptor):
    """Makes handlers. A generated servicer would parse a request before it could be refused.

    As an interceptor it keeps strangers from every service but health, and reads none of their
    messages.
    """

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._reads = CallerSemaphores(_READS_AT_ONCE)
        self._calls = 0
        self.idle = asyncio.Event()
        """This is set while no call is under way."""
        self.idle.set()
        self.probe_method = f"/ggufleet.Probe/{secrets.token_hex(16)}"
        """Does nothing, after the wait of any call. Health checks have a queue of their own."""

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        method = handler_call_details.method
        if method == self.probe_method:
            return grpc.unary_unary_rpc_method_handler(_echo)
        caller = self._gate.identify(authorization(handler_call_details.invocation_metadata))
        allowed = caller is not None or method.startswith(_HEALTH)
        if allowed and (handler := await continuation(handler_call_details)):
            return _only_on_the_port(handler)

        async def refuse(_: object, context: Context) -> None:
            await self._serve("a call", context, _unknown if allowed else _deny)

        return _only_on_the_port(grpc.stream_stream_rpc_method_handler(refuse))

    def unary(self, kind: type[_Request], method: Callable[..., Any]) -> Any:
        return grpc.stream_unary_rpc_method_handler(self._guard(kind, method), None, _serialize)

    def stream(self, kind: type[_Request], method: Callable[..., Any]) -> Any:
        return grpc.stream_stream_rpc_method_handler(self._guard(kind, method), None, _serialize)

    def _guard(
        self, kind: type[_Request], method: Callable[[_Request, Context], Awaitable[Any]]
    ) -> Callable[[object, Context], Any]:
        """The handler reads the request itself, so a call is admitted and counted before that."""
        name = kind.__name__.removesuffix("Request")

        async def handle(_: object, context: Context) -> Any:
            async def work() -> Any:
                return await method(_parse(kind, await self._read(context)), context)

            return await self._serve(name, context, work)

        return handle

    async def _read(self, context: Context) -> bytes:
        call = current_request.get()
        async with self._reads.of(call.sharer):
            payload = await context.read()
        if not isinstance(payload, bytes):
            raise _UnansweredError(grpc.StatusCode.CANCELLED, "the call ended before its request")
        validation.check_request_size(len(payload))
        call.hold_memory(len(payload))
        return payload

    async def _serve(self, what: str, context: Context, work: Callable[[], Awaitable[Any]]) -> Any:
        """Whatever goes wrong in `work`, its caller gets a status with no internal text."""
        headers: dict[str, Any] = dict(tuple(context.invocation_metadata() or ()))
        trailers = {}
        self._calls += 1
        self.idle.clear()
        with self._gate.receive(what, _host(context.peer())) as call:
            try:
                await self._gate.check(call, headers.get("authorization"), headers)
                context.set_trailing_metadata(((REQUEST_ID, call.request_id),))
                response = await work()
                call.status = grpc.StatusCode.OK
                return response
            except grpc.aio.InternalError:  # A write found the caller gone.
                return None
            except _UnansweredError as error:
                call.status, details = error.status, str(error)
            except GgufleetError as error:
                call.status = status_of(error)
                details = str(error)[:_MAX_DETAIL_CHARACTERS]
                trailers = error_trailers(error)
                drop_tracebacks(error)
            except (Exception, asyncio.CancelledError):
                # gRPC cancels this task when the call is over. Any other CancelledError that
                # escaped would leave the caller waiting for ever.
                if task_is_cancelled():
                    raise
                log.exception("%s failed", what, extra={"request_id": call.request_id})
                call.status, details = grpc.StatusCode.INTERNAL, INTERNAL_ERROR
            finally:
                self._calls -= 1
                if not self._calls:
                    self.idle.set()
        trailers[REQUEST_ID] = call.request_id
        await context.abort(call.status, details, tuple(trailers.items()))


def _only_on_the_port(handler: Any) -> Any:
    """The probe's local socket has no TLS. An interceptor is not told a call's peer, as this is."""
    kind = "_".join(
        "stream" if streams else "unary"
        for streams in (handler.request_streaming, handler.response_streaming)
    )
    serve = getattr(handler, kind)

    async def handle(request: object, context: Context) -> Any:
        if context.peer().startswith("unix"):
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED, "this socket serves no API; use the gRPC port"
            )
        if not inspect.isasyncgen(answer := serve(request, context)):
            return await answer
        async for response in answer:
            await context.write(response)
        return None

    return handler._replace(**{kind: handle})


async def _echo(payload: bytes, _: Context) -> bytes:
    return payload


async def _unknown() -> None:
    raise _UnansweredError(grpc.StatusCode.UNIMPLEMENTED, "this coordinator has no such method")


async def _deny() -> None:
    raise UnauthenticatedError("the API key is not valid")


def _host(peer: str) -> str:
    """gRPC writes a peer as ipv4:HOST:PORT or ipv6:%5BHOST%5D:PORT."""
    return unquote(peer.partition(":")[2].rpartition(":")[0]).strip("[]")


def _parse(kind: type[_Request], payload: bytes) -> _Request:
    try:
        return kind.FromString(payload)
    except DecodeError:
        raise RequestError(
            f"the request is not a valid {kind.__name__}; is all of its text UTF-8?"
        ) from None


def _serialize(response: Message) -> bytes:
    return response.SerializeToString()
