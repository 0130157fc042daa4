"""The life of one completion: its body is read, its work runs, and its answer or error is sent.

This speaks ASGI itself. Starlette's responses miss a client that leaves before they begin, and
leave the generator behind a stream to the garbage collector.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ggufleet.errors import RequestError
from ggufleet.rpc.status import UnavailableError, task_is_cancelled
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.openai import answers, failures
from ggufleet_coordinator.api.openai.bodies import Body
from ggufleet_coordinator.requests import validation as limits
from ggufleet_coordinator.requests.replies import Replies

_INLINE_BYTES = 16_384
_INLINE_TOKENS = 16
"""Reading or writing this much holds the loop for about a millisecond. More goes to a thread."""

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Job:
    """How to start the work for one prompt, and how to write its choices."""

    start: Callable[[], Awaitable[Replies]]
    choices: answers.ChatChoices | answers.TextChoices


@dataclass(frozen=True)
class Order:
    body: Body
    jobs: Sequence[Job]
    """Only one, if the body asks for a stream."""


class Calls:
    """The completions under way."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[None]] = set()
        self.draining = False

    async def drain(self) -> None:
        """Refuse new ones, and wait for the rest."""
        self.draining = True
        if self.running:
            await asyncio.wait(self.running)


class Completions:
    """An ASGI application. `read` makes an Order of a body, or raises RequestError."""

    def __init__(self, read: Callable[[bytes], Order], calls: Calls) -> None:
        self._read = read
        self._calls = calls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            payload = await _receive_body(Request(scope, receive))
        except ClientDisconnect:
            return
        call = asyncio.create_task(self._answer(payload, _Output(send)))
        self._calls.running.add(call)
        call.add_done_callback(self._calls.running.discard)
        try:
            # This comes when the answer is complete, or sooner if the client leaves.
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            call.cancel()

    async def _answer(self, payload: bytes, output: "_Output") -> None:
        try:
            if self._calls.draining:
                raise UnavailableError("the coordinator is shutting down; try again later")
            order = await _run(lambda: self._read(payload), len(payload) > _INLINE_BYTES)
            await (_stream if order.body.stream else _whole)(order, output)
        except (Exception, asyncio.CancelledError) as failure:
            if task_is_cancelled():
                raise
            await output.fail(failure)


class _Output:
    """Sends one document, or events. The status waits for the first, so that it can be an error."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._streaming = False

    async def document(self, data: bytes) -> None:
        await self._respond(Response(data, media_type="application/json"))

    async def event(self, data: bytes, *, last: bool = False) -> None:
        if not self._streaming:
            self._streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
            await self._send(start)
        body = b"data: %b\n\n" % data
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def fail(self, failure: BaseException) -> None:
        response = failures.respond(failure)
        if self._streaming:
            await self.event(bytes(response.body), last=True)
        else:
            await self._respond(response)

    async def _respond(self, response: Response) -> None:
        status, headers = response.status_code, response.raw_headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": response.body})


async def _receive_body(request: Request) -> bytes:
    payload = bytearray()
    try:
        limits.check_request_size(int(request.headers.get("content-length", 0)))
        async for chunk in request.stream():
            payload += chunk
            limits.check_request_size(len(payload))
    except RequestError as error:
        raise HTTPException(413, str(error)) from None
    return bytes(payload)


async def _whole(order: Order, output: _Output) -> None:
    async def finish(job: Job) -> tuple[str, list[api.Reply]]:
        with await job.start() as replies:
            return replies.model, await replies.whole()

    tasks = [asyncio.create_task(finish(job)) for job in order.jobs]
    try:
        models, results = zip(*await asyncio.gather(*tasks), strict=True)
    finally:
        for task in tasks:
            task.cancel()
    pairs = [(job, reply) for job, each in zip(order.jobs, results, strict=True) for reply in each]
    replies, style = [reply for _, reply in pairs], order.jobs[0].choices

    def write() -> bytes:
        choices = [job.choices.whole(r) | {"index": i} for i, (job, r) in enumerate(pairs)]
        heading = answers.heading(style.prefix, style.whole_kind, models[0])
        return msgspec.json.encode(heading | {"choices": choices, "usage": answers.usage(replies)})

    await output.document(await _run(write, _is_long(*replies)))


async def _stream(order: Order, output: _Output) -> None:
    [job], options = order.jobs, order.body.stream_options
    with_usage = options is not None and options.include_usage
    last_pieces = []

    def write(piece: api.Reply) -> bytes:
        return msgspec.json.encode(heading | {"choices": [job.choices.piece(piece)]})

    with await job.start() as replies:
        heading = answers.heading(job.choices.prefix, job.choices.chunk_kind, replies.model)
        if with_usage:
            heading["usage"] = None
        openings = job.choices.openings()
        async for piece in replies:
            while openings:
                await output.event(msgspec.json.encode(heading | {"choices": [openings.pop(0)]}))
            await output.event(await _run(partial(write, piece), _is_long(piece)))
            if piece.HasField("finish"):
                last_pieces.append(piece)
    if with_usage:
        usage = answers.usage(last_pieces)
        await output.event(msgspec.json.encode(heading | {"choices": [], "usage": usage}))
    await output.event(b"[DONE]", last=True)


def _is_long(*replies: api.Reply) -> bool:
    return sum(len(reply.tokens) + len(reply.prompt) for reply in replies) > _INLINE_TOKENS


async def _run(work: Callable[[], _Result], slow: bool) -> _Result:
    return await asyncio.to_thread(work) if slow else work()
