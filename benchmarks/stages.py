"""Show that the stages of a split model work at once, on simulated devices.

    python -m benchmarks.stages [--stages 2] [--streams 128]

One device that runs all the layers has so many streams, and the split has as many for each stage.
The engine, the scheduler and the pipeline are real. Each stage is a clock, which takes its layers'
share of an H100's step times (benchmarks.simulated) and waits as a GPU's stream would.
"""

import argparse
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from benchmarks import workload
from benchmarks.bare import decode
from benchmarks.simulated import MOST_ROWS, step_seconds
from ggufleet.cache_layout import CacheLayout
from ggufleet.sampling import PROPOSAL
from ggufleet.step import Step
from ggufleet_cli.measure import parse_case
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.program import H100
from ggufleet_kernels.processor import Processor
from ggufleet_kernels.split.parts import Outline, Part
from ggufleet_kernels.split.pipeline import Pipeline
from ggufleet_kernels.split.placement import Needs, Placement, Share
from ggufleet_kernels.split.stage import Ports, Signal
from ggufleet_kernels.weights import Floats
from ggufleet_worker.engine.startup import open_engine
from ggufleet_worker.settings import WorkerSettings
from tests.tiny import write_tiny_model

BAR = 0.85
"""Of the stages times one device's throughput."""

CROSSING_SECONDS = 0.1e-3
"""Added to every step of every stage, for its copies and its wait for another device."""

_MEMORY = 80 << 30


@dataclass(frozen=True)
class _End:
    at: float

    def wait(self) -> None:
        time.sleep(max(self.at - time.perf_counter(), 0))


class SimulatedStage:
    """A Stage with one of so many equal shares of the work. Every proposal is one letter."""

    description = "simulated H100"
    processors = ((0, Processor("cuda", description)),)
    gpu_uuid = None
    target = H100

    def __init__(self, index: int, stages: int) -> None:
        self.device = f"cuda:{index}"
        crossing = CROSSING_SECONDS if stages > 1 else 0
        self._seconds = [step_seconds(rows) / stages + crossing for rows in range(MOST_ROWS + 1)]
        self._proposals = np.zeros(MOST_ROWS, PROPOSAL)
        self._proposals["guess"] = ord("a")
        self._last = _End(0)
        self._ends: dict[int, _End] = {}

    def free_memory(self) -> int:
        return _MEMORY

    def prepare(self, part: Part, capacity: Capacity) -> Needs:
        return Needs(0, 1, 0)

    def allowance(self, needs: Needs, whole: CacheShape) -> int:
        return _MEMORY

    def compile(self, layout: CacheLayout) -> None:
        """It has no code."""

    def upload(self) -> None:
        """It reads no weights."""

    def connect(self, sender: str | None, following: Ports | None) -> Ports:
        return Ports(None, np.empty(0, np.int32))

    def start(self, step: Step, flight: int, after: Signal | None) -> Signal:
        waits = [each.at for each in (self._last, after) if isinstance(each, _End)]
        begin = max(time.perf_counter(), *waits)
        self._last = self._ends[flight] = _End(begin + self._seconds[len(step.tokens)])
        return self._last

    def finish(self, flight: int) -> None:
        self._ends[flight].wait()

    def proposals(self, flight: int, count: int) -> NDArray[np.void]:
        return self._proposals[:count]

    def progress(self) -> object:
        return None

    def logits(self) -> Floats:
        raise NotImplementedError("a clock has no logits")

    def memory(self) -> dict[str, int]:
        return dict.fromkeys(["weights", "kv_cache", "workspace"], 0)

    def close(self) -> None:
        """It holds nothing."""


def simulated_split(count: int) -> Pipeline:
    stages = [SimulatedStage(index, count) for index in range(count)]

    def place(outline: Outline, capacity: Capacity) -> Placement:
        each = outline.layers // count
        return [Share(s.device, range(i * each, (i + 1) * each)) for i, s in enumerate(stages)]

    return Pipeline(stages, place)


def throughput(model: Path, stages: int, streams: int, args: argparse.Namespace) -> float:
    backend = simulated_split(stages)
    settings = WorkerSettings(
        model, max_sequences=streams, max_batch_tokens=MOST_ROWS, speculate="off"
    )
    results = []
    with (
        patch("ggufleet_worker.engine.startup.open_backend", return_value=backend),
        open_engine(settings) as engine,
    ):
        running = threading.Thread(target=engine.run, daemon=True)
        running.start()
        vocabulary = len(engine.hello.vocabulary.tokens)
        for prompts in workload.runs(parse_case(f"tg{streams}@1"), args.repeats, vocabulary):
            results.append(decode(engine, prompts, args.reply_tokens))
        engine.stop()
        running.join()
    return workload.median_rate(results, args.reply_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--streams", type=int, default=128, help="for each device")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--reply-tokens", type=int, default=workload.REPLY_TOKENS)
    args = parser.parse_args()
    if args.stages < 2 or not 0 < args.streams * args.stages <= MOST_ROWS:
        parser.error(f"it takes 2 stages or more, and up to {MOST_ROWS} streams in all")
    with tempfile.TemporaryDirectory() as folder:
        path, context = Path(folder) / "tiny.gguf", 2 * args.reply_tokens
        model = write_tiny_model(path, layers=args.stages, context=context)  # type: ignore[no-untyped-call]
        whole = throughput(model, 1, args.streams, args)
        print(f"1 simulated device, {args.streams} streams: {whole:,.0f} tokens/s", flush=True)
        streams = args.stages * args.streams
        split = throughput(model, args.stages, streams, args)
    print(f"{args.stages} simulated devices, {streams} streams: {split:,.0f} tokens/s")
    print(f"ratio {split / whole:.2f}, bar {BAR * args.stages:.2f}")
    sys.exit(split / whole < BAR * args.stages)


if __name__ == "__main__":
    main()
