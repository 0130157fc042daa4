"""Find where one coordinator saturates, and what a second adds. The GPUs are SIMULATED.

    python -m benchmarks.scaling [--workers 1,2,4,8,16,32] [--streams 32]

Coordinators, workers and gRPC clients are real processes on loopback. Only each worker's device is
replaced, by a clock that runs at an H100's measured step times (benchmarks.simulated). Two
coordinators are tried at the three largest sizes: each with all of the workers, and each with half.

The defaults need about 16 cores. CPU use is in percent of one core, for the busiest process of each
kind. A row in which the benchmark itself was short of CPU says so.
"""

import argparse
import asyncio
import gc
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import psutil
import uvloop

from benchmarks import workload
from benchmarks.servers import metric, ready
from benchmarks.simulated import MOST_ROWS, run_simulated_worker, step_seconds
from ggufleet.errors import GgufleetError
from ggufleet.rpc.channel import CHANNEL_OPTIONS
from ggufleet.v1 import inference_pb2 as api
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.child import Child
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_worker.settings import WorkerSettings
from tests.tiny import write_tiny_model

PROMPT_TOKENS = 16
REPLY_TOKENS = 512

_SETTLE_SECONDS = 0.3
_PATIENCE_SECONDS = 60
_BUSY_PERCENT = 85
_CORES = len(os.sched_getaffinity(0))


class Helper:
    """A process that runs `main(pipe, *arguments)`, and ends when this one does."""

    def __init__(self, stack: ExitStack, main: Callable[..., None], *arguments: object) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        spawn = multiprocessing.get_context("spawn")
        process = spawn.Process(target=_help, args=[main, theirs, *arguments])
        process.start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)
        self.pid = process.pid

    def send(self, command: object) -> None:
        self._pipe.send(command)

    def receive(self) -> Any:
        try:
            if self._pipe.poll(_PATIENCE_SECONDS):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise GgufleetError("a worker or a client failed; the cause is above") from None
        raise GgufleetError(f"a worker or a client was silent for {_PATIENCE_SECONDS} s")


def _help(main: Callable[..., None], *arguments: object) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    main(*arguments)


def serve_simulated(pipe: Connection, settings: WorkerSettings) -> None:
    run_simulated_worker(settings, lambda addresses: pipe.send(addresses.grpc))


def _client(pipe: Connection) -> None:
    async def serve() -> None:
        while True:
            await _keep_streams(pipe, *await asyncio.to_thread(pipe.recv))

    gc.freeze()
    uvloop.run(serve())


async def _keep_streams(pipe: Connection, address: str, streams: int) -> None:
    """Report once all streams have begun, then answer two requests for the time and tokens."""
    tokens = 0

    async def keep(begun: asyncio.Event) -> None:
        nonlocal tokens
        length = random.randint(1, REPLY_TOKENS)  # so that replies end at all times, not together
        while True:
            async for response in stub.StreamGenerate(_request(length)):
                tokens += len(response.reply.token_ids)
                begun.set()
            length = REPLY_TOKENS

    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        stub = InferenceServiceStub(channel)
        async with asyncio.TaskGroup() as group:
            starts = [asyncio.Event() for _ in range(streams)]
            readers = [group.create_task(keep(begun)) for begun in starts]
            for begun in starts:
                await begun.wait()
            pipe.send(None)
            for _ in range(2):
                await asyncio.to_thread(pipe.recv)
                pipe.send((time.perf_counter(), tokens))
            for reader in readers:
                reader.cancel()
    pipe.send(None)


def _request(max_tokens: int) -> api.StreamGenerateRequest:
    options = api.GenerationOptions(
        temperature=workload.TEMPERATURE, top_p=workload.TOP_P, max_tokens=max_tokens
    )
    prompt = api.TokenIds(ids=random.randbytes(PROMPT_TOKENS))
    return api.StreamGenerateRequest(tokens=prompt, options=options)


@dataclass(frozen=True)
class Layout:
    name: str
    workers: int
    shares: list[slice]
    """Each coordinator is given one of these slices of the workers."""


def plan(sizes: Sequence[int]) -> list[Layout]:
    layouts = [Layout("1", size, [slice(size)]) for size in sizes]
    for size in sizes[-3:]:
        layouts.append(Layout("2, each with all", size, [slice(size)] * 2))
        if size > 1:
            halves = [slice(size // 2), slice(size // 2, size)]
            layouts.append(Layout("2, each with half", size, halves))
    return layouts


def open_streams(
    coordinators: Sequence[Child],
    workers: Sequence[Helper],
    clients: Sequence[Helper],
    streams: int,
) -> None:
    """Open the streams with the workers stopped, as a saturated coordinator admits slowly."""
    for worker in workers:
        psutil.Process(worker.pid).suspend()
    for index, client in enumerate(clients):
        address = ready(coordinators[index % len(coordinators)]).grpc
        client.send((address, len(range(index, streams, len(clients)))))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while sum(metric(each, "num_requests_waiting") for each in coordinators) < streams:
        if time.monotonic() > deadline:
            raise GgufleetError(f"{streams} streams did not open in {_PATIENCE_SECONDS} s")
        time.sleep(0.05)
    for worker in workers:
        psutil.Process(worker.pid).resume()
    for client in clients:
        client.receive()


def measure(
    coordinators: Sequence[Child],
    workers: Sequence[Helper],
    clients: Sequence[Helper],
    args: argparse.Namespace,
) -> str:
    """Measure one configuration, and return its row of the table from the rate onwards."""
    streams = args.streams * len(workers)
    open_streams(coordinators, workers, clients, streams)
    time.sleep(_SETTLE_SECONDS)

    def count() -> list[tuple[float, int]]:
        for client in clients:
            client.send(None)
        return [client.receive() for client in clients]

    def cpu_use() -> list[list[float]]:
        return [[process.cpu_percent() for process in kind] for kind in kinds]

    groups: list[Sequence[Child | Helper]] = [coordinators, workers, clients]
    kinds = [[psutil.Process(each.pid) for each in group] for group in groups]
    cpu_use()
    psutil.cpu_percent()
    first = count()
    time.sleep(args.seconds)
    uses = cpu_use()
    coordinator, worker, reader = map(max, uses)
    # In a container, the system's own figure may be for more cores than can be used.
    host = max(psutil.cpu_percent(), sum(map(sum, uses)) / _CORES)
    rate = sum((b - a) / (end - start) for (start, a), (end, b) in zip(first, count(), strict=True))
    for client in clients:
        client.receive()

    share = rate / (streams / step_seconds(args.streams))
    strained = "yes" if max(worker, reader, host) > _BUSY_PERCENT else "no"
    percents = " | ".join(f"{use:.0f}%" for use in (coordinator, worker, reader, host))
    return f"{rate:,.0f} | {share:.0%} | {percents} | {strained}"


def run(args: argparse.Namespace, folder: Path) -> None:
    model = write_tiny_model(folder / "tiny.gguf", context=2 * REPLY_TOKENS)  # type: ignore[no-untyped-call]
    settings = WorkerSettings(model, port=0, max_batch_tokens=MOST_ROWS, step_stall_seconds=600)
    print(
        f"SIMULATED H100s with an 8B model in Q4_K_M, on {_CORES} cores. Each has "
        f"{args.streams} streams, and could give {args.streams / step_seconds(args.streams):,.0f} "
        f"tokens/s. Prompts are {PROMPT_TOKENS} tokens and replies {REPLY_TOKENS}.\n\n"
        "| Coordinators | Simulated workers | Tokens/s | Of what they could give "
        "| Coordinator CPU | Worker CPU | Client CPU | Of all cores | Benchmark short of CPU |\n"
        f"{'|---' * 9}|",
        flush=True,
    )
    with ExitStack() as stack:

        def coordinator(addresses: Sequence[str]) -> Child:
            settings = CoordinatorSettings(
                tuple(addresses),
                port=0,
                http_port=0,
                startup_seconds=_PATIENCE_SECONDS,
                silence_seconds=_PATIENCE_SECONDS,
            )
            child = Child("coordinator", settings, LogStyle("error", stamped=True))
            stack.callback(child.stop)
            stack.callback(os.kill, child.pid, signal.SIGKILL)
            return child

        workers = [Helper(stack, serve_simulated, settings) for _ in range(max(args.workers))]
        clients = [Helper(stack, _client) for _ in range(args.clients)]
        addresses = [worker.receive() for worker in workers]
        # All start at once, which saves a second a row.
        rows = [
            (layout, [coordinator(addresses[share]) for share in layout.shares])
            for layout in plan(args.workers)
        ]
        for _, coordinators in rows:
            for each in coordinators:
                ready(each)
        for layout, coordinators in rows:
            cells = measure(coordinators, workers[: layout.workers], clients, args)
            print(f"| {layout.name} | {layout.workers} | {cells} |", flush=True)
            for each in coordinators:
                os.kill(each.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workers", type=lambda text: sorted(map(int, text.split(","))), default="1,2,4,8,16,32")
    add("--streams", type=int, default=32, help="for each worker")
    add("--clients", type=int, default=4, help="processes")
    add("--seconds", type=float, default=1.5, help="measured for each row")
    args = parser.parse_args()
    if not 0 < args.streams <= MOST_ROWS:
        parser.error(f"--streams must be from 1 to {MOST_ROWS}")
    if args.clients < 2 or args.clients % 2:
        parser.error("--clients must be even, for two coordinators to get the same load")
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(args, Path(folder))
        except GgufleetError as error:
            sys.exit(f"FAILED: {error}")


if __name__ == "__main__":
    main()
