"""Loads that gRPC clients put on a coordinator, with the time at which every message came."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc

from benchmarks import workload
from ggufleet.errors import GgufleetError
from ggufleet.rpc.channel import CHANNEL_OPTIONS
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet_cli.measure import Arrivals, Case

if TYPE_CHECKING:
    from ggufleet.v1.inference_pb2_grpc import InferenceServiceAsyncStub

_SHORT_PROMPT = 128


@dataclass(frozen=True)
class Gaps:
    """Inter-token latencies in seconds. A message of n tokens adds one gap and n - 1 zeros."""

    tokens: list[float]
    messages: list[float]


async def decode_rate(address: str, case: Case, repeats: int, reply_tokens: int) -> float:
    """Measure the decode rate of benchmarks.bare's workload, but through the coordinator."""
    async with _connect(address) as (stub, vocabulary_size, _):
        results = []
        for prompts in workload.runs(case, repeats, vocabulary_size):
            requests = _requests(prompts, reply_tokens)
            results.append(await asyncio.gather(*(_read(stub, each, []) for each in requests)))
    return workload.median_rate(results, reply_tokens)


async def interrupt_streams(
    address: str, streams: int, prompt_tokens: int, seconds: int
) -> tuple[Gaps, list[float]]:
    """Send a prompt every second among decoding streams, whether or not the last was answered.

    Returns the streams' gaps meanwhile, and each prompt's seconds to its first token.
    """
    async with _connect(address) as (stub, vocabulary_size, context):
        short = workload.prompts("streams", streams, _SHORT_PROMPT, vocabulary_size)
        long = _requests(workload.prompts("arrivals", seconds, prompt_tokens, vocabulary_size), 1)
        received: list[list[tuple[float, int]]] = [[] for _ in short]
        readers = [
            asyncio.create_task(_read(stub, request, arrivals))
            for request, arrivals in zip(
                _requests(short, context - _SHORT_PROMPT), received, strict=True
            )
        ]

        async def all_heard_after(moment: float) -> None:
            while not all(arrivals and arrivals[-1][0] > moment for arrivals in received):
                for reader in filter(asyncio.Task.done, readers):
                    reader.result()
                    raise GgufleetError("a stream filled its context too soon; lower --seconds")
                await asyncio.sleep(0.01)

        async def first_token(delay: int, request: api.StreamGenerateRequest) -> float:
            await asyncio.sleep(delay)
            sent = time.perf_counter()
            [(at, _)] = await _read(stub, request, [])
            return at - sent

        try:
            await all_heard_after(0)
            start = time.perf_counter()
            waits = await asyncio.gather(*itertools.starmap(first_token, enumerate(long)))
            end = max(start + seconds, time.perf_counter())
            await all_heard_after(end)
        finally:
            for reader in readers:
                reader.cancel()
            await asyncio.gather(*readers, return_exceptions=True)
    return gaps_between(received, start, end), waits


def gaps_between(streams: Sequence[Arrivals], start: float, end: float) -> Gaps:
    """Return, uncut, the gaps that overlap the time from `start` to `end`."""
    gaps = Gaps([], [])
    for arrivals in streams:
        for (before, _), (at, count) in itertools.pairwise(arrivals):
            if at > start and before < end:
                gaps.messages.append(at - before)
                gaps.tokens.extend([at - before, *[0.0] * (count - 1)])
    return gaps


@asynccontextmanager
async def _connect(address: str) -> AsyncIterator[tuple["InferenceServiceAsyncStub", int, int]]:
    """A stub, and the vocabulary size and context of the only model."""
    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        stub = InferenceServiceStub(channel)
        models = (await stub.ListModels(api.ListModelsRequest())).models
        if not models:
            raise GgufleetError("the coordinator has lost its worker")
        yield stub, models[0].vocabulary_size, models[0].context_length


def _requests(prompts: list[list[int]], max_tokens: int) -> list[api.StreamGenerateRequest]:
    return [
        api.StreamGenerateRequest(
            tokens=api.TokenIds(ids=prompt),
            options=api.GenerationOptions(
                temperature=workload.TEMPERATURE,
                top_p=workload.TOP_P,
                seed=index,
                ignore_eos=True,
                max_tokens=max_tokens,
            ),
        )
        for index, prompt in enumerate(prompts)
    ]


async def _read(
    stub: "InferenceServiceAsyncStub",
    request: api.StreamGenerateRequest,
    arrivals: list[tuple[float, int]],
) -> Arrivals:
    """Record a stream in `arrivals`, which the caller keeps even if the task is cancelled."""
    async for response in stub.StreamGenerate(request):
        if count := len(response.reply.token_ids):
            arrivals.append((time.perf_counter(), count))
    return arrivals
