import re
from typing import Any

import click

from ggufleet.errors import DeviceError
from ggufleet.step import PAGE_TOKENS
from ggufleet_cli import settings
from ggufleet_cli.flags import find_model, flag, log_flag, model_argument
from ggufleet_kernels.cuda.memory import CONTEXT_BYTES, Budget, size
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.program import H100
from ggufleet_worker.engine.startup import read_for_serving
from ggufleet_worker.settings import WorkerSettings

_USUAL_GIB = 8, 16, 24, 48, 80
_UNITS = {"mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}


def _parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([mg]i?b)", text.strip().lower())):
        raise ValueError(f"{text!r} is not a size; write it as in 24GiB, 80GB or 512MiB")
    return int(float(match[1]) * _UNITS[match[2]])


@click.command()
@model_argument()
@flag(
    "--memory",
    type=_parse_size,
    metavar="SIZE",
    help="The GPU's, as in 24GiB. Default: compare usual sizes.",
)
@settings.memory_flags
@settings.size_flags
@log_flag()
def plan(model: str, memory: int | None, **flags: Any) -> None:
    """Print what MODEL would take of a GPU's memory, and how many sequences fit. Needs no GPU.

    If it does not fit --memory, what would fit follows and the exit status is 1.
    """
    *_, loaded, capacity = read_for_serving(WorkerSettings(find_model(model), **flags))
    budget = Budget.of(Plan(loaded.forward, capacity, H100))
    _row("weights", budget.weights)
    _row("workspace", budget.workspace)
    _row("graphs", budget.graphs)
    _row("driver", CONTEXT_BYTES)
    if memory is None:
        _row("KV cache", budget.page * 1024 // PAGE_TOKENS, "for each 1,024 tokens")
        click.echo()
        for gib in _USUAL_GIB:
            click.echo(f"{gib:>3} GiB holds {_holding(budget, gib << 30)}")
        return

    pages = budget.pages(max(memory - CONTEXT_BYTES, 0))
    _row("KV cache", pages * budget.page, f"{pages * PAGE_TOKENS:,} tokens of {capacity.kv_type}")
    _row("total", CONTEXT_BYTES + budget.fixed + pages * budget.page, f"of {size(memory)}")
    click.echo(f"\nThat holds {_holding(budget, memory)}.")


def _row(label: str, nbytes: int, note: str = "") -> None:
    click.echo(f"{label:<10}{size(nbytes):>12}  {note}".rstrip())


def _holding(budget: Budget, memory: int) -> str:
    try:
        tokens = budget.pages(memory - CONTEXT_BYTES) * PAGE_TOKENS
    except DeviceError:
        return "too little"
    longest = min(tokens, budget.capacity.context)
    lengths = [*(length for length in (2048, 8192, 32768) if length < longest), longest]
    counts = [f"{min(tokens // n, budget.capacity.sequences)} x {n:,}" for n in lengths]
    return f"{' or '.join(counts)} tokens at once"
