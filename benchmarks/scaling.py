"""Find how many workers a coordinator feeds, and what it does past that. The GPUs are SIMULATED.

    python -m benchmarks.scaling [KIND:WORKERS[xSTREAMS] ...] [--vocabulary MODEL] [--release DIR]

Coordinators, workers and clients are real processes on loopback. Only each worker's device is
replaced, by a clock that runs at an H100's measured step times (benchmarks.simulated). A worker has
32 streams unless its case says otherwise. The kinds of case are:

    grpc     one coordinator on all the cores, with prompts of token ids
    http     the same, with chats as server-sent events
    core     one coordinator on one core
    release  the same, from the checkout in --release
    flood    the same, offered twice the best `core` case by callers that heed no refusal
    two      one coordinator on two cores
    pair     two of those, each with all the workers

The defaults need 16 cores. CPU use is in percent of one core. It ends with the bars that its cases
can judge, and exits with 1 if one is missed.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.children import PATIENCE_SECONDS, Helper
from benchmarks.loads import PROMPT_TOKENS, PROMPT_WORDS, REPLY_TOKENS, Count, Load, serve_loads
from benchmarks.servers import metric_at
from benchmarks.simulated import MOST_ROWS, serve_simulated, step_seconds, write_model
from ggufleet.errors import GgufleetError
from ggufleet.hub import DEFAULT_MODEL
from ggufleet_worker.settings import WorkerSettings

CASES = "grpc:4 grpc:16 http:16 grpc:32 core:1 core:12 core:16 flood:16 two:24x64 pair:24x64"
OVERLOAD = 2

_CORES_OF_EACH = {"core": [1], "release": [1], "flood": [1], "two": [2], "pair": [2, 2]}
_KINDS = "grpc", "http", *_CORES_OF_EACH
_CASE = re.compile(rf"({'|'.join(_KINDS)}):([1-9]\d*)(?:x([1-9]\d*))?")
_READY = re.compile(r"ready: listens on (\S+), with metrics at http://(\S+)/metrics")
_LEAST_SETTLE = 0.5
_SETTLE = dict.fromkeys(_CORES_OF_EACH, 1.5) | {"flood": 3.5}
"""The waits before a measurement, in multiples of it. A saturated coordinator admits slowly."""
_SATURATED_WINDOWS = 3
"""A saturated coordinator's tokens come in rounds of up to a second, so it is timed longer."""
_CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Case:
    kind: str
    workers: int
    streams: int

    @property
    def ceiling(self) -> float:
        """The tokens a second that its workers could give."""
        return self.workers * self.streams / step_seconds(self.streams)


@dataclass(frozen=True)
class Result:
    rate: float
    refusals: float
    cpu: dict[str, list[float]]

    @property
    def microseconds_a_token(self) -> float:
        return sum(self.cpu["dispatchers"] + self.cpu["front ends"]) * 1e4 / self.rate


class Coordinator:
    """`ggufleet coordinator` with its default flags, on `cores`."""

    def __init__(
        self, stack: ExitStack, workers: Sequence[str], cores: Sequence[int], source: Path | None
    ) -> None:
        packages = "", "cli", "coordinator", "kernels", "worker"
        folders = [*(source / each for each in packages if source), *sys.path]
        command = [sys.executable, "-P", "-m", "ggufleet_cli", "coordinator"]
        command += ["--worker", ",".join(workers), "--port", "0", "--http-port", "0"]
        command += [f"--{name}-seconds={PATIENCE_SECONDS}" for name in ("startup", "silence")]
        self._log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        self._began = time.monotonic()
        os.sched_setaffinity(0, cores)
        with self._log.open("w") as log:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
            self._child = subprocess.Popen(
                command, stderr=log, stdin=subprocess.DEVNULL, env=environment
            )
        os.sched_setaffinity(0, _CORES)
        stack.callback(self._child.wait)
        stack.callback(self._child.kill)
        self.process = psutil.Process(self._child.pid)

    def await_ready(self) -> float:
        """Returns the seconds that it took to start."""
        while not (ready := _READY.search(self._log.read_text())):
            if self._child.poll() is not None:
                raise GgufleetError(f"a coordinator did not start: {self._log.read_text()}")
            time.sleep(0.01)
        self.grpc, self.http = ready.groups()
        return time.monotonic() - self._began


class Bench:
    def __init__(self, stack: ExitStack, args: argparse.Namespace, folder: Path) -> None:
        self._args = args
        model, tokens = write_model(folder / "model.gguf", 2 * REPLY_TOKENS, args.vocabulary)
        settings = WorkerSettings(
            model, port=0, speculate="off", max_batch_tokens=MOST_ROWS, step_stall_seconds=600
        )
        count = max(case.workers for case in args.cases)
        self._workers = [Helper(stack, serve_simulated, settings, tokens) for _ in range(count)]
        self._clients = [Helper(stack, serve_loads) for _ in range(args.clients)]
        self._addresses = [worker.receive() for worker in self._workers]
        self._coordinators: list[Coordinator] = []
        self._layout: object = None
        self._running = stack.enter_context(ExitStack())
        self.start_seconds = 0.0

    def measure(self, case: Case, offered: float) -> Result:
        """`offered` is the tokens a second that a flood asks for."""
        self._start(case)
        workers = [psutil.Process(each.pid) for each in self._workers[: case.workers]]
        self._send_loads(case, offered)
        self._await(lambda: all(each.tokens for each in self._count()), "no token came")
        saturated = case.kind in _SETTLE and case.workers > 1
        time.sleep(self._args.seconds * (_SETTLE[case.kind] if saturated else _LEAST_SETTLE))
        groups: dict[str, list[psutil.Process]] = {
            "dispatchers": [each.process for each in self._coordinators],
            "front ends": [one for each in self._coordinators for one in each.process.children()],
            "workers": workers,
            "clients": [psutil.Process(each.pid) for each in self._clients],
        }
        first = self._count()
        for group in groups.values():
            for process in group:
                process.cpu_percent()
        time.sleep(self._args.seconds * (_SATURATED_WINDOWS if saturated else 1))
        cpu = {name: [each.cpu_percent() for each in group] for name, group in groups.items()}
        pairs = list(zip(first, self._count(), strict=True))
        for client in self._clients:
            client.send(False)
        for client in self._clients:
            client.receive()
        rate = sum((b.tokens - a.tokens) / (b.at - a.at) for a, b in pairs)
        return Result(rate, sum((b.refusals - a.refusals) / (b.at - a.at) for a, b in pairs), cpu)

    def _start(self, case: Case) -> None:
        """Start the case's coordinators, unless those of the last case are the same."""
        sizes = _CORES_OF_EACH.get(case.kind, [])
        source = self._args.release if case.kind == "release" else None
        if self._layout == (layout := (sizes, source, case.workers)):
            self._await(lambda: self._in_flight() == 0, "the last case's streams did not end")
            return
        self._running.close()
        self._layout, taken = layout, sum(sizes)
        # Where there are cores enough, nothing else runs on those of a coordinator.
        for helper in (*self._workers, *self._clients):
            for thread in psutil.Process(helper.pid).threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, _CORES[: len(_CORES) - taken] or _CORES)
        free = iter(_CORES[::-1] * taken)
        shares = [[next(free) for _ in range(size)] for size in sizes] or [_CORES]
        addresses = self._addresses[: case.workers]
        self._coordinators = [
            Coordinator(self._running, addresses, each, source) for each in shares
        ]
        self.start_seconds = max(each.await_ready() for each in self._coordinators)

    def _send_loads(self, case: Case, offered: float) -> None:
        streams, count = case.workers * case.streams, len(self._clients)
        http, per_second = case.kind == "http", offered / REPLY_TOKENS / count
        for index, client in enumerate(self._clients):
            coordinator = self._coordinators[index % len(self._coordinators)]
            address = coordinator.http if http else coordinator.grpc
            client.send(Load(address, http, len(range(index, streams, count)), per_second))

    def _in_flight(self) -> float:
        names = "num_requests_waiting", "num_requests_running"
        return sum(metric_at(each.http, *names) for each in self._coordinators)

    def _await(self, condition: Callable[[], bool], problem: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise GgufleetError(f"{problem} in {PATIENCE_SECONDS} s")
            time.sleep(0.05)

    def _count(self) -> list[Count]:
        for client in self._clients:
            client.send(True)
        return [client.receive() for client in self._clients]


def best(results: dict[Case, Result], kind: str) -> float:
    return max((result.rate for case, result in results.items() if case.kind == kind), default=0)


def bars(results: dict[Case, Result]) -> Iterator[tuple[str, float, float]]:
    """Yields each bar that the results can judge: its name, the figure reached, and the least."""
    for case, result in results.items():
        same = {
            each.kind: other.rate
            for each, other in results.items()
            if (each.workers, each.streams) == (case.workers, case.streams)
        }
        if case == Case("grpc", 16, 32):
            yield "16 workers, of what they could give", result.rate / case.ceiling, 0.9
        elif case == Case("http", 16, 32):
            yield "tokens a second over HTTP", result.rate, 100_000
        elif case.kind == "pair" and "two" in same:
            yield "two coordinators, of one", result.rate / same["two"], 1.7
        elif case.kind == "flood":
            yield "flooded, of the peak", result.rate / best(results, "core"), 0.9
            yield "flooded, refusals a second", result.refusals, 1
        elif case.kind == "release" and "core" in same:
            # One worker bounds both rates, which then differ only by noise.
            yield (
                f"one core and {case.workers} workers, of the release",
                same["core"] / result.rate,
                0.98,
            )


def run(args: argparse.Namespace, folder: Path, stack: ExitStack) -> bool:
    bench, results = Bench(stack, args, folder), dict[Case, Result]()
    print(
        f"SIMULATED H100s with an 8B model in Q4_K_M, on {len(_CORES)} cores, with the vocabulary "
        f"of {args.vocabulary or 'a tiny model'}. Prompts are {PROMPT_TOKENS} token ids, or chats "
        f"of {PROMPT_WORDS} words, and replies {REPLY_TOKENS} tokens.\n\n"
        "| Case | Tokens/s | Of what the workers could give | Refused/s | Coordinator µs a token "
        "| Dispatcher CPU | Front ends' CPU | Workers' CPU, all | Clients' CPU, all | Start, s |\n"
        f"{'|---' * 10}|",
        flush=True,
    )
    for case in args.cases:
        offered = OVERLOAD * best(results, "core") * (case.kind == "flood")
        result = results[case] = bench.measure(case, offered)
        cells = [
            f"{case.kind}:{case.workers}x{case.streams}",
            f"{result.rate:,.0f}",
            f"{result.rate / case.ceiling:.0%}",
            f"{result.refusals:.0f}",
            f"{result.microseconds_a_token:.1f}",
            *(
                " ".join(f"{use:.0f}" for use in result.cpu[name]) or "-"
                for name in ("dispatchers", "front ends")
            ),
            *(f"{sum(result.cpu[name]):.0f}" for name in ("workers", "clients")),
            f"{bench.start_seconds:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    verdicts = list(bars(results))
    print()
    for name, figure, least in verdicts:
        print(
            f"{name}: {figure:,.2f}, for at least {least:,}{'' if figure >= least else ' MISSED'}"
        )
    return all(figure >= least for _, figure, least in verdicts)


def _case(text: str) -> Case:
    if not (match := _CASE.fullmatch(text)) or int(match[3] or 1) > MOST_ROWS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no case; write KIND:WORKERS[xSTREAMS], with up to {MOST_ROWS} streams"
        )
    return Case(match[1], int(match[2]), int(match[3] or 32))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", type=_case, default=list(map(_case, CASES.split())), help=CASES)
    add("--vocabulary", default=DEFAULT_MODEL, help="a model to take it from; empty for a tiny one")
    add("--release", type=Path, help="a checkout of the release to compare with")
    add("--clients", type=int, default=4, help="processes")
    add("--seconds", type=float, default=2, help="measured, or 3 times that if saturated")
    args = parser.parse_args()
    kinds = [case.kind for case in args.cases]
    if "release" in kinds and not (args.release and (args.release / "coordinator").is_dir()):
        parser.error("a release case needs a checkout in --release")
    for index, case in enumerate(args.cases):
        # With fewer workers it might be they that limit the peak, which would flatter the flood.
        if case.kind == "flood" and replace(case, kind="core") not in args.cases[:index]:
            parser.error("a flood case needs a core case of the same size before it")
    if args.clients < 2 or args.clients % 2:
        parser.error("--clients must be even, for two coordinators to get the same load")
    if any(case.workers * case.streams < args.clients for case in args.cases):
        parser.error("each client needs a stream; give a case more streams, or fewer --clients")
    try:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            held = run(args, Path(folder), stack)
    except GgufleetError as error:
        sys.exit(f"FAILED: {error}")
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
