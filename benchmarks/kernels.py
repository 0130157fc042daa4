"""Where a step's time goes on the GPU: a table of the shipped kernels for each case.

    python -m benchmarks.kernels MODEL.gguf [--cases pp2048,tg1,tg1@8192,tg128]

Each row is timed as a graph of that kernel's launches alone, one for each layer, so its weights
come from memory and not from L2. In a real step neighbours overlap, so the rows need not add up
to the step. Idle time is what `submit` and `collect`, two steps deep, add to the bare graph.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggufleet.modelfile import read_model
from ggufleet.sampling import make_sampling
from ggufleet.step import PAGE_TOKENS, Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.backend import CudaBackend
from ggufleet_kernels.cuda.plan import Size
from ggufleet_kernels.cuda.program import Launch
from ggufleet_kernels.weights import Matrix
from ggufleet_worker.model import load_model

CAPACITY = Capacity(context=16384, batch_tokens=2048, sequences=256, kv_tokens=1 << 17)


def make_step(sequences: int, start: int, count: int) -> Step:
    """`count` random tokens for each sequence, from position `start`."""
    each, pages = np.arange(sequences, dtype=np.int32), -(-(start + count) // PAGE_TOKENS)
    return Step(
        tokens=np.random.default_rng(start).integers(0, 1000, sequences * count, np.int32),
        counts=np.full_like(each, count),
        starts=np.full_like(each, start),
        pages=np.arange(sequences * pages, dtype=np.int32),
        page_offsets=each * pages,
        sampled_rows=each * count + count - 1,
        sampling=make_sampling(
            sequences, key=each, position=start + count, temperature=0.8, top_p=0.95
        ),
    )


def prepare(backend: CudaBackend, case: str) -> Step:
    """Fills the cache as `case` needs it, and leaves the case's step on the device."""
    count, _, depth = case[2:].partition("@")
    if case.startswith("pp"):
        step = make_step(1, 0, int(count))
    else:
        position = int(depth or 128) + 64  # halfway through `ggufleet bench`'s reply
        step = make_step(int(count), position, 1)
        run = CAPACITY.batch_tokens // int(count)
        for start in range(0, position, run):
            part = make_step(int(count), start, min(run, position - start))
            backend.submit(replace(part, pages=step.pages, page_offsets=step.page_offsets))
            backend.collect()
    backend.submit(step)
    backend.collect()
    return step


def seconds(backend: CudaBackend, run: Callable[[], object], budget: float = 0.03) -> float:
    """The median of three timings, each of as many runs as fill `budget` seconds."""

    def timed(runs: int) -> float:
        began = time.perf_counter()
        for _ in range(runs):
            run()
        backend.gpu.stream.synchronize()
        return (time.perf_counter() - began) / runs

    runs = max(1, int(budget / timed(1)))
    return statistics.median(timed(runs) for _ in range(3))


def graph_seconds(backend: CudaBackend, launches: Sequence[Launch], budget: float = 0.03) -> float:
    graph = backend.gpu.capture(launches)
    return seconds(backend, lambda: backend.gpu.replay(graph), budget)


def work(backend: CudaBackend, launch: Launch, step: Step) -> tuple[int, int]:
    """The bytes that a launch must read, and its floating-point operations."""
    buffers = {buffer for buffer in launch.arguments if buffer}
    if launch.kernel.name == "matmul":
        rows = len(step.sampled_rows if launch.label == "logits" else step.tokens)
        matrices = [b.source for b in buffers if isinstance(b.source, Matrix)]
        return sum(m.data.nbytes for m in matrices), sum(
            2 * rows * m.rows * m.columns for m in matrices
        )
    if launch.kernel.name == "attention":
        shape = dict(launch.kernel.defines)
        size, heads, kv_heads = (int(shape[key]) for key in ("HEAD_SIZE", "HEADS", "KV_HEADS"))
        starts, counts = step.starts.astype(int), step.counts.astype(int)
        pairs = (counts * starts + counts * (counts + 1) // 2).sum()
        return 4 * size * kv_heads * (starts + counts).sum(), 4 * size * heads * pairs
    return 0, 0


def profile(backend: CudaBackend, case: str, bandwidth: float, flops: float) -> None:
    step = prepare(backend, case)
    launches = backend.plan.launches[Size.of(step)]
    whole = graph_seconds(backend, launches, 0.1)

    def drive() -> None:
        backend.submit(step)
        backend.collect()

    backend.submit(step)
    idle = seconds(backend, drive, 0.1) - whole
    backend.collect()
    rate = len(step.tokens) / whole
    print(f"\n{case}: {whole * 1e3:.3f} ms a step, {rate:,.0f} tokens/s, {idle * 1e6:.0f} us idle")
    print(f"{'kernel':16}{'us each':>9}{'of step':>9}{'GB/s':>7}{'TFLOP/s':>9}{'of ceiling':>12}")
    by_label = defaultdict(list)
    for launch in launches:
        by_label[launch.label].append(launch)
    for label, group in by_label.items():
        calls = sum(launch.kernel.name != "combine" for launch in group)
        repeats = 8 if calls == 1 else 1  # or the graph's own launch would dominate
        took = graph_seconds(backend, group * repeats) / repeats
        read, computed = np.sum([work(backend, launch, step) for launch in group], axis=0) / took
        share = max(read / bandwidth, computed / flops)
        rates = f"{read / 1e9:7.0f}{computed / 1e12:9.0f}{share:12.0%}"
        print(f"{label:16}{took / calls * 1e6:9.1f}{took / whole:9.0%}{rates if read else ''}")


def start(model: Path) -> CudaBackend:
    file = read_model(model)
    usable = np.ones(file.tensors["token_embd.weight"].shape[0], bool)
    backend = CudaBackend(0)
    backend.compile(load_model(file, usable).forward, CAPACITY)
    backend.upload()
    backend.warm_up()
    return backend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cases", default="pp512,pp2048,tg1,tg1@8192,tg32,tg128")
    parser.add_argument("--bandwidth", type=float, default=3.08e12, help="ceiling, bytes/s")
    parser.add_argument(
        "--flops", type=float, default=798e12, help="ceiling, half-precision FLOP/s"
    )
    args = parser.parse_args()
    with closing(start(args.model)) as backend:
        for case in args.cases.split(","):
            profile(backend, case, args.bandwidth, args.flops)


if __name__ == "__main__":
    main()
