"""Run streams through faults, on real processes and a tiny model, and compare with a calm run.

    python -m benchmarks.chaos [--streams 2000] [--faults 50] [--seed 0]

Three workers and two coordinators listen on loopback. The Python client reads the streams, half of
which are turns of sessions. They come in waves. A wave meets up to two faults, the second just
after the first has moved its streams, and then the fleet is mended. A fault counts only if it moved
a stream: one that missed is done again to the same wave. The calm run has a fleet of its own.

The exit status is 1 if a stream was lost or differs in its text, tokens, log-probabilities or end.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.faults import CUT_LINK, SIGNALS, Fleet, open_fleet, read
from benchmarks.servers import ready
from ggufleet import AsyncClient, Reply
from ggufleet.client.options import ChatOptions
from ggufleet.client.streams import AsyncStream
from ggufleet.errors import GgufleetError
from ggufleet_worker.settings import WorkerSettings
from tests.tiny import write_tiny_model

COORDINATOR_KILL = "coordinator kill"
FAULTS = (*SIGNALS, CUT_LINK, COORDINATOR_KILL)

_SCHEMA = {"type": "array", "items": {"enum": ["é", "€uro", "no"]}, "minItems": 25, "maxItems": 30}
STYLES: dict[str, ChatOptions] = {
    "greedy": {"temperature": 0, "ignore_eos": True},
    "sampled": {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "ignore_eos": True},
    "schema": {"json_schema": _SCHEMA, "max_tokens": 400},
    # Of so few bytes, a character or a stop string is often half sent.
    "stop": {
        "logit_bias": dict.fromkeys("abé".encode(), 100),
        "temperature": 4,
        "stop": ["abé", "éba"],
    },
}

_WORKERS = 3
_MOST_TRIES = 10
_STREAM_SECONDS = 120

Outcome = Reply | GgufleetError


@dataclass(frozen=True)
class Turn:
    name: str
    message: str
    options: ChatOptions
    in_session: bool


class Wave:
    """A set of concurrent streams, spread over the coordinators, that fail over between them."""

    def __init__(self, turns: Sequence[Turn], clients: Sequence[AsyncClient]) -> None:
        self.tokens = 0
        self._begun: set[str] = set()
        self._changed = asyncio.Event()
        self._reads = [
            asyncio.create_task(self._read(*each)) for each in zip(turns, itertools.cycle(clients))
        ]

    async def advance(self, tokens: int) -> None:
        """Wait until every stream has begun and this many more tokens have come, or all end."""
        goal = self.tokens + tokens
        while self.tokens < goal or len(self._begun) < len(self._reads):
            if all(each.done() for each in self._reads):
                return
            await self._changed.wait()
            self._changed.clear()

    async def outcomes(self) -> list[Outcome]:
        return await asyncio.gather(*self._reads)

    async def _read(self, turn: Turn, client: AsyncClient) -> Outcome:
        try:
            ask: Callable[..., AsyncStream] = client.stream_chat
            if turn.in_session:
                ask = partial(client.sessions.stream_chat, (await client.sessions.create()).id)
            stream = ask(turn.message, timeout=_STREAM_SECONDS, **turn.options)
            async for piece in stream:
                self.tokens += len(piece.token_ids)
                self._begun.add(turn.name)
                self._changed.set()
            return await stream.result()
        except GgufleetError as error:
            return error
        finally:
            self._begun.add(turn.name)
            self._changed.set()


@asynccontextmanager
async def start_wave(fleet: Fleet, turns: Sequence[Turn]) -> AsyncIterator[Wave]:
    addresses = [ready(child).grpc for _, child in sorted(fleet.coordinators.items())]
    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(AsyncClient(addresses[first:] + addresses[:first]))
            for first in range(len(addresses))
        ]
        yield Wave(turns, clients)


async def kill_coordinator(fleet: Fleet, wave: Wave, victim: int, earlier: Sequence[int]) -> int:
    """Kill a coordinator, and return how many session turns failed over to the other."""
    other = 1 - victim
    fleet.kill_coordinator(victim)
    own = (await wave.outcomes())[other::2]
    return await turns_served(fleet, other) - earlier[other] - len(own)


async def turns_served(fleet: Fleet, index: int) -> int:
    return await read(fleet.coordinators[index], "request_success_total")


def plan_turns(count: int, rng: random.Random) -> list[Turn]:
    turns = []
    for index in range(count):
        style = rng.choice(list(STYLES))
        options: ChatOptions = {
            "seed": rng.getrandbits(32),
            "max_tokens": rng.randint(100, 250),
            "logprobs": True,
            **STYLES[style],
        }
        message = "".join(rng.choices("abcdefgh é€", k=rng.randint(1, 60)))
        in_session = rng.random() < 0.5
        name = f"stream {index} ({style}, {'a session' if in_session else 'a chat'})"
        turns.append(Turn(name, message, options, in_session))
    return turns


def plan_faults(count: int, rng: random.Random) -> list[list[str]]:
    """Choose each wave's faults, equally many of each kind. A coordinator's death comes last."""
    kinds = list(itertools.islice(itertools.cycle(FAULTS), count))
    rng.shuffle(kinds)
    waves: list[list[str]] = []
    for kind in kinds:
        if waves and len(waves[-1]) == 1 and waves[-1] != [COORDINATOR_KILL]:
            waves[-1].append(kind)
        else:
            waves.append([kind])
    return waves


class Tally:
    """Counts the streams that each fault hit, and how the streams ended."""

    def __init__(self) -> None:
        self.moved = defaultdict[str, list[int]](list)
        self.missed = Counter[str]()
        self.ends = Counter[str]()
        self.tokens = self.lost = self.different = 0

    def compare(self, turn: Turn, found: Outcome, calm: Outcome) -> None:
        if isinstance(calm, GgufleetError):
            raise GgufleetError(f"{turn.name} failed in the calm run: {calm}")
        if isinstance(found, GgufleetError):
            self.lost += 1
            print(f"{turn.name} was LOST: {found}", flush=True)
            return
        self.tokens += len(found.token_ids)
        self.ends[found.finish.reason] += 1
        if _answer(found) != _answer(calm):
            self.different += 1
            print(f"{turn.name} DIFFERS: {_answer(found)} for {_answer(calm)}", flush=True)

    def report(self, streams: int) -> None:
        print("\n| Fault | Done | Streams moved | Fewest by one | Missed, and done again |")
        print("|---|---|---|---|---|")
        for kind in filter(self.moved.get, FAULTS):
            moved = self.moved[kind]
            print(f"| {kind} | {len(moved)} | {sum(moved)} | {min(moved)} | {self.missed[kind]} |")
        ends = ", ".join(f"{count:,} {reason}" for reason, count in sorted(self.ends.items()))
        print(f"\n{self.tokens:,} tokens; ends: {ends}")
        print(f"streams: {streams:,}, and {self.ends.total() + self.lost - streams:,} run again")
        print(f"{self.lost} lost, {self.different} different")


def _answer(reply: Reply) -> tuple[object, ...]:
    return reply.text, reply.token_ids, reply.logprobs, reply.finish.reason, reply.finish.stop


async def storm(
    fleet: Fleet, turns: list[Turn], faults: list[str], rng: random.Random, tally: Tally
) -> AsyncIterator[list[Outcome]]:
    """Run one wave until each of its faults has hit. Yields the outcomes of every try."""
    for _ in range(_MOST_TRIES):
        await fleet.start(coordinators=2)
        earlier = [await turns_served(fleet, index) for index in range(2)]
        missed = []
        async with start_wave(fleet, turns) as wave:
            await wave.advance(rng.randrange(40 * len(turns)))
            for kind in faults:
                if kind == COORDINATOR_KILL:
                    moved = await kill_coordinator(fleet, wave, rng.randrange(2), earlier)
                else:
                    moved = await fleet.strike_worker(kind, rng)
                print(f"{kind} moved {moved} of {len(turns)} streams", file=sys.stderr)
                if moved > 0:
                    tally.moved[kind].append(moved)
                else:
                    tally.missed[kind] += 1
                    missed.append(kind)
                await wave.advance(rng.randrange(len(turns)))
            outcomes = await wave.outcomes()
        yield outcomes
        if not (faults := missed):
            return
    raise GgufleetError(f"{faults[0]} moved no stream in {_MOST_TRIES} tries; raise --streams")


async def run(args: argparse.Namespace, folder: Path) -> Tally:
    rng = random.Random(args.seed)
    streams, faults = plan_turns(args.streams, rng), plan_faults(args.faults, rng)
    waves = [streams[first :: len(faults)] for first in range(len(faults))]
    model = write_tiny_model(folder / "tiny.gguf", context=1024)  # type: ignore[no-untyped-call]
    # A worker that was frozen is to wake and serve again, not take itself for hung.
    worker = WorkerSettings(
        model, "cpu", port=0, http_port=0, kv_tokens=2**16, threads=1, step_stall_seconds=600
    )
    coordinator = {
        "port": 0,
        "http_port": 0,
        "sessions": str(folder / "sessions.db"),
        "silence_seconds": args.silence_seconds,
    }

    calm = []
    async with open_fleet(1, worker, **coordinator) as fleet:
        await fleet.start(coordinators=1)
        for turns in waves:
            async with start_wave(fleet, turns) as wave:
                calm.append(await wave.outcomes())

    tally = Tally()
    async with open_fleet(_WORKERS, worker, **coordinator) as fleet:
        for turns, kinds, expected in zip(waves, faults, calm, strict=True):
            async for outcomes in storm(fleet, turns, kinds, random.Random(rng.random()), tally):
                for each in zip(turns, outcomes, expected, strict=True):
                    tally.compare(*each)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--streams", type=int, default=2000)
    add("--faults", type=int, default=50)
    add("--seed", type=int, default=0)
    add("--silence-seconds", type=float, default=2, help="for the coordinators")
    args = parser.parse_args()
    if not 0 < args.faults <= args.streams:
        parser.error("--faults must be from 1 to --streams")
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            tally = asyncio.run(run(args, Path(folder)))
        except GgufleetError as error:
            sys.exit(f"FAILED: {error}")
    print(f"It took {time.monotonic() - began:.0f} s.", file=sys.stderr)
    tally.report(args.streams)
    sys.exit(bool(tally.lost or tally.different))


if __name__ == "__main__":
    main()
