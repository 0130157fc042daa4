"""Offer a fleet three times what it can serve, and see what becomes of the work that it accepts.

    python -m benchmarks.overload [MODEL] [--device D] [--rounds N] [--seconds S]

Each round measures the peak, with twice as many streams as the worker runs, and then a flood that
arrives at three times the peak's rate and heeds no refusal. Beside the flood, a caller with another
key sends one request at a time. Without MODEL it uses a tiny random one.

It prints one JSON object. It exits with 1 if the flood leaves less than 90% of the peak, if the
coordinator grows by more than 5% after the first flood, or if the other caller is refused.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

import psutil
import uvloop

from ggufleet import AsyncClient, OverloadedError
from ggufleet.hub import resolve_model
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_worker.settings import WorkerSettings
from tests.tiny import write_tiny_model

OVERLOAD = 3
PROMPT_TOKENS = 32
SETTLE_SECONDS = 2.0

Spawn = Callable[[Coroutine[Any, Any, None]], object]


class Caller:
    """Sends requests with one key, and notes what came of them."""

    def __init__(self, client: AsyncClient, reply_tokens: int, seed: int) -> None:
        self._client, self._reply_tokens = client, reply_tokens
        self._random = random.Random(seed)
        self.tokens = 0
        self.served: list[float] = []
        self.refused: list[float] = []
        """This list and the one before it hold the seconds that each request took."""

    async def once(self) -> None:
        prompt = self._random.choices(range(256), k=PROMPT_TOKENS)
        # Replies of one length would begin and end in waves.
        length = self._random.randint(self._reply_tokens // 2, 3 * self._reply_tokens // 2)
        began = time.monotonic()
        try:
            stream = self._client.stream_generate(prompt, max_tokens=length, ignore_eos=True)
            async with stream:
                async for piece in stream:
                    self.tokens += len(piece.token_ids)
            self.served.append(time.monotonic() - began)
        except OverloadedError:
            self.refused.append(time.monotonic() - began)

    async def repeat(self) -> None:
        while True:
            await self.once()

    async def flood(self, per_second: float, spawn: Spawn) -> None:
        due = time.monotonic()
        while True:
            due += self._random.expovariate(per_second)
            await asyncio.sleep(due - time.monotonic())
            spawn(self.once())


@contextlib.asynccontextmanager
async def background() -> AsyncIterator[Spawn]:
    """Runs background tasks until its `with` block ends."""
    tasks = []
    async with asyncio.TaskGroup() as group:
        yield lambda work: tasks.append(group.create_task(work))
        for task in tasks:
            task.cancel()


async def token_rate(callers: list[Caller], seconds: float) -> float:
    await asyncio.sleep(SETTLE_SECONDS)
    before, began = sum(each.tokens for each in callers), time.monotonic()
    await asyncio.sleep(seconds)
    return (sum(each.tokens for each in callers) - before) / (time.monotonic() - began)


async def measure(address: str, process: psutil.Process, args: argparse.Namespace) -> Any:
    peaks, floods, memory = [], [], []
    async with (
        AsyncClient(address, api_key="flood") as first,
        AsyncClient(address, api_key="modest") as second,
    ):
        steady, flood, modest = (
            Caller(each, args.tokens, seed) for seed, each in enumerate((first, first, second))
        )
        for _ in range(args.rounds):
            async with background() as spawn:
                for _ in range(2 * args.max_sequences):
                    spawn(steady.repeat())
                peaks.append(await token_rate([steady], args.seconds))
            async with background() as spawn:
                spawn(flood.flood(OVERLOAD * peaks[-1] / args.tokens, spawn))
                spawn(modest.repeat())
                floods.append(await token_rate([flood, modest], args.seconds))
                memory.append(process.memory_info().rss)
    return {
        "peak_tokens_per_second": list(map(round, peaks)),
        "flooded_tokens_per_second": list(map(round, floods)),
        "share_of_peak": round(sum(floods) / sum(peaks), 3),
        "coordinator_mib_after_each_flood": [round(each / 2**20, 1) for each in memory],
        "memory_growth": round(max(memory) / memory[0] - 1, 3),
        "flood": outcomes(flood),
        "other_caller": outcomes(modest),
    }


def outcomes(caller: Caller) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name, seconds in (("served", caller.served), ("refused", caller.refused)):
        figures[name] = len(seconds)
        if seconds:
            figures[f"{name}_median_ms"] = round(1000 * statistics.median(seconds), 1)
    return figures


def run(folder: Path, args: argparse.Namespace) -> Any:
    model = resolve_model(args.model) if args.model else folder / "tiny.gguf"
    if not args.model:
        write_tiny_model(model, context=PROMPT_TOKENS + 2 * args.tokens)  # type: ignore[no-untyped-call]
    keys = folder / "keys"
    keys.write_text("flood flood\nmodest modest\n")
    worker = WorkerSettings(
        model, args.device, port=0, speculate="off", max_sequences=args.max_sequences
    )
    settings = {"port": 0, "api_keys_file": keys, "max_waiting": 4 * args.max_sequences}
    with LocalFleet([worker], LogStyle(), **settings) as fleet:
        address = fleet.wait_ready().grpc
        [process] = [p for p in psutil.Process().children() if p.cmdline()[-1] == "coordinator"]
        return uvloop.run(measure(address, process, args))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-sequences", type=int, default=16, help="four times as many may wait")
    parser.add_argument("--tokens", type=int, default=256, help="in a reply, on average")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=10, help="of each peak and each flood")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = run(Path(folder), args)
    print(json.dumps(figures, indent=2))
    held = figures["share_of_peak"] >= 0.9 and figures["memory_growth"] <= 0.05
    sys.exit(0 if held and not figures["other_caller"]["refused"] else 1)


if __name__ == "__main__":
    main()
