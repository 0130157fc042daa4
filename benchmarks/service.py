"""Measure what serving adds to the kernels, each figure beside its bar on an H100.

    python -m benchmarks.service [--parts delivery,startup,cost,gaps]

delivery  tokens a second that one coordinator delivers to 256 streams, from a 1b model
startup   seconds until `ggufleet worker` is ready, with a cold and a warm kernel cache; its memory
cost      how much slower decoding is at a client than in the bare engine (benchmarks.bare)
gaps      the waits between a stream's tokens while a long prompt arrives every second

Servers have their default settings. The exit status is 1 if anything could not be measured.
"""

import argparse
import asyncio
import gc
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import clients, synthetic, workload
from benchmarks.contender import GGUFLEET, lines_of, note, nvidia_smi, run_cases
from ggufleet.errors import GgufleetError
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.measure import parse_case
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_worker.settings import WorkerSettings

PARTS = ("delivery", "startup", "cost", "gaps")

LEAST_DELIVERED = 25_000
MOST_READY_SECONDS = {"cold": 45, "warm": 6}
MOST_WEIGHTS_OVER_FILE = 1.1
MOST_COST_PERCENT = 5
MOST_P99_GAP_MS = 50

T = TypeVar("T")


def delivery(model: Path, args: argparse.Namespace) -> None:
    case = f"tg{args.delivery_streams}"
    command = [*GGUFLEET, "bench", str(model), *_common_flags(args)]
    rate = run_cases("delivery", command, [case], args.device, args.timeout).rates[case]
    if rate is None:
        raise GgufleetError("ggufleet bench gave no figure")
    what = f"delivery to {args.delivery_streams} streams"
    _report(what, f"{rate:,.0f} tokens/s", f"at least {LEAST_DELIVERED:,}", rate >= LEAST_DELIVERED)


def startup(model: Path, cache: str, args: argparse.Namespace) -> None:
    """Time a worker from its start to its being ready. `cache` names the kernel cache's state."""
    ports = ["--port", "0", "--http-port", "0"]
    command = [*GGUFLEET, "worker", str(model), "--device", args.device, *ports]
    began = time.perf_counter()
    with closing(lines_of(command, args.timeout, stderr=subprocess.STDOUT)) as lines:
        for line in lines:
            if ready := re.search(r"ready: .* (http://\S+/metrics)", line):
                break
            note(line)
        else:
            raise GgufleetError("the worker ended before it was ready")
        seconds, bar = time.perf_counter() - began, MOST_READY_SECONDS[cache]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(ready[1]) as page:
            metrics = page.read().decode()
        used = nvidia_smi(args.device, "memory.used") if cache == "warm" else None

    stages = _gauge(metrics, "ggufleet_load_seconds", "stage")
    stages["the rest"] = seconds - sum(stages.values())
    split = ", ".join(f"{stage} {took:.2f}" for stage, took in stages.items())
    _report(f"ready, {cache} cache", f"{seconds:.2f} s ({split})", f"at most {bar}", seconds <= bar)
    if cache == "warm":
        _report_memory(_gauge(metrics, "ggufleet_device_memory_bytes", "purpose"), model, used)


def cost(address: str, name: str, bare: float | None, args: argparse.Namespace) -> None:
    load = clients.decode_rate(address, parse_case(name), args.repeats, args.reply_tokens)
    served = _within(args.timeout, load)
    if bare is None:
        raise GgufleetError(f"{served:,.1f} tokens/s were served, but the bare engine failed")
    percent = 100 * (1 - served / bare)
    figure = f"{percent:.1f}% ({served:,.1f} tokens/s served, {bare:,.1f} bare)"
    _report(f"cost at {name}", figure, f"at most {MOST_COST_PERCENT}", percent <= MOST_COST_PERCENT)


def gaps(address: str, args: argparse.Namespace) -> None:
    load = clients.interrupt_streams(address, args.gap_streams, args.prompt_tokens, args.seconds)
    found, waits = _within(args.seconds + args.timeout, load)
    p99 = 1000 * float(np.percentile(found.tokens, 99))
    what = f"token gaps of {args.gap_streams} streams"
    _report(what, _spread(found.tokens), f"p99 under {MOST_P99_GAP_MS}", p99 < MOST_P99_GAP_MS)
    print(f"message gaps: {_spread(found.messages)}")
    print(f"first token of {args.prompt_tokens:,}-token prompts: {_spread(waits)}", flush=True)


def run(args: argparse.Namespace, empty_folder: str) -> list[str]:
    """Measure each part, whatever became of those before it. Returns what failed."""
    failures = []

    @contextmanager
    def attempt(what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failures.append(what)
            cause = error if isinstance(error, GgufleetError) else repr(error)
            print(f"{what}: FAILED: {cause}", flush=True)

    files = {part: args.delivery_file if part == "delivery" else args.file for part in args.parts}
    paths = synthetic.ensure(args.folder, files.values())
    if "delivery" in args.parts:
        with attempt("delivery"):
            delivery(paths[args.delivery_file], args)
    if "startup" in args.parts:
        # The parts after this one keep the cache that it fills. NVRTC has a cache of its own.
        os.environ["GGUFLEET_KERNEL_CACHE"] = f"{empty_folder}/kernels"
        os.environ["CUDA_CACHE_PATH"] = f"{empty_folder}/cuda"
        with attempt("startup"):
            startup(paths[args.file], "cold", args)
            startup(paths[args.file], "warm", args)
    if not {"cost", "gaps"} & set(args.parts):
        return failures

    # The bare engine goes first and alone, because either takes most of the device's memory.
    model, bare = paths[args.file], {}
    if "cost" in args.parts:
        command = [sys.executable, "-m", "benchmarks.bare", str(model), *_common_flags(args)]
        command += ["--reply-tokens", str(args.reply_tokens)]
        cases = [f"tg{streams}" for streams in args.cost_streams.split(",")]
        bare = run_cases("bare engine", command, cases, args.device, args.timeout).rates
    worker = WorkerSettings(model, args.device, port=0, speculate="off")
    with attempt("fleet"), LocalFleet([worker], LogStyle(), port=0, worker_wait_seconds=0) as fleet:
        address = fleet.wait_ready().grpc
        gc.freeze()  # or the client's own collections would show as gaps
        for name, rate in bare.items():
            with attempt(f"cost at {name}"):
                cost(address, name, rate, args)
        if "gaps" in args.parts:
            with attempt("gaps"):
                gaps(address, args)
    return failures


def _report_memory(memory: dict[str, float], model: Path, smi_mib: str | None) -> None:
    size, bar = model.stat().st_size, MOST_WEIGHTS_OVER_FILE
    ratio = memory["weights"] / size
    figure = f"{ratio:.3f} times the file's {size / 2**20:,.0f} MiB"
    _report("weights on the device", figure, f"at most {bar}", ratio <= bar)
    unused = "free", "reserved"  # as nvidia-smi counts
    used = {purpose: level / 2**20 for purpose, level in memory.items() if purpose not in unused}
    split = ", ".join(f"{purpose} {mib:,.0f}" for purpose, mib in used.items())
    smi = f"; nvidia-smi says {smi_mib} MiB" if smi_mib else ""
    print(f"memory in use: {sum(used.values()):.0f} MiB by the gauges ({split}){smi}", flush=True)


def _report(what: str, figure: str, bar: str, met: bool) -> None:
    print(f"{what}: {figure}; bar: {bar}; {'met' if met else 'MISSED'}", flush=True)


def _spread(seconds: Sequence[float]) -> str:
    p50, p99, most = 1000 * np.percentile(seconds, [50, 99, 100])
    return f"p50 {p50:.1f} ms, p99 {p99:.1f} ms, max {most:.1f} ms, of {len(seconds):,}"


def _gauge(metrics: str, name: str, label: str) -> dict[str, float]:
    [family] = [each for each in text_string_to_metric_families(metrics) if each.name == name]
    return {sample.labels[label]: sample.value for sample in family.samples}


def _within(seconds: float, load: Coroutine[Any, Any, T]) -> T:
    return uvloop.run(asyncio.wait_for(load, seconds))


def _common_flags(args: argparse.Namespace) -> list[str]:
    return ["--device", args.device, "--repeats", str(args.repeats)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parts", type=lambda text: text.split(","), default=PARTS)
    add("--device", default="cuda")
    add("--folder", type=Path, default=synthetic.FOLDER, help="where the files are, or will be")
    add("--file", default="8b-Q4_K_M", help="for every part but delivery")
    add("--repeats", type=int, default=3, help="for delivery and cost")
    add("--timeout", type=float, default=120, help="seconds for a load or a case")
    add("--delivery-file", default="1b-Q8_0")
    add("--delivery-streams", type=int, default=256)
    add("--cost-streams", default="1,128")
    add("--reply-tokens", type=int, default=workload.REPLY_TOKENS, help="for cost")
    add("--gap-streams", type=int, default=32)
    add("--prompt-tokens", type=int, default=4000, help="for gaps")
    add("--seconds", type=int, default=30, help="for gaps")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(bool(run(args, folder)))


if __name__ == "__main__":
    main()
