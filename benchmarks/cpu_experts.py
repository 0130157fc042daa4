"""Time the CPU's side of --cpu-experts alone, which needs no GPU.

    python -m benchmarks.cpu_experts [FILE] [--rows 1 8 2048] [--threads N]

The mailbox is asked ahead, so the threads never wait for a layer. Each step draws new router
logits, and so reads other experts than the last. The default file is four layers of qwen35moe-35b.
"""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks import synthetic
from benchmarks.cpu_race import find_file
from ggufleet.modelfile import read_model
from ggufleet_kernels.cpu.expert_host import ExpertHost, ExpertService, expert_bytes
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.mailbox import ROW_MULTIPLE, Mailbox
from ggufleet_kernels.weights import Experts
from ggufleet_worker.model import load_model

_LEAST_STEPS = 3


def read_mixtures(path: Path) -> list[Experts]:
    file, inventory = read_model(path), Inventory()
    usable = np.ones(len(file.metadata["tokenizer.ggml.tokens"]), bool)
    load_model(file, usable).forward(inventory)
    return inventory.mixtures


def time_step(
    service: ExpertService, box: np.void, mixtures: list[Experts], rows: int
) -> tuple[float, float]:
    """Returns the seconds of one step, and the bytes of the experts that it chose."""
    count, used = mixtures[0].count, mixtures[0].used
    logits = box["logits"].reshape(-1, count + -count % ROW_MULTIPLE)[:rows, :count]
    logits[:] = np.random.default_rng().standard_normal(logits.shape, np.float32)
    chosen = len(np.unique(np.argpartition(logits, -used)[:, -used:]))
    box["asked"][0] += len(mixtures)
    began = time.perf_counter()
    service.start(rows)
    service.finish(lambda: None)
    return time.perf_counter() - began, expert_bytes(mixtures) * chosen / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 2048])
    parser.add_argument("--threads", type=int, help="by default, as for a worker")
    parser.add_argument("--seconds", type=float, default=3, help="for each number of rows")
    args = parser.parse_args()
    if min(args.rows) < 1:
        parser.error("--rows must be at least 1")
    path = args.file or find_file("qwen35moe-35b-Q4_K_M", synthetic.FOLDER)
    if not (mixtures := read_mixtures(path)):
        parser.error(f"{path.name} has no experts; give a mixture's file")

    mailbox = Mailbox(mixtures, max(args.rows))
    memory = np.empty(mailbox.dtype.itemsize, np.uint8)
    with closing(ExpertHost(args.threads)) as host:
        service = host.serve(mailbox, memory, memory_fraction=0.9)
        service.upload()
        box = memory.view(mailbox.dtype)[0]
        box["inputs"] = np.random.default_rng().standard_normal(len(box["inputs"]), np.float32)
        print(f"{path.name} on {host.cores.description}: medians, after a step to warm up.\n")
        print("| Rows | ms a layer | GB/s of weights |\n|--:|--:|--:|")
        for rows in args.rows:
            time_step(service, box, mixtures, rows)
            steps, end = list[tuple[float, float]](), time.perf_counter() + args.seconds
            while len(steps) < _LEAST_STEPS or time.perf_counter() < end:
                steps.append(time_step(service, box, mixtures, rows))
            layer = statistics.median(seconds for seconds, _ in steps) / len(mixtures)
            rate = statistics.median(size / seconds for seconds, size in steps)
            print(f"| {rows} | {layer * 1e3:.2f} | {rate / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
