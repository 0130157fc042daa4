"""Kill the worker that holds a sampled stream, and compare the stream with a calm run.

    python -m benchmarks.failover [--file 8b-Q4_K_M] [--device cuda]

Two workers share the device. The calm run comes second, so the survivor has none of the stream in
its prefix cache when it takes over. The exit status is 1 if the runs differ or the kill missed.
"""

import argparse
import itertools
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import synthetic, workload
from benchmarks.servers import metric, ready
from ggufleet import Client, Reply
from ggufleet.client.options import Options
from ggufleet.errors import GgufleetError
from ggufleet.step import PAGE_TOKENS
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.child import Child
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_worker.settings import WorkerSettings

MOST_PAUSE_SECONDS = 2.0
"""The bar allows a second to notice the death, and a second to resume."""

_PROMPT = range(PAGE_TOKENS)  # too short for the prefix cache to spare the calm run any of it


def killed_run(
    client: Client, workers: Sequence[Child], options: Options, kill_at: int
) -> tuple[Reply, float]:
    """The reply, and the longest wait for a piece of it after the kill."""
    stream = client.stream_generate(_PROMPT, timeout=120, **options)
    holder, received = None, 0
    since_kill: list[float] = []
    for piece in stream:
        received += len(piece.token_ids)
        holder = holder or max(workers, key=lambda each: metric(each, "prompt_tokens_total"))
        if received >= kill_at:
            since_kill.append(time.perf_counter())
            if len(since_kill) == 1:
                os.kill(holder.pid, signal.SIGKILL)
    waits = (later - earlier for earlier, later in itertools.pairwise(since_kill))
    return stream.result(), max(waits, default=0.0)


def run(model: Path, args: argparse.Namespace) -> bool:
    """Run a stream with and without the kill, and return whether the tokens match."""
    options = Options(
        temperature=workload.TEMPERATURE,
        top_p=workload.TOP_P,
        seed=0,
        ignore_eos=True,
        logprobs=True,
        max_tokens=args.kill_at + args.then,
    )
    with ExitStack() as stack:

        def start(name: str, settings: WorkerSettings | CoordinatorSettings) -> Child:
            child = Child(name, settings, LogStyle(stamped=True))
            stack.callback(child.stop)
            return child

        shared = WorkerSettings(
            model,
            args.device,
            port=0,
            speculate="off",
            http_port=0,
            kv_tokens=args.kv_tokens,
            threads=1,
        )
        workers = [start(f"worker {index}", shared) for index in range(2)]
        addresses = tuple(ready(worker).grpc for worker in workers)
        coordinator = start("coordinator", CoordinatorSettings(addresses, port=0, http_port=0))
        client = stack.enter_context(Client(ready(coordinator).grpc))
        print(f"{model.name} on {' and '.join(client.models()[0].devices)}", flush=True)
        moved, pause = killed_run(client, workers, options, args.kill_at)
        if metric(coordinator, "failovers_total") != 1:
            raise GgufleetError("the stream had ended before the kill; raise --then")
        calm = client.generate(_PROMPT, timeout=120, **options)

    verdict = "met" if pause <= MOST_PAUSE_SECONDS else "MISSED"
    print(
        f"pause after a kill at {args.kill_at:,} tokens: {pause:.3f} s; "
        f"bar: at most {MOST_PAUSE_SECONDS:g}; {verdict}"
    )
    print(f"distinct tokens: {len(set(calm.token_ids)):,}")
    same = [
        _compare("tokens", moved.token_ids, calm.token_ids),
        _compare("log-probabilities", moved.logprobs, calm.logprobs),
    ]
    return all(same)


def _compare(what: str, moved: Sequence[float], calm: Sequence[float]) -> bool:
    wrong = [at for at, (a, b) in enumerate(itertools.zip_longest(moved, calm)) if a != b]
    found = f"{len(wrong):,} DIFFER, from {wrong[0]:,} on" if wrong else "identical"
    print(f"{what}: {found}, of {len(calm):,}")
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", default="cuda")
    add("--file", default="8b-Q4_K_M", help="a path that ends in .gguf, or a synthetic file's name")
    add("--folder", type=Path, default=synthetic.FOLDER, help="where those are, or will be")
    add("--kv-tokens", type=int, default=4096, help="for each worker")
    add("--kill-at", type=int, default=2000, help="tokens received")
    add("--then", type=int, default=256, help="tokens after that")
    args = parser.parse_args()
    model = Path(args.file)
    if model.suffix != ".gguf":
        model = synthetic.ensure(args.folder, [args.file])[args.file]
    try:
        sys.exit(not run(model, args))
    except GgufleetError as error:
        sys.exit(f"FAILED: {error}")


if __name__ == "__main__":
    main()
