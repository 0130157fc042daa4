"""Race the CPU back end against llama.cpp, and hold each ratio against its bar.

    python -m benchmarks.cpu_race [--peer-python PYTHON] [--threads 2] [--files 1b-Q8_0]

Both sides run on the same cores with the same number of threads, one after the other. Ours is timed
at a gRPC client and the peer at its engine, so only ours pays for sampling and serving. Figures are
logged on standard error as they come. The exit status is 1 if any case could not be measured.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import synthetic
from benchmarks.contender import GGUFLEET, note, run_cases
from ggufleet.errors import GgufleetError
from ggufleet.hub import DEFAULT_MODEL, resolve_model

SMOLLM2 = "SmolLM2-135M-Q8_0"
_MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
_REAL = {
    SMOLLM2: f"{DEFAULT_MODEL}:Q8_0",
    "MiniLM-F16": f"{_MINILM}:F16",
    "MiniLM-Q8_0": f"{_MINILM}:Q8_0",
}
BARS = {
    "1b-Q8_0": {"tg1": 1.0, "tg8": 1.0, "pp128": 0.8},
    "1b-Q4_K_M": {"tg1": 1.0, "tg8": 1.0, "pp128": 0.8},
    SMOLLM2: {"tg1": 1.0},
    "qwen35-27b-Q4_K_M": {"tg1": 0.9, "pp128": 0.9},
    "qwen35moe-35b-Q4_K_M": {"tg1": 0.9, "pp128": 0.9},
    "MiniLM-F16": {"emb32@256": 1.0},
    "MiniLM-Q8_0": {"emb32@256": 1.0},
}
"""The least that ggufleet's tokens a second may be, in times llama.cpp's."""

CASES = "tg1", "tg8", "pp128", "emb32@256"
LAYERS = 4  # of the large shapes: three Gated DeltaNets and one attention


def find_file(name: str, folder: Path) -> Path:
    """Returns the file of a name in BARS, which is first downloaded or written if need be."""
    if name in _REAL:
        return resolve_model(_REAL[name])
    shape, mix = name.rsplit("-", 1)
    if shape == "1b":
        return synthetic.ensure(folder, [name])[name]
    path = folder / f"{shape}-{LAYERS}-layers-{mix}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        synthetic.write(synthetic.SHAPES[shape]._replace(layers=LAYERS), mix, path)
    return path


def bars(name: str, args: argparse.Namespace) -> dict[str, float]:
    return {case: bar for case, bar in BARS[name].items() if case in args.cases}


def race(name: str, args: argparse.Namespace) -> list[list[str]]:
    """Returns the table's rows for one file."""
    path = find_file(name, args.folder)
    cases, common = list(bars(name, args)), [str(path), "--repeats", str(args.repeats)]
    commands = {
        "ggufleet ": [*GGUFLEET, "bench", *common, "--device", "cpu"],
        "llama.cpp": [args.peer_python, "-m", "benchmarks.peer", *common],
    }
    ours, peer = (
        run_cases(f"{name} {side}", command, cases, "cpu", args.timeout).rates
        for side, command in commands.items()
    )
    rows = []
    for case, bar in bars(name, args).items():
        a, b = ours[case], peer[case]
        verdict = [f"{a / b:.2f}", str(bar), "yes" if a / b >= bar else "**no**"] if a and b else []
        rows.append([name, case, str(a or "-"), str(b or "-"), *(verdict or ["failed", "", ""])])
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--files", nargs="+", choices=BARS, default=list(BARS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1, help="runs of a case after its warm-up")
    parser.add_argument("--peer-python", default=sys.executable, help="one with llama-cpp-python")
    parser.add_argument("--folder", type=Path, default=synthetic.FOLDER, help="for synthetic files")
    parser.add_argument("--timeout", type=float, default=600, help="seconds that a case may take")
    args = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    if not 1 <= args.threads <= len(cores):
        parser.error(f"--threads must be from 1 to {len(cores)}")
    os.sched_setaffinity(0, cores[: args.threads])  # which is also how the peer counts its threads
    os.environ["GGUFLEET_THREADS"] = str(args.threads)

    load, rows = os.getloadavg()[0], []
    for name in (name for name in args.files if bars(name, args)):
        try:
            rows += race(name, args)
        except GgufleetError as error:
            note(f"{name}: {error}")
            rows += [[name, case, "-", "-", "failed", "", ""] for case in bars(name, args)]
    print(f"Tokens a second on {args.threads} threads, the median of {args.repeats}.", end=" ")
    print(f"The load average was {load:.1f} at the start.\n")
    print("| File | Case | ggufleet | llama.cpp | Ratio | Bar | Met |")
    print("|---|---|--:|--:|--:|--:|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    return any("failed" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
