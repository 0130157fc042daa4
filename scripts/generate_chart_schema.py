"""Write the flags that the chart's `settings` may name, or with --check fail if they are stale."""

import json
import sys
from pathlib import Path

import click

from ggufleet_cli.commands.coordinator import coordinator
from ggufleet_cli.commands.worker import worker

TARGET = Path(__file__).resolve().parent.parent / "helm/files/flags.json"
WORKER_VARIABLES = ["cuda-kernels", "instructions", "kernel-cache", "peer-copies"]
"""These have no flag, but the chart passes every setting as a variable."""


def flags_of(command: click.Command) -> list[str]:
    options = [each for each in command.params if isinstance(each, click.Option)]
    return [option.opts[0].removeprefix("--") for option in options]


def main() -> None:
    flags = {
        "coordinator": sorted(flags_of(coordinator)),
        "worker": sorted(flags_of(worker) + WORKER_VARIABLES),
    }
    text = json.dumps(flags, indent=2) + "\n"
    if "--check" not in sys.argv:
        TARGET.write_text(text)
    elif TARGET.read_text() != text:
        sys.exit(f"{TARGET.name} is stale; run `python scripts/generate_chart_schema.py`")


if __name__ == "__main__":
    main()
