"""Measure structured output, and how the coordinator copes with large inputs.

    python -m benchmarks.structured [MODEL] [--device D] [--replies N] [--streams N] [--tokens N]
                                    [--vary seed|format]

validity   sampled replies over 20 schemas each validate, or end with `length`
slowdown   the rate of a stream under a grammar beside free ones, and what they lose by it
scaling    tokenizing and stop matching at the usual size and at ten times that
stall      the longest gap in the free streams while a prompt of 1 MB is tokenized and judged

A worker caches masks, and by default each slowdown run repeats the constrained reply before it.
`--vary seed` times new replies of a known format, and `--vary format` the first reply of a new one.

It prints one JSON object, and exits with 1 if any reply is invalid.
"""

import argparse
import asyncio
import bisect
import itertools
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
import jsonschema
import uvloop

from benchmarks.schemas import SCHEMAS, array, integer, record, string
from ggufleet import AsyncClient, RequestError
from ggufleet.hub import DEFAULT_MODEL, resolve_model
from ggufleet.modelfile import read_model
from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet.rpc.channel import CHANNEL_OPTIONS
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.measure import Arrivals
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_coordinator.text.reply import ReplyText
from ggufleet_coordinator.text.tokenizer import Tokenizer
from ggufleet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ggufleet.v1.inference_pb2_grpc import InferenceServiceAsyncStub as Stub

CONTEXT = 8192
USUAL_CHARACTERS = 20_000
ENDLESS = array(record(name=string(maxLength=40), age=integer(0, 120)), CONTEXT, CONTEXT)
"""No reply can complete this format, so its stream needs a mask at every step of a run."""

Figures = dict[str, Any]


class Reader:
    """Notes when a stream's tokens come. It uses the bare stub, to keep up with a GPU."""

    def __init__(self, stub: "Stub", **options: Any) -> None:
        request = api.StreamGenerateRequest(
            text="Here is a long list of people, in JSON:",
            options=api.GenerationOptions(temperature=0.8, top_p=0.95, **options),
        )
        self.arrivals: list[tuple[float, int]] = []
        self._call = stub.StreamGenerate(request)
        self.task = asyncio.create_task(self._read())

    async def stop(self) -> None:
        """Raises whatever ended the stream before now."""
        if self.task.done():
            self.task.result()
        self._call.cancel()
        await asyncio.wait([self.task])

    def since(self, moment: float) -> Arrivals:
        """The first message after `moment`, and all that followed it."""
        return self.arrivals[bisect.bisect(self.arrivals, moment, key=itemgetter(0)) :]

    async def _read(self) -> None:
        async for response in self._call:
            self.arrivals.append((time.perf_counter(), len(response.reply.token_ids)))


async def all_heard_after(readers: list[Reader], moment: float, tokens: int = 0) -> None:
    """Wait until each has had a message after `moment`, and then so many more tokens."""
    for reader in readers:
        while not (arrivals := reader.since(moment)) or tokens_after_first(arrivals) < tokens:
            if reader.task.done():
                await reader.stop()
                raise SystemExit(f"a stream filled its context of {CONTEXT} too soon")
            await asyncio.sleep(0.005)


def tokens_after_first(arrivals: Arrivals) -> int:
    return sum(count for _, count in arrivals[1:])


def rate(arrivals: Arrivals) -> float:
    """It is timed from message to message, since one may carry a good part of a short run."""
    return tokens_after_first(arrivals) / (arrivals[-1][0] - arrivals[0][0])


async def validity(client: AsyncClient, replies: int, max_tokens: int) -> Figures:
    async def judge(seed: int, name: str) -> str:
        reply = await client.chat(
            f"Invent a short JSON example of this: {name}",
            json_schema=SCHEMAS[name],
            seed=seed,
            max_tokens=max_tokens,
        )
        if reply.finish.reason == "length":
            return "length"
        try:
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(reply.text), SCHEMAS[name], format_checker=checker)
        except (ValueError, jsonschema.ValidationError):
            print(f"invalid for {name!r} with seed {seed}: {reply.text!r}", file=sys.stderr)
            return "invalid"
        return "valid"

    began = time.perf_counter()
    counts = Counter(await asyncio.gather(*map(judge, range(replies), itertools.cycle(SCHEMAS))))
    verdicts = {verdict: counts[verdict] for verdict in ("valid", "length", "invalid")}
    return verdicts | {"seconds": round(time.perf_counter() - began, 2)}


async def slowdown(
    stub: "Stub", streams: int, tokens: int, repeats: int, vary: str | None = None
) -> Figures:
    """Runs with and without the constrained stream take turns, after a warm-up of each.

    A run lasts for the constrained reply's first `tokens`, and begins once the free streams have.
    They have no length, since a small model could finish one before the last has begun.
    """

    async def rates(constrained: int, run: int) -> tuple[float, float]:
        """Tokens a second of all the free streams, and of the constrained one."""
        schema = ENDLESS | {"maxItems": CONTEXT + run} if vary == "format" else ENDLESS
        format, seed = api.Format(json_schema=json.dumps(schema)), run if vary == "seed" else 0
        free = [Reader(stub, ignore_eos=True, seed=seed) for seed in range(streams - 1)]
        await all_heard_after(free, 0)
        began = time.perf_counter()
        others = [Reader(stub, format=format, seed=seed) for _ in range(constrained)]
        await all_heard_after(others or free, began, tokens)
        await all_heard_after(free, began, 1)
        measured = [rate(each.since(began)) for each in free + others]
        await asyncio.gather(*(each.stop() for each in free + others))
        return sum(measured[: len(free)]), sum(measured[len(free) :])

    runs = [((await rates(0, run))[0], *await rates(1, run)) for run in range(1 + repeats)]
    alone, beside, constrained = map(statistics.median, zip(*runs[1:], strict=True))
    shares = [100 * (streams - 1) * own / free for _, free, own in runs[1:]]
    return {
        "free_tokens_per_second": round(alone, 1),
        "beside_a_grammar": round(beside, 1),
        "percent_slower": round(100 * (1 - beside / alone), 1),
        "one_free_stream": round(beside / (streams - 1), 1),
        "the_constrained_stream": round(constrained, 1),
        "percent_of_a_free_one": round(statistics.median(shares), 1),
        "least_and_most_percent": [round(min(shares), 1), round(max(shares), 1)],
    }


async def stall(client: AsyncClient, stub: "Stub", streams: int) -> Figures:
    """The prompt is past the context, so it is refused, but only once it has been tokenized."""
    text = prose(10**6)
    readers = [Reader(stub, ignore_eos=True) for _ in range(streams - 1)]
    await all_heard_after(readers, 0)

    async def send() -> None:
        try:
            await client.chat(text)
        except RequestError as error:
            if "context holds" not in str(error):
                raise

    async def timed(work: Awaitable[None]) -> tuple[float, float]:
        began = time.perf_counter()
        await work
        return began, time.perf_counter()

    quiet, busy = await timed(asyncio.sleep(0.3)), await timed(send())
    await all_heard_after(readers, busy[1])
    await asyncio.gather(*(each.stop() for each in readers))
    arrivals = [each.arrivals for each in readers]
    return {
        "prompt_ms": milliseconds(busy[1] - busy[0]),
        "longest_gap_ms": milliseconds(max(longest_gap(each, *busy) for each in arrivals)),
        "longest_gap_before_ms": milliseconds(max(longest_gap(each, *quiet) for each in arrivals)),
    }


def scaling(model: Path) -> Figures:
    """Time the coordinator's text code in this process, with the most stop strings allowed."""
    tokenizer = Tokenizer(read_vocabulary(read_model(model)))
    stops = [f"{prose(60, seed)}\0" for seed in range(64)]

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_bos=True, parse_control=True)

    def match(tokens: list[int]) -> None:
        reply = ReplyText(tokenizer, stops)
        for token in tokens:
            reply.push(token)

    def compare(work: Callable[[Any], object], make: Callable[[int, int], object]) -> Figures:
        """`make` takes a size and a seed. No input comes twice, or it would be found cached."""
        small, big = (
            min(seconds_of(work, make(size, size + repeat)) for repeat in range(3))
            for size in (USUAL_CHARACTERS, 10 * USUAL_CHARACTERS)
        )
        return {
            "1x_ms": milliseconds(small),
            "10x_ms": milliseconds(big),
            "ratio": round(big / small, 1),
        }

    return {
        "tokenize_prose": compare(encode, prose),
        "tokenize_one_word": compare(
            encode, lambda size, seed: prose(size, seed).replace(" ", "e")
        ),
        "match_stops": compare(match, lambda size, seed: encode(prose(size // 10, seed))),
    }


def longest_gap(arrivals: Arrivals, start: float, end: float) -> float:
    pairs = itertools.pairwise(at for at, _ in arrivals)
    return max(after - before for before, after in pairs if after > start and before < end)


def prose(characters: int, seed: int = 0) -> str:
    letters = "eeettaaooiinnsshrdlcumwfgypb" + " " * 6
    return "".join(random.Random(seed).choices(letters, k=characters))


def seconds_of(work: Callable[[Any], object], argument: object) -> float:
    """Measure CPU time, which other programs' load does not add to."""
    began = time.process_time()
    work(argument)
    return time.process_time() - began


def milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 1)


async def measure(address: str, args: argparse.Namespace) -> Figures:
    channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
    stub = InferenceServiceStub(channel)
    async with AsyncClient(address) as client, channel:
        return {
            "validity": await validity(client, args.replies, args.tokens),
            "slowdown": await slowdown(stub, args.streams, args.tokens, args.repeats, args.vary),
            "stall": await stall(client, stub, args.streams),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--replies", type=int, default=200, help="to validate")
    parser.add_argument("--streams", type=int, default=32, help="one of them constrained")
    parser.add_argument("--tokens", type=int, default=128, help="in a reply, and in a run")
    parser.add_argument("--repeats", type=int, default=3, help="of each slowdown run")
    parser.add_argument("--vary", choices=["seed", "format"], help="between slowdown runs")
    args = parser.parse_args()
    model = resolve_model(args.model)
    worker = WorkerSettings(model, args.device, port=0, speculate="off", context=CONTEXT)
    with LocalFleet([worker], LogStyle(), port=0) as fleet:
        figures = uvloop.run(measure(fleet.wait_ready().grpc, args))
    print(json.dumps(figures | {"scaling": scaling(model)}, indent=2))
    sys.exit(1 if figures["validity"]["invalid"] else 0)


if __name__ == "__main__":
    main()
