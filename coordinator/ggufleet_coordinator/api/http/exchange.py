"""The life of one HTTP request: its body is read, its handler runs, and its answer is sent.

This speaks ASGI itself. Starlette's responses miss a client that leaves before they begin, and
leave the generator behind a stream to the garbage collector.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ggufleet.errors import RequestError
from ggufleet.rpc.status import UnavailableError, task_is_cancelled
from ggufleet_coordinator.api.http.errors import ErrorShape, FieldNames, HttpError, report
from ggufleet_coordinator.requests.context import current_request
from ggufleet_coordinator.requests.validation import check_request_size

Json = dict[str, Any]

_INLINE_BYTES = 16_384
"""Reading this much JSON holds the loop for about a millisecond. More goes to a thread."""

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx would hold the events back.
]

_Result = TypeVar("_Result")


class Exchange:
    """What a handler reads its request from, and sends one document or a stream of events to.

    The status is sent with the first event, so a failure before that is an ordinary error response.
    """

    def __init__(self, request: Request, payload: bytes, send: Send, shape: ErrorShape) -> None:
        self.request = request
        self.field_names: FieldNames = {}
        """The handler sets this, so that an error names a field as the client does."""
        self.failure_events: Callable[[HttpError], Sequence[Json]] = lambda error: [shape(error)]
        """Makes the last events of a stream that fails."""
        self._payload = payload
        self._send = send
        self._shape = shape
        self._streaming = False

    async def read(self, translate: Callable[[bytes], _Result]) -> _Result:
        """Returns `translate(body)`, which runs on a thread if the body is large."""
        return await run(lambda: translate(self._payload), slow=len(self._payload) > _INLINE_BYTES)

    async def send_json(self, document: Json | bytes) -> None:
        data = document if isinstance(document, bytes) else msgspec.json.encode(document)
        await self._respond(Response(data, media_type="application/json"))

    async def send_events(self, events: Sequence[Json | bytes], *, last: bool = False) -> None:
        """Send server-sent events in one write. One that has a "type" is named by it."""
        if not self._streaming:
            self._streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
            await self._send(start)
        body = b"".join(map(_frame, events))
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def fail(self, failure: BaseException) -> None:
        error = report(failure, self.field_names)
        if self._streaming:
            await self.send_events(self.failure_events(error), last=True)
        else:
            await self._respond(error.response(self._shape))

    async def _respond(self, response: Response) -> None:
        status, headers = response.status_code, response.raw_headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": response.body})


Handler = Callable[[Exchange], Awaitable[None]]


class InFlight:
    """The handlers that are running, for a graceful shutdown."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self.draining = False

    async def drain(self) -> None:
        """Refuse new requests, and wait for the rest."""
        self.draining = True
        if self.tasks:
            await asyncio.wait(self.tasks)


class Endpoint:
    """An ASGI application that runs `handler`, and cancels it if the client leaves."""

    def __init__(self, handler: Handler, shape: ErrorShape, in_flight: InFlight) -> None:
        self._handler = handler
        self._shape = shape
        self._in_flight = in_flight

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            payload = await _receive_body(request)
        except ClientDisconnect:
            return
        task = asyncio.create_task(self._serve(Exchange(request, payload, send, self._shape)))
        self._in_flight.tasks.add(task)
        task.add_done_callback(self._in_flight.tasks.discard)
        try:
            # This comes when the answer is complete, or sooner if the client leaves.
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            task.cancel()
        # A client may be reading until the connection closes, so that goes before the accounting.
        await asyncio.sleep(0)

    async def _serve(self, exchange: Exchange) -> None:
        try:
            if self._in_flight.draining:
                raise UnavailableError("the coordinator is shutting down; try again later")
            await self._handler(exchange)
        except (Exception, asyncio.CancelledError) as failure:
            if task_is_cancelled():
                raise
            await exchange.fail(failure)


async def run(work: Callable[[], _Result], *, slow: bool) -> _Result:
    """Returns `work()`, from a thread if it is `slow` enough to stall other streams."""
    return await asyncio.to_thread(work) if slow else work()


def _frame(event: Json | bytes) -> bytes:
    if isinstance(event, bytes):
        return b"data: %b\n\n" % event
    name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))


async def _receive_body(request: Request) -> bytes:
    payload, call = bytearray(), current_request.get()
    try:
        check_request_size(held := int(request.headers.get("content-length", 0)))
        call.hold_memory(held)
        async for chunk in request.stream():
            payload += chunk
            check_request_size(len(payload))
            if not held:  # A chunked body does not announce its size.
                call.hold_memory(len(chunk))
    except RequestError as error:
        raise HTTPException(413, str(error)) from None
    return bytes(payload)
