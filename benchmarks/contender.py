"""Runs a program that prints the table of `ggufleet bench`, and reads each row as it comes."""

import re
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

GGUFLEET = (sys.executable, "-m", "ggufleet_cli")


@dataclass
class Figures:
    device: str | None = None
    rates: dict[str, float | None] = field(default_factory=dict)
    """Tokens a second by case, or None for a case that failed."""


def run_cases(
    label: str, command: Sequence[str], cases: Sequence[str], device: str, timeout: float
) -> Figures:
    """Run `command --cases ...`, and log each figure on standard error.

    If it dies in a case, or is silent for `timeout` seconds, it is started again for the cases
    after that one. If it cannot start, or not on the kind of `device`, the rest fail.
    """
    figures, waiting = Figures(rates=dict.fromkeys(cases)), list(cases)
    while waiting:
        started = False
        with closing(lines_of([*command, "--cases", ",".join(waiting)], timeout)) as lines:
            for line in lines:
                if ready := re.fullmatch(r".+\.gguf on (.+), ready in \S+ s", line):
                    note(f"{label}: {line}")
                    if bool(re.search(r"\b(cuda|gpu)\b", ready[1])) == (device == "cpu"):
                        note(f"{label}: that is not --device {device}")
                        break
                    started, figures.device = True, ready[1]
                elif (row := re.fullmatch(r"(\S+) +([0-9,.]+)", line)) and row[1] in waiting:
                    note(f"{label}: {line}")
                    figures.rates[row[1]] = float(row[2].replace(",", ""))
                    waiting.remove(row[1])
        failed = waiting[:1] if started else waiting
        if failed:
            note(f"{label}: {', '.join(failed)} FAILED")
        waiting = waiting[len(failed) :]
    return figures


def lines_of(
    command: Sequence[str], timeout: float, stderr: int | None = None
) -> Generator[str, None, None]:
    """Yield a program's lines. Kill it if one takes over `timeout` seconds, or on `close`."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        assert process.stdout

        def give_up() -> None:
            note(f"killing a process that was silent for {timeout:g} s")
            process.kill()

        try:
            while True:
                watchdog = threading.Timer(timeout, give_up)
                watchdog.daemon = True
                watchdog.start()
                line = process.stdout.readline()
                watchdog.cancel()
                if not line:
                    return
                yield line.rstrip("\n")
        finally:
            process.kill()


def nvidia_smi(device: str, quantity: str) -> str | None:
    """Query nvidia-smi about `device`, without units. Return None for a CPU or on failure."""
    if device == "cpu":
        return None
    index = device.partition(":")[2] or "0"
    query = [f"--id={index}", f"--query-gpu={quantity}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.check_output(["nvidia-smi", *query], text=True, timeout=20).strip()
    except (OSError, subprocess.SubprocessError):
        return None


def note(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)
