"""Measures tokens a second at a gRPC client of any coordinator.

ppN     a prompt of N tokens, from the send to the first token
tgB     B streams, each after a prompt of 128: the tokens received between the last stream's
        first token and the first stream's last, which are at least 128 for every stream
tgB@N   the same after prompts of N
embB@N  one request of B inputs of N tokens, to embed or rerank, from the send to the answer
"""

import asyncio
import contextlib
import random
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc
import uvloop

from ggufleet.errors import GgufleetError
from ggufleet.rpc.channel import CHANNEL_OPTIONS
from ggufleet.rpc.status import error_of
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from ggufleet.v1.inference_pb2_grpc import InferenceServiceAsyncStub

STEPS = 128

_STREAMS_PER_CONNECTION = 100  # the least that HTTP/2 advises a server or proxy to allow
_SHORT_RUNS = 8  # before giving up on the streams ever running side by side

Arrivals = Sequence[tuple[float, int]]
"""One stream's pieces: when each came, and how many tokens it held."""


@dataclass(frozen=True)
class Case:
    name: str
    streams: int
    prompt_tokens: int
    decoding: bool
    pooled: bool = False
    """Whether it is for an embedding model or a reranker, whose inputs are the `streams`."""

    @property
    def least_context(self) -> int:
        return self.prompt_tokens + (not self.pooled) + (STEPS if self.decoding else 0)


def parse_case(name: str) -> Case:
    number = "([1-9][0-9]{0,8})"
    if match := re.fullmatch(f"pp{number}", name):
        return Case(name, 1, int(match[1]), decoding=False)
    if match := re.fullmatch(f"tg{number}(?:@{number})?", name):
        return Case(name, int(match[1]), int(match[2] or 128), decoding=True)
    if match := re.fullmatch("emb([1-9][0-9]{0,3})@" + number, name):
        return Case(name, int(match[1]), int(match[2]), decoding=False, pooled=True)
    raise GgufleetError(
        f"{name!r} is not a case; write ppN, tgB, tgB@N or embB@N, as in pp512 or tg8"
    )


def measure(address: str, case: Case, repeats: int = 3, model: str = "") -> float:
    """Return the median rate of `repeats` runs after a warm-up. `model` may be empty."""
    try:
        return round(statistics.median(uvloop.run(_rates(address, case, repeats, model))), 1)
    except grpc.RpcError as error:
        raise error_of(error, address) from None


def shared_window(streams: Sequence[Arrivals]) -> tuple[float, list[int]]:
    """Return how long all the streams ran together, and how many tokens each got meanwhile."""
    start = max(arrivals[0][0] for arrivals in streams)
    end = min(arrivals[-1][0] for arrivals in streams)
    counts = [sum(n for at, n in arrivals if start < at <= end) for arrivals in streams]
    return end - start, counts


async def _rates(address: str, case: Case, repeats: int, model: str) -> list[float]:
    async with contextlib.AsyncExitStack() as stack:
        stubs = []
        for _ in range(0, case.streams, _STREAMS_PER_CONNECTION):
            channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
            stubs.append(InferenceServiceStub(await stack.enter_async_context(channel)))
        listed = await stubs[0].ListModels(api.ListModelsRequest())
        tokens = min((each.vocabulary_size for each in listed.models), default=1)
        load = _Load(stubs, case, model, tokens)
        if case.pooled:
            tasks = {each.task for each in listed.models if model in ("", each.name)}
            ranks = tasks == {api.TASK_RERANK}
            return [await _pooled_rate(load, ranks) for _ in range(1 + repeats)][1:]
        if case.decoding:
            return await _decode_rates(load, repeats)
        return [await _prompt_rate(load) for _ in range(1 + repeats)][1:]


@dataclass(frozen=True)
class _Load:
    stubs: Sequence["InferenceServiceAsyncStub"]
    case: Case
    model: str
    vocabulary_size: int

    async def run(self, max_tokens: int) -> tuple[float, list[Arrivals]]:
        """Send every stream a new prompt. Returns when that began, and what each received."""
        options = api.GenerationOptions(
            temperature=0.8, top_p=0.95, ignore_eos=True, max_tokens=max_tokens
        )
        requests = [
            api.StreamGenerateRequest(model=self.model, tokens=self.prompt(), options=options)
            for _ in range(self.case.streams)
        ]
        sent = time.perf_counter()
        streams = (
            self._read(self.stubs[index // _STREAMS_PER_CONNECTION], request)
            for index, request in enumerate(requests)
        )
        return sent, await asyncio.gather(*streams)

    def prompt(self) -> api.TokenIds:
        ids = random.choices(range(self.vocabulary_size), k=self.case.prompt_tokens)
        return api.TokenIds(ids=ids)

    async def _read(
        self, stub: "InferenceServiceAsyncStub", request: api.StreamGenerateRequest
    ) -> Arrivals:
        arrivals = []
        async for response in stub.StreamGenerate(request):
            if count := len(response.reply.token_ids):
                arrivals.append((time.perf_counter(), count))
        finish = response.reply.finish
        if finish.cached_tokens:
            raise GgufleetError(f"{self.case.name} found a random prompt cached; run it again")
        if finish.completion_tokens < request.options.max_tokens:
            raise GgufleetError(
                f"{self.case.name} needs a context of "
                f"{self.case.prompt_tokens + request.options.max_tokens} tokens, and the model's "
                f"holds {finish.prompt_tokens + finish.completion_tokens}; choose a smaller case"
            )
        return arrivals


async def _prompt_rate(load: _Load) -> float:
    sent, [[(arrival, _)]] = await load.run(max_tokens=1)
    return load.case.prompt_tokens / (arrival - sent)


async def _pooled_rate(load: _Load, ranks: bool) -> float:
    """A reranker takes only text, so its documents are cut to size and the query comes on top."""
    stub, case, inputs = load.stubs[0], load.case, range(load.case.streams)
    response: api.RerankResponse | api.EmbedResponse
    if ranks:
        pairs = api.RerankRequest(
            model=load.model,
            query="a",
            documents=[" a" * case.prompt_tokens for _ in inputs],
            max_document_tokens=case.prompt_tokens,
        )
        sent = time.perf_counter()
        response = await stub.Rerank(pairs)
    else:
        request = api.EmbedRequest(model=load.model, tokens=[load.prompt() for _ in inputs])
        sent = time.perf_counter()
        response = await stub.Embed(request)
    return response.prompt_tokens / (time.perf_counter() - sent)


async def _decode_rates(load: _Load, repeats: int) -> list[float]:
    """The first stream gets a head start while the others' prompts are read. Each run, from the
    warm-up on, shows how much longer than STEPS the next must be, and one that falls short is
    repeated. A fixed allowance would have to be large, and long contexts are slower.
    """
    rates: list[float] = []
    max_tokens, warm, short_runs = 1 + STEPS, False, 0
    while len(rates) < repeats:
        _, streams = await load.run(max_tokens)
        seconds, counts = shared_window(streams)
        if min(counts) < STEPS:
            short_runs += 1
        elif warm:
            rates.append(sum(counts) / seconds)
            short_runs = 0
        if short_runs == _SHORT_RUNS:
            raise GgufleetError(
                f"the streams of {load.case.name} never ran together for {STEPS} tokens; "
                "raise --max-sequences or --kv-tokens, or choose a smaller case"
            )
        outside = max_tokens - min(counts)
        max_tokens, warm = STEPS + outside + min(outside // 2, 16), True
    return rates
