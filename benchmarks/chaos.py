"""Run streams through faults, on real processes and a tiny model, and compare with a calm run.

    python -m benchmarks.chaos [--streams 10000] [--faults 200] [--tokens 175] [--seed 0]

Three workers and two coordinators listen on loopback. The Python client reads the streams, half of
which are turns of sessions. They come in waves. A wave meets up to two faults, the second just
after the first has moved its streams, and then the fleet is mended. A fault counts only if it moved
a stream: one that missed is done again to the same wave. The calm run has a fleet of its own.

One coordinator has front ends, and a stream that loses its own tries that coordinator again first.
The streams are batch work, which a burst of interactive work preempts. Each worker speculates in
another way, and that of the calm run in none.

A rollout replaces the workers one by one with those of another file under the same name, and the
next one rolls back. Its wave is sent again as each worker stops, and every stream must be wholly
one file's. Just as the last old worker is told to stop, it freezes or loses its links for longer
than --silence-seconds, or a front end dies, or nothing happens. The rollout counts only if that
worker had streams to finish.

A call that is refused as overload before its first piece is logged, and sent again after its retry
delay. Any other failure is a lost stream.

The exit status is 1 if a stream was lost or differs in its text, tokens, log-probabilities or end,
or if no draft was accepted.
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
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.faults import CUT_LINK, FRONT_END_KILL, SIGNALS, Fleet, open_fleet, read
from benchmarks.servers import ready
from ggufleet import AsyncClient, OverloadedError, Reply
from ggufleet.client.options import ChatOptions
from ggufleet.client.streams import AsyncStream
from ggufleet.errors import GgufleetError
from ggufleet_worker.settings import WorkerSettings
from tests.tiny import write_tiny_model

COORDINATOR_KILL = "coordinator kill"
PREEMPTION = "preemption"
ROLLOUT = "rollout"
FAULTS = (*SIGNALS, CUT_LINK, PREEMPTION, FRONT_END_KILL, COORDINATOR_KILL, ROLLOUT)

_SCHEMA = {"type": "array", "items": {"enum": ["é", "€uro", "no"]}}
_TOKENS_PER_ITEM = 7
STYLES: dict[str, ChatOptions] = {
    "greedy": {"temperature": 0, "ignore_eos": True},
    "sampled": {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "ignore_eos": True},
    "schema": {"max_tokens": 900},
    # Of so few bytes, a character or a stop string is often half sent.
    "stop": {
        "logit_bias": dict.fromkeys("abé".encode(), 100),
        "temperature": 4,
        "stop": ["abé", "éba"],
    },
}

_WORKERS = 3
_SLOTS = 40
_KEYS = "streams streams priority=batch\nburst burst\n"
_MISHAPS = CUT_LINK, "freeze", FRONT_END_KILL, None
"""What befalls the last old worker, in one rollout after another."""
_MOST_TRIES = 10
_MOST_LEAD = 40
"""The first fault comes before the streams have this many tokens each."""
_STREAM_SECONDS = 600

Outcome = Reply | GgufleetError


@dataclass(frozen=True)
class Turn:
    name: str
    message: str
    options: ChatOptions
    in_session: bool


@dataclass(frozen=True)
class Try:
    turns: Sequence[Turn]
    outcomes: Sequence[Outcome]
    models: tuple[Path, ...]
    """The files that may have answered."""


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
            for _ in range(_MOST_TRIES - 1):
                try:
                    return await self._ask(turn, client)
                except OverloadedError as error:
                    if turn.name in self._begun:
                        raise
                    print(f"{turn.name} was refused at its start: {error}", file=sys.stderr)
                    await asyncio.sleep(error.retry_seconds)
            return await self._ask(turn, client)
        except GgufleetError as error:
            return error
        finally:
            self._begun.add(turn.name)
            self._changed.set()

    async def _ask(self, turn: Turn, client: AsyncClient) -> Reply:
        ask: Callable[..., AsyncStream] = client.stream_chat
        if turn.in_session:
            ask = partial(client.sessions.stream_chat, (await client.sessions.create()).id)
        stream = ask(turn.message, timeout=_STREAM_SECONDS, **turn.options)
        async for piece in stream:
            self.tokens += len(piece.token_ids)
            self._begun.add(turn.name)
            self._changed.set()
        return await stream.result()


@asynccontextmanager
async def start_wave(fleet: Fleet, turns: Sequence[Turn]) -> AsyncIterator[Wave]:
    addresses = [ready(child).grpc for _, child in sorted(fleet.coordinators.items())]
    async with AsyncExitStack() as stack:
        # An address that is listed twice has a second connection, which another front end may take.
        orders = [[own, *addresses[at:], *addresses[:at]] for at, own in enumerate(addresses)]
        clients = [
            await stack.enter_async_context(AsyncClient(order, api_key="streams"))
            for order in orders
        ]
        yield Wave(turns, clients)


async def kill_coordinator(fleet: Fleet, wave: Wave, victim: int, earlier: Sequence[int]) -> int:
    """Kill a coordinator, and return how many session turns failed over to the other."""
    other = 1 - victim
    fleet.kill_coordinator(victim)
    own = (await wave.outcomes())[other::2]
    return await turns_served(fleet, other) - earlier[other] - len(own)


async def preempt(fleet: Fleet, victim: int) -> int:
    """Have interactive work take every slot for a moment. Returns how many streams made room."""
    coordinator = fleet.coordinators[victim]
    before = await read(coordinator, "preemptions_total")
    async with AsyncClient(ready(coordinator).grpc, api_key="burst") as client:
        await client.generate("a", n=_WORKERS * _SLOTS, max_tokens=4, timeout=_STREAM_SECONDS)
    return await read(coordinator, "preemptions_total") - before


async def roll_out(
    fleet: Fleet, turns: Sequence[Turn], model: Path, mishap: str | None
) -> tuple[int, list[list[Outcome]]]:
    """Returns how many streams the old workers had when they were stopped, and every outcome."""
    await fleet.load_spares(model)
    async with AsyncExitStack() as stack:
        waves, held = [await stack.enter_async_context(start_wave(fleet, turns))], []
        await waves[0].advance(0)
        for index in sorted(fleet.workers):
            waves.append(await stack.enter_async_context(start_wave(fleet, turns)))
            last = index == max(fleet.workers)
            held.append(await fleet.replace_worker(index, mishap if last else None))
        return held[-1] and sum(held), [await wave.outcomes() for wave in waves]


async def turns_served(fleet: Fleet, index: int) -> int:
    return await read(fleet.coordinators[index], "request_success_total")


def plan_turns(count: int, tokens: int, rng: random.Random) -> list[Turn]:
    turns, items = [], tokens // _TOKENS_PER_ITEM
    for index in range(count):
        style = rng.choice(list(STYLES))
        options: ChatOptions = {
            "seed": rng.getrandbits(32),
            "max_tokens": rng.randint(tokens // 2, 3 * tokens // 2),
            "logprobs": index % 3 > 0,  # Without them, tokens are accepted in runs.
            **STYLES[style],
        }
        if style == "schema":
            options["json_schema"] = _SCHEMA | {"minItems": items, "maxItems": items + 5}
        message = "".join(rng.choices("abcdefgh é€", k=rng.randint(1, 60)))
        in_session = rng.random() < 0.5
        name = f"stream {index} ({style}, {'a session' if in_session else 'a chat'})"
        turns.append(Turn(name, message, options, in_session))
    return turns


def plan_faults(count: int, rng: random.Random) -> list[list[str]]:
    """Choose each wave's faults, equally many of each kind. A death that cuts calls comes last.

    A rollout has a wave to itself.
    """
    kinds = list(itertools.islice(itertools.cycle(FAULTS), count))
    rng.shuffle(kinds)
    waves: list[list[str]] = []
    for kind in kinds:
        if (
            waves
            and len(waves[-1]) == 1
            and waves[-1][0] not in (COORDINATOR_KILL, FRONT_END_KILL)
            and ROLLOUT not in (kind, *waves[-1])
        ):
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
        self.rolled = [0, 0]
        """How many streams of rollouts the old file answered, and how many the new."""
        self.tokens = self.accepted = self.lost = self.different = 0

    def count(self, kind: str, moved: int) -> bool:
        """Record a fault, and return whether it hit."""
        print(f"{kind} moved {moved} streams", file=sys.stderr)
        if moved > 0:
            self.moved[kind].append(moved)
        else:
            self.missed[kind] += 1
        return moved > 0

    def compare(self, turn: Turn, found: Outcome, calm: Sequence[Reply]) -> None:
        """`calm` has the reply of each file that may have answered, the older first."""
        if isinstance(found, GgufleetError):
            self.lost += 1
            print(f"{turn.name} was LOST: {found}", flush=True)
            return
        self.tokens += len(found.token_ids)
        self.accepted += found.finish.accepted_tokens
        self.ends[found.finish.reason] += 1
        answers = [_answer(each) for each in calm]
        if _answer(found) not in answers:
            self.different += 1
            print(f"{turn.name} DIFFERS: {_answer(found)} for {answers}", flush=True)
        elif len(answers) > 1:
            self.rolled[answers.index(_answer(found))] += 1

    def report(self, streams: int) -> None:
        print("\n| Fault | Done | Streams moved | Fewest by one | Missed, and done again |")
        print("|---|---|---|---|---|")
        for kind in filter(self.moved.get, FAULTS):
            moved = self.moved[kind]
            print(f"| {kind} | {len(moved)} | {sum(moved)} | {min(moved)} | {self.missed[kind]} |")
        ends = ", ".join(f"{count:,} {reason}" for reason, count in sorted(self.ends.items()))
        print(f"\n{self.tokens:,} tokens, {self.accepted:,} of them from drafts; ends: {ends}")
        print("in rollouts: {:,} streams on the old file, {:,} on the new".format(*self.rolled))
        print(f"streams: {streams:,}, and {self.ends.total() + self.lost - streams:,} run again")
        print(f"{self.lost} lost, {self.different} different")


def _answer(reply: Reply) -> tuple[object, ...]:
    return reply.text, reply.token_ids, reply.logprobs, reply.finish.reason, reply.finish.stop


async def storm(
    fleet: Fleet,
    turns: list[Turn],
    faults: list[str],
    models: Sequence[Path],
    rng: random.Random,
    tally: Tally,
) -> AsyncIterator[Try]:
    """Run one wave until each of its faults has hit. Yields every try."""
    for _ in range(_MOST_TRIES):
        await fleet.start(coordinators=2)
        if faults == [ROLLOUT]:
            old, new = models if fleet.model == models[0] else models[::-1]
            mishap = _MISHAPS[len(tally.moved[ROLLOUT]) % len(_MISHAPS)]
            held, waves = await roll_out(fleet, turns, new, mishap)
            for outcomes in waves:
                yield Try(turns, outcomes, (old, new))
            if tally.count(ROLLOUT, held):
                return
            continue
        earlier = [await turns_served(fleet, index) for index in range(2)]
        missed = []
        async with start_wave(fleet, turns) as wave:
            shortest = min(turn.options["max_tokens"] or 0 for turn in turns)
            await wave.advance(rng.randrange(min(shortest // 3, _MOST_LEAD) * len(turns)))
            for kind in faults:
                if kind == COORDINATOR_KILL:
                    moved = await kill_coordinator(fleet, wave, rng.randrange(2), earlier)
                elif kind == FRONT_END_KILL:
                    moved = await fleet.kill_front_end()
                elif kind == PREEMPTION:
                    moved = await preempt(fleet, rng.randrange(2))
                else:
                    moved = await fleet.strike_worker(kind, rng)
                if not tally.count(kind, moved):
                    missed.append(kind)
                await wave.advance(rng.randrange(len(turns)))
            outcomes = await wave.outcomes()
        yield Try(turns, outcomes, (fleet.model,))
        if not (faults := missed):
            return
    raise GgufleetError(f"{faults[0]} moved no stream in {_MOST_TRIES} tries; raise --streams")


async def calm_replies(fleet: Fleet, tries: Sequence[Try], model: Path) -> dict[str, Reply]:
    """Returns `model`'s reply to each turn that it may have answered, by the turn's name."""
    await fleet.start(coordinators=1)
    if fleet.model != model:
        await fleet.load_spares(model)
        await fleet.replace_worker(0)
    replies: dict[str, Reply] = {}
    for each in tries:
        if model in each.models and each.turns[0].name not in replies:
            async with start_wave(fleet, each.turns) as wave:
                for turn, outcome in zip(each.turns, await wave.outcomes(), strict=True):
                    if isinstance(outcome, GgufleetError):
                        raise GgufleetError(f"{turn.name} failed in the calm run: {outcome}")
                    replies[turn.name] = outcome
    return replies


async def run(args: argparse.Namespace, folder: Path) -> Tally:
    rng = random.Random(args.seed)
    streams, faults = plan_turns(args.streams, args.tokens, rng), plan_faults(args.faults, rng)
    waves = [streams[first :: len(faults)] for first in range(len(faults))]
    models = [folder / "first.gguf", folder / "second.gguf"]
    for seed, model in enumerate(models):
        write_tiny_model(model, context=1024, seed=seed)  # type: ignore[no-untyped-call]
    worker = WorkerSettings(
        models[0],
        "cpu",
        port=0,
        http_port=0,
        name="tiny",
        kv_tokens=2**16,
        threads=1,
        max_sequences=_SLOTS,
        speculate="off",
        step_stall_seconds=_STREAM_SECONDS,
        grace_seconds=_STREAM_SECONDS,
    )
    # The draft model is always right about the first file, and mostly wrong about the second.
    workers = [
        replace(worker, speculate="lookup"),
        replace(worker, speculate="draft", draft_model=models[0]),
        replace(worker, speculate="auto"),
    ]
    (keys := folder / "keys").write_text(_KEYS)
    coordinator = {
        "port": 0,
        "http_port": 0,
        "api_keys_file": keys,
        "sessions": str(folder / "sessions.db"),
        "silence_seconds": args.silence_seconds,
    }

    tally, tries = Tally(), []
    async with open_fleet(workers, args.processes, **coordinator) as fleet:
        for turns, kinds in zip(waves, faults, strict=True):
            dice = random.Random(rng.random())
            tries += [each async for each in storm(fleet, turns, kinds, models, dice, tally)]

    print("the calm run begins", file=sys.stderr)
    async with open_fleet([worker], 1, **coordinator) as fleet:
        calm = {model: await calm_replies(fleet, tries, model) for model in models}
    for each in tries:
        for turn, outcome in zip(each.turns, each.outcomes, strict=True):
            tally.compare(turn, outcome, [calm[model][turn.name] for model in each.models])
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--streams", type=int, default=10_000)
    add("--faults", type=int, default=200)
    add("--processes", type=int, default=3, help="of the coordinator that has front ends")
    add("--tokens", type=int, default=175, help="in a reply, on average; from 16 to 500")
    add("--seed", type=int, default=0)
    add("--silence-seconds", type=float, default=2, help="for the coordinators")
    args = parser.parse_args()
    if not 0 < args.faults <= args.streams:
        parser.error("--faults must be from 1 to --streams")
    if not 16 <= args.tokens <= 500:
        parser.error("--tokens must be from 16 to 500")
    if args.processes < 2:
        parser.error("--processes must be at least 2")
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            tally = asyncio.run(run(args, Path(folder)))
        except GgufleetError as error:
            sys.exit(f"FAILED: {error}")
    print(f"It took {time.monotonic() - began:.0f} s.", file=sys.stderr)
    tally.report(args.streams)
    sys.exit(bool(tally.lost or tally.different or not tally.accepted))


if __name__ == "__main__":
    main()
