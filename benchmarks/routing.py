"""How much of a conversation's past is found in a prefix cache, under each routing policy.

Conversations with nothing in common take turns on several workers. What a turn shares with the one
before it is that turn's prompt and reply, and the share of it that the worker reused is reported.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from pathlib import Path
from typing import get_args

from ggufleet import AsyncClient
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_coordinator.settings import Routing
from ggufleet_worker.settings import WorkerSettings
from tests.tiny import write_tiny_model

BAR = 0.9
_TOKENS = 64
"""Each message and each reply has this many tokens."""


async def converse(client: AsyncClient, rng: random.Random, turns: int) -> tuple[int, int]:
    """Hold a conversation, and return its cached prompt tokens and the most possible."""
    history: list[int] = []
    reused = common = 0
    for _ in range(turns):
        prompt = history + rng.choices(range(32, 127), k=_TOKENS)
        seed = rng.getrandbits(32)
        reply = await client.generate(prompt, seed=seed, max_tokens=_TOKENS, ignore_eos=True)
        assert reply.finish
        reused += min(reply.finish.cached_tokens, len(history))
        common += len(history)
        history = prompt + reply.token_ids
        await asyncio.sleep(rng.uniform(0, 0.05))  # or the conversations would keep in step
    return reused, common


async def reused_share(address: str, conversations: int, turns: int, seed: int) -> float:
    async with AsyncClient(address) as client:
        rngs = [random.Random(f"{seed} {number}") for number in range(conversations)]
        counts = await asyncio.gather(*[converse(client, rng, turns) for rng in rngs])
    return sum(reused for reused, _ in counts) / sum(common for _, common in counts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", type=Path, help="default: a tiny random one")
    add("--device", default="cpu")
    add("--workers", type=int, default=4)
    add("--conversations", type=int, default=32)
    add("--turns", type=int, default=6)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.workers, args.conversations, args.turns - 1) < 1:
        parser.error("it takes a worker, a conversation and two turns")
    context = 2 * _TOKENS * args.turns
    shares = {}
    with tempfile.TemporaryDirectory() as folder:
        tiny = Path(folder, "tiny.gguf")
        model = args.model or write_tiny_model(tiny, context=context)  # type: ignore[no-untyped-call]
        worker = WorkerSettings(
            model,
            args.device,
            port=0,
            speculate="off",
            context=context,
            kv_tokens=context * args.conversations,
        )
        for routing in get_args(Routing):
            with LocalFleet([worker] * args.workers, LogStyle(), port=0, routing=routing) as fleet:
                address = fleet.wait_ready().grpc
                measuring = reused_share(address, args.conversations, args.turns, args.seed)
                shares[routing] = asyncio.run(measuring)
            print(f"{routing:<12}{shares[routing]:>7.1%} of the common prefix reused", flush=True)
    if shares["affinity"] < BAR:
        sys.exit(f"FAILED: affinity is below {BAR:.0%}")


if __name__ == "__main__":
    main()
