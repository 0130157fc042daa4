"""Time one caller's first tokens while another floods the fleet. The GPU is SIMULATED.

    python -m benchmarks.fairness [--floods short,long,choices,grammars] [--requests 300]

The coordinator, the worker and the callers are real processes on loopback. Only the worker's device
is replaced, by a clock that runs at an H100's step times (benchmarks.simulated). The bar for each
flood is twice the p99 on the quiet fleet, plus three full steps. It exits with 1 if one is missed.
It needs four free cores.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import grpc
import numpy as np
import uvloop

from benchmarks.children import Helper
from benchmarks.servers import metric, ready
from benchmarks.simulated import MOST_ROWS, serve_simulated, step_seconds
from ggufleet import Client
from ggufleet.rpc.channel import CHANNEL_OPTIONS
from ggufleet.rpc.credentials import bearer
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.child import Child
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_worker.settings import WorkerSettings
from tests.tiny import write_tiny_model

if TYPE_CHECKING:
    from ggufleet.v1.inference_pb2_grpc import InferenceServiceAsyncStub

SLOTS = 64
CONTEXT = 4096
PROMPT_TOKENS = 64
REPLY_TOKENS = 512

_SETTLE_SECONDS = 1.0
_PATIENCE_SECONDS = 60
_numbers = itertools.count()


def _request(tokens: int = 16, n: int = 1, regex: str | None = None) -> api.GenerateRequest:
    length = random.randint(REPLY_TOKENS // 2, 3 * REPLY_TOKENS // 2)
    options = api.GenerationOptions(max_tokens=length, n=n)
    if regex:
        options.format.regex = regex
    return api.GenerateRequest(tokens=api.TokenIds(ids=random.randbytes(tokens)), options=options)


FLOODS: dict[str, tuple[int, Callable[[], api.GenerateRequest]]] = {
    "short": (4 * SLOTS, _request),
    "long": (4 * SLOTS, lambda: _request(tokens=3000)),
    "choices": (8, lambda: _request(tokens=PROMPT_TOKENS, n=128)),
    "grammars": (4 * SLOTS, lambda: _request(regex=f"a+b{next(_numbers)}")),
}
"""How many calls each flood keeps open, and what it sends."""


def _flood(pipe: Connection, address: str, name: str) -> None:
    calls, make = FLOODS[name]

    async def repeat(stub: "InferenceServiceAsyncStub") -> None:
        while True:
            await stub.Generate(make(), metadata=bearer("flood"))

    async def run() -> None:
        async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            pipe.send(None)
            await asyncio.gather(*(repeat(InferenceServiceStub(channel)) for _ in range(calls)))

    uvloop.run(run())


def first_token_ms(client: Client, requests: int) -> tuple[float, float]:
    """Returns the median and the p99 of requests that are sent one at a time."""
    seconds = []
    for _ in range(requests):
        time.sleep(random.uniform(0, step_seconds(MOST_ROWS)))
        prompt, began = list(random.randbytes(PROMPT_TOKENS)), time.perf_counter()
        client.generate(prompt, max_tokens=1)
        seconds.append(time.perf_counter() - began)
    median, p99 = 1000 * np.percentile(seconds, [50, 99])
    return median, p99


def run(args: argparse.Namespace, folder: Path, stack: ExitStack) -> bool:
    model = write_tiny_model(folder / "tiny.gguf", context=CONTEXT)  # type: ignore[no-untyped-call]
    (keys := folder / "keys").write_text("flood flood\nmodest modest\n")
    worker = WorkerSettings(
        model, port=0, speculate="off", max_sequences=SLOTS, max_batch_tokens=MOST_ROWS
    )
    workers = (Helper(stack, serve_simulated, worker).receive(),)
    settings = CoordinatorSettings(workers, port=0, http_port=0, api_keys_file=keys)
    coordinator = Child("coordinator", settings, LogStyle("error", stamped=True))
    stack.callback(coordinator.stop)
    address = ready(coordinator).grpc
    client = stack.enter_context(Client(address, api_key="modest"))

    first_token_ms(client, 10)
    median, quiet = first_token_ms(client, args.requests)
    bar, held = 2 * quiet + 3000 * step_seconds(MOST_ROWS), True
    print(
        f"A SIMULATED H100 with {SLOTS} slots. The bar is {bar:.1f} ms.\n\n"
        "| Flood | Median, ms | p99, ms | Flood's requests in flight | Tokens/s of both |\n"
        f"{'|---' * 5}|\n| none | {median:.1f} | {quiet:.1f} | | |",
        flush=True,
    )
    for name in args.floods:
        with ExitStack() as flooding:
            Helper(flooding, _flood, address, name).receive()
            time.sleep(_SETTLE_SECONDS)
            before, began = _tokens(coordinator), time.perf_counter()
            median, p99 = first_token_ms(client, args.requests)
            rate = (_tokens(coordinator) - before) / (time.perf_counter() - began)
            in_flight = _in_flight(coordinator)
        print(f"| {name} | {median:.1f} | {p99:.1f} | {in_flight:.0f} | {rate:,.0f} |", flush=True)
        held &= p99 <= bar and in_flight > SLOTS
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _in_flight(coordinator) and time.monotonic() < deadline:
            time.sleep(0.05)
    return held


def _tokens(coordinator: Child) -> float:
    return sum(metric(coordinator, f"{kind}_tokens_total") for kind in ("prompt", "generation"))


def _in_flight(coordinator: Child) -> float:
    return sum(metric(coordinator, f"num_requests_{state}") for state in ("running", "waiting"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--floods", type=lambda text: text.split(","), default=list(FLOODS))
    parser.add_argument("--requests", type=int, default=300, help="timed beside each flood")
    args = parser.parse_args()
    if not set(args.floods) <= FLOODS.keys():
        parser.error(f"--floods must be among {','.join(FLOODS)}")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        held = run(args, Path(folder), stack)
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
