"""A client process that keeps streams going, over gRPC or HTTP, for as little CPU as it can."""

import asyncio
import gc
import itertools
import json
import random
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

import grpc
import uvloop

from benchmarks import workload
from ggufleet.errors import GgufleetError
from ggufleet.rpc.channel import CHANNEL_OPTIONS
from ggufleet.rpc.status import RETRY_AFTER, OverloadedError, error_of
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from ggufleet.v1.inference_pb2_grpc import InferenceServiceAsyncStub

PROMPT_TOKENS = 16
PROMPT_WORDS = 24
REPLY_TOKENS = 512

_CHANNELS = 16
"""A connection stays with one front end, so a client has several."""

_WORDS = ["the", "fleet", "answers", "many", "teams", "while", "workers", "come", "and", "go"]
_USAGE = re.compile(rb'"completion_tokens":(\d+)')
_RETRY_AFTER = re.compile(rb"%b: (\d+)" % RETRY_AFTER.encode())
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_TAIL_BYTES = 64


@dataclass(frozen=True)
class Load:
    address: str
    http: bool
    streams: int
    """Each is followed by another when it ends, or after its retry delay when it is refused."""
    per_second: float = 0
    """If this is set, streams begin at this rate instead, whatever becomes of the others."""


class Count(NamedTuple):
    at: float
    tokens: int
    refusals: int


def serve_loads(pipe: Connection) -> None:
    """For each Load, answer True with a Count until False ends it."""

    async def serve() -> None:
        while True:
            await _Caller(await asyncio.to_thread(pipe.recv)).run(pipe)
            pipe.send(None)

    gc.freeze()
    uvloop.run(serve())


class _Caller:
    def __init__(self, load: Load) -> None:
        self._load = load
        self._tokens = self._refusals = 0
        self._tasks: set[asyncio.Task[object]] = set()
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def run(self, pipe: Connection) -> None:
        load = self._load
        async with AsyncExitStack() as stack:
            ask: Callable[[int], Awaitable[None]] = self._chat_over_http
            if not load.http:
                dial = partial(grpc.aio.insecure_channel, load.address, CHANNEL_OPTIONS)
                channels = [await stack.enter_async_context(dial()) for _ in range(_CHANNELS)]
                stubs = itertools.cycle(map(InferenceServiceStub, channels))
                ask = lambda length: self._generate(next(stubs), length)  # noqa: E731
            async with asyncio.TaskGroup() as self._group:
                for _ in range(load.streams):
                    # First replies are of all lengths, so that they end at all times.
                    first = random.randint(1, REPLY_TOKENS)
                    self._spawn(
                        self._once(ask, first) if load.per_second else self._keep(ask, first)
                    )
                if load.per_second:
                    self._spawn(self._flood(ask))
                while await asyncio.to_thread(pipe.recv):
                    pipe.send(Count(time.perf_counter(), self._tokens, self._refusals))
                for task in self._tasks:
                    task.cancel()
        for _, writer in self._idle:
            writer.close()

    def _spawn(self, work: Coroutine[None, None, object]) -> None:
        self._tasks.add(task := self._group.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _once(self, ask: Callable[[int], Awaitable[None]], length: int) -> float:
        """Returns the retry delay of a refusal, or else 0."""
        try:
            await ask(length)
        except OverloadedError as error:
            self._refusals += 1
            return error.retry_seconds
        return 0

    async def _keep(self, ask: Callable[[int], Awaitable[None]], length: int) -> None:
        while True:
            await asyncio.sleep(await self._once(ask, length))
            length = REPLY_TOKENS

    async def _flood(self, ask: Callable[[int], Awaitable[None]]) -> None:
        due = time.monotonic()
        while True:
            due += random.expovariate(self._load.per_second)
            await asyncio.sleep(due - time.monotonic())
            self._spawn(self._once(ask, REPLY_TOKENS))

    async def _generate(self, stub: "InferenceServiceAsyncStub", length: int) -> None:
        options = api.GenerationOptions(
            temperature=workload.TEMPERATURE, top_p=workload.TOP_P, max_tokens=length
        )
        prompt = api.TokenIds(ids=random.randbytes(PROMPT_TOKENS))
        call = stub.StreamGenerate(api.StreamGenerateRequest(tokens=prompt, options=options))
        try:
            async for response in call:
                self._tokens += len(response.reply.token_ids)
        except grpc.RpcError as failure:
            raise error_of(failure, self._load.address) from None

    async def _chat_over_http(self, length: int) -> None:
        """Reads the events as bytes, since parsing them would cost more than writing them does."""
        host, _, port = self._load.address.rpartition(":")
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection(host, port)
        )
        try:
            writer.write(_chat(length))
            head = await reader.readuntil(b"\r\n\r\n")
            if not head.startswith(b"HTTP/1.1 200"):
                if delay := _RETRY_AFTER.search(head):
                    raise OverloadedError("refused", int(delay[1]) / 1000)
                raise GgufleetError(f"a chat failed: {head + await reader.read(1000)!r}")
            counted, data = 0, b""
            while not data.endswith(_LAST_CHUNK):
                if not (more := await reader.read(2**16)):
                    raise GgufleetError("a chat was cut off")
                data = data[-_TAIL_BYTES:] + more
                so_far = max([counted, *map(int, _USAGE.findall(data))])
                self._tokens, counted = self._tokens + so_far - counted, so_far
            if counted != length:
                raise GgufleetError(f"a chat ended after {counted} tokens of {length}: {data!r}")
        except BaseException:
            writer.close()
            raise
        self._idle.append((reader, writer))


def _chat(length: int) -> bytes:
    body = json.dumps(
        {
            "messages": [
                {"role": "user", "content": " ".join(random.choices(_WORDS, k=PROMPT_WORDS))}
            ],
            "temperature": workload.TEMPERATURE,
            "top_p": workload.TOP_P,
            "max_tokens": length,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
    )
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: fleet\r\ncontent-type: application/json"
    return f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
