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
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.modelfile import read_model
from ggufleet.sampling import make_sampling
from ggufleet.step import NO_SLOT, NO_STATES, STATE, Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.backend import CudaBackend
from ggufleet_kernels.cuda.plan import Size
from ggufleet_kernels.cuda.program import Buffer, Launch
from ggufleet_kernels.weights import Matrix
from ggufleet_worker.model import load_model

CAPACITY = Capacity(context=16384, batch_tokens=2048, sequences=256, kv_tokens=1 << 16)
_TAIL = "sampled tail"  # the last layer's launches, where they skip rows that are not sampled
_TOKENS = 30000  # ids that inputs are drawn from, enough to spread a step over all experts


def make_step(layout: CacheLayout, sequences: int, start: int, count: int, length: int) -> Step:
    """`count` random tokens for each sequence, from position `start` of `length` in the end."""
    each = np.arange(sequences, dtype=np.int32)
    tables: list[NDArray[np.intp]] = []
    offsets, taken = {}, 0
    for group in layout.groups:
        blocks = group.blocks_for(length, length)
        offsets[group.window or 0] = sum(map(len, tables)) + each * blocks * group.pages
        tables.append(np.arange(taken * group.pages, (taken + sequences * blocks) * group.pages))
        taken += sequences * blocks
    return Step(
        tokens=np.random.default_rng(start).integers(0, _TOKENS, sequences * count, np.int32),
        counts=np.full_like(each, count),
        starts=np.full_like(each, start),
        pages=np.concatenate(tables, dtype=np.int32),
        page_offsets=next(iter(offsets.values())),
        sampled_rows=each * count + count - 1,
        sampling=make_sampling(
            sequences, key=each, position=start + count, temperature=0.8, top_p=0.95
        ),
        window_offsets=offsets,
        states=make_states(each, start, count) if layout.state_slots else NO_STATES,
    )


def make_states(slots: NDArray[np.int32], start: int, count: int) -> NDArray[np.void]:
    """As in steady decoding, a run replays 2 to 5 tokens, and one in four writes its state."""
    lag = 2 + (slots + 2) % 4
    states = np.full(len(slots) * STATE.itemsize // 4, NO_SLOT, np.int32).view(STATE)
    states["source"], states["slot"] = slots if start else NO_SLOT, slots
    states["position"] = np.maximum(start - lag, 0)
    states["settle"] = start + count - np.where(count > 1, lag, np.where(lag == 5, 2, lag + 1))
    return states


def prepare(backend: CudaBackend, case: str) -> Step:
    """Fills the cache as `case` needs it, and leaves the case's step on the device."""
    number, _, depth = case[2:].partition("@")
    if case.startswith("pp"):
        sequences, count, position = 1, int(number), int(depth or 0)
    else:
        sequences, count, position = int(number), 1, int(depth or 128) + 64  # halfway through
    run = CAPACITY.batch_tokens // sequences
    runs = [(start, min(run, position - start)) for start in range(0, position, run)]
    for start, rows in [*runs, (position, count)]:
        step = make_step(backend.layout, sequences, start, rows, position + count)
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
    rows = len(step.sampled_rows if launch.label == "logits" else step.tokens)
    shape = dict(launch.kernel.defines)
    if launch.kernel.name in ("matmul", "matmul_persistent", "matmul_wide", "experts"):
        sources = [each.source for each in set(launch.arguments) if isinstance(each, Buffer)]
        read = computed = 0.0
        for matrix in (source for source in sources if isinstance(source, Matrix)):
            share = int(shape["USED"]) / matrix.stack if matrix.stack > 1 else 1
            read += matrix.nbytes * (1 - (1 - share) ** rows)  # if rows choose experts evenly
            computed += 2 * rows * share * matrix.rows * matrix.columns
        return int(read), int(computed)
    if launch.kernel.name == "delta_short":
        decoding = int(np.count_nonzero(step.counts == 1))
        return decoding * 5 * int(shape["HEADS"]) * int(shape["HEAD_SIZE"]) ** 2, 0
    if launch.kernel.name.startswith("attention"):
        size, heads, kv_heads = (int(shape[key]) for key in ("HEAD_SIZE", "HEADS", "KV_HEADS"))
        window = int(shape["WINDOW"]) or CAPACITY.context
        ends = [
            np.arange(1, count + 1) + at for at, count in zip(step.starts, step.counts, strict=True)
        ]
        pairs = sum(np.minimum(each, window).sum() for each in ends)
        keys = np.minimum(step.starts, window).sum() + rows
        return 4 * size * kv_heads * int(keys), 4 * size * heads * int(pairs)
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
    print(f"{'kernel':20}{'us each':>9}{'of step':>9}{'GB/s':>7}{'TFLOP/s':>9}{'of ceiling':>12}")
    by_label = defaultdict(list)
    for launch in launches:
        narrowed = dict(launch.kernel.defines).get("ONLY_SAMPLED") == "1"
        by_label[_TAIL if narrowed and launch.label != "logits" else launch.label].append(launch)
    for label, group in by_label.items():
        calls = len(group)
        repeats = 8 if calls == 1 else 1  # or the graph's own launch would dominate
        took = graph_seconds(backend, group * repeats) / repeats
        read, computed = np.sum([work(backend, launch, step) for launch in group], axis=0) / took
        share = max(read / bandwidth, computed / flops)
        rates = f"{read / 1e9:7.0f}{computed / 1e12:9.0f}{share:12.0%}"
        known = read and label != _TAIL
        print(f"{label:20}{took / calls * 1e6:9.1f}{took / whole:9.0%}{rates if known else ''}")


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
