"""Race ggufleet against llama.cpp on synthetic files, and hold each ratio against its bar.

    python -m benchmarks.race [--files 8b-Q8_0] [--cases pp512,tg1,tg32] [--json race.json]
    python -m benchmarks.race --files qwen35moe-35b-Q4_K_M --cpu-experts
    python -m benchmarks.race --files 8b-Q4_K_M --gpu-layers 16
    python -m benchmarks.race --redraw race.json [--svg race.svg]

Each side runs in its own process with default settings, one after the other. Figures are logged on
standard error as they come, and the table ends up on standard output. The exit status is 1 if any
case could not be measured.
"""

import argparse
import datetime
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import synthetic
from benchmarks.contender import GGUFLEET, nvidia_smi, run_cases
from benchmarks.scoreboard import Race, Row, draw_chart, markdown
from ggufleet.errors import GgufleetError
from ggufleet_cli.measure import parse_case

CASES = ("pp512", "pp2048", "tg1", "tg1@8192", "tg8", "tg32", "tg128")
BARS = {
    "8b-Q4_K_M": dict(zip(CASES, (2.4, 2.6, 1.5, 1.5, 2.8, 2.5, 2.8), strict=True)),
    "8b-Q8_0": dict(zip(CASES, (2.2, 2.4, 1.3, 1.3, 2.0, 2.3, 2.5), strict=True)),
    "8b-F16": {"pp2048": 1.3, "tg1": 1.05, "tg32": 1.45, "tg128": 1.8},
    "3b-Q8_0": {"pp2048": 2.5, "tg1": 1.5, "tg32": 2.5},
    "1b-Q8_0": {"pp2048": 3.0, "tg1": 1.6, "tg32": 2.5},
}
_USUAL_FILES = list(BARS)
BARS |= {
    name: {"pp2048": 2.5, "tg1": 1.5, "tg32": 2.5}
    for name in ("gemma4-26b-Q4_K_M", "gemma4-31b-Q4_K_M", "gpt-oss-20b-MXFP4")
}
_EMBEDDERS = "bert-large-F16", "qwen3-embedding-0.6b-F16", "qwen3-embedding-0.6b-Q8_0"
BARS |= {name: {"emb512@256": 2.0} for name in _EMBEDDERS}
"""The least that ggufleet's tokens a second may be on an H100, in times llama.cpp's."""

SPLIT_BARS = {"tg1": 1.0, "tg8": 1.0, "pp2048": None}
"""The same for any file with a part on the CPU, where both sides have a thread for each core."""

_LARGE = ("pp2048", "tg1", "tg8", "tg32", "tg128")
FILES = {name: tuple(bars) for name, bars in BARS.items()} | {
    "8b-Q4_K_M": (*CASES[:2], "pp16384", *CASES[2:]),
    "8b-IQ3_S": ("pp2048", "tg1", "tg32"),
    "qwen3-32b-Q4_K_M": _LARGE,
    "qwen3moe-30b-Q4_K_M": _LARGE,
    "qwen35-27b-Q4_K_M": _LARGE,
    "qwen35moe-35b-Q4_K_M": _LARGE,
    "gemma3-12b-Q4_K_M": _LARGE,
    **dict.fromkeys(_EMBEDDERS, ("emb1@256", "emb32@256", "emb512@256")),
}
"""Each file's default cases. All but the usual files are raced only if named, as most are large."""


def run(args: argparse.Namespace) -> Race:
    """With --json, saves after every file, so a run that is cut short keeps what it finished."""
    race = Race(
        date=datetime.date.today().isoformat(),
        gpu=nvidia_smi(args.device, "name"),
        driver=nvidia_smi(args.device, "driver_version"),
        version=version("ggufleet"),
        peer=None,
        repeats=args.repeats,
        rows=[],
    )
    split = ["--cpu-experts"] * args.cpu_experts
    if args.gpu_layers is not None:
        split += "--gpu-layers", str(args.gpu_layers)
    threads = ["--threads", str(len(os.sched_getaffinity(0)))] if split else []  # as the peer has
    for name, path in synthetic.ensure(args.folder, args.files).items():
        bars = SPLIT_BARS if split else BARS.get(name, {})
        cases = args.cases or list(SPLIT_BARS if split else FILES[name])
        common = [str(path), "--repeats", str(args.repeats), *split]
        command = [*GGUFLEET, "bench", *common, *threads, "--device", args.device]
        ours = run_cases(f"{name} ggufleet ", command, cases, args.device, args.timeout)
        measured = [case for case in cases if ours.rates[case]]
        command = [args.peer_python, "-m", "benchmarks.peer", *common]
        peer = run_cases(f"{name} llama.cpp", command, measured, args.device, args.timeout)
        if peer.device:
            race["peer"] = peer.device.partition("(")[2].removesuffix(")")
        race["rows"] += [
            Row(
                file=name,
                case=case,
                ours=ours.rates[case],
                peer=peer.rates.get(case),
                bar=bars.get(case),
            )
            for case in cases
        ]
        if args.json:
            args.json.write_text(json.dumps(race, indent=2) + "\n")
    return race


def parse_files(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in FILES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(FILES)}")
    return text.split(",")


def parse_cases(text: str) -> list[str]:
    try:
        return [parse_case(name).name for name in dict.fromkeys(text.split(","))]
    except GgufleetError as error:
        raise argparse.ArgumentTypeError(error) from None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--files", type=parse_files, default=_USUAL_FILES, help=f"of {', '.join(FILES)}")
    add("--cases", type=parse_cases, help="default: each file's usual ones")
    add("--repeats", type=int, default=3)
    add("--device", default="cuda")
    add("--gpu-layers", type=int, help="leave the other layers on the CPU, on both sides")
    add("--cpu-experts", action="store_true", help="leave the experts on the CPU, on both sides")
    add("--folder", type=Path, default=synthetic.FOLDER, help="where the files are, or will be")
    add("--peer-python", default=sys.executable, help="an interpreter with llama-cpp-python")
    add("--timeout", type=float, default=120, help="seconds for a load or a case")
    add("--json", type=Path, help="save the results here")
    add("--svg", type=Path, help="draw the ratios here, with matplotlib")
    add("--redraw", type=Path, metavar="JSON", help="take saved results, and measure nothing")
    args = parser.parse_args()
    for output in filter(None, (args.json, args.svg)):
        output.parent.mkdir(parents=True, exist_ok=True)

    race: Race = json.loads(args.redraw.read_text()) if args.redraw else run(args)
    print(markdown(race), flush=True)
    if args.svg:
        draw_chart(race, args.svg)
    sys.exit(not all(row["ours"] and row["peer"] for row in race["rows"]))


if __name__ == "__main__":
    main()
