import re
from typing import Any

import click

from ggufleet.cache_layout import CacheLayout
from ggufleet.errors import DeviceError
from ggufleet.modelfile import ModelFile, read_model
from ggufleet.modelfile.pooling import pooling_type
from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet.step import PAGE_TOKENS
from ggufleet_cli import settings
from ggufleet_cli.flags import find_model, flag, log_flag, model_argument
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.memory import CONTEXT_BYTES, Budget, size
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.pooling_plan import PoolingPlan
from ggufleet_kernels.cuda.program import H100
from ggufleet_worker.engine.pooling_startup import pooling_capacity
from ggufleet_worker.engine.startup import fit_context, read_for_serving
from ggufleet_worker.model.load_encoder import load_encoder
from ggufleet_worker.settings import WorkerSettings
from ggufleet_worker.speculation.setup import load_drafter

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
@settings.speculation_flags
@log_flag()
def plan(model: str, memory: int | None, **flags: Any) -> None:
    """Print what MODEL would take of a GPU's memory, and how many sequences fit. Needs no GPU.

    If it does not fit --memory, what would fit follows and the exit status is 1.
    """
    chosen = WorkerSettings(find_model(model), **flags)
    file = read_model(chosen.model)
    if pooling_type(file):
        _plan_pooling(file, chosen, memory)
        return
    _, vocabulary, loaded, capacity = read_for_serving(chosen, file)
    drafter = load_drafter(chosen, file, vocabulary, loaded)
    budget = Budget.of(Plan(loaded.forward, capacity, H100, drafter))
    if chosen.context and chosen.kv_tokens:  # a worker refuses these if they disagree, on any GPU
        fit_context(chosen.context, budget.shape.least(), chosen)
    drafts_with = "the MTP block" if drafter and drafter.follows else "the draft model"
    _row("weights", budget.weights, f"with {drafts_with}" if drafter else "")
    _row("workspace", budget.workspace)
    _row("graphs", budget.graphs)
    _row("driver", CONTEXT_BYTES)
    shape = budget.shape
    if memory is None:
        layout = shape.holding(1)
        blocks = sum(1024 / group.block_tokens for group in layout.groups)
        windowed = ", but windowed layers keep only their window" * any(shape.windows)
        _row("KV cache", int(blocks * shape.block_bytes), f"for each 1,024 tokens{windowed}")
        if shape.state_bytes:
            _row("state", shape.state_bytes, "for each sequence, and for each cached prefix")
        click.echo()
        for gib in _USUAL_GIB:
            click.echo(f"{gib:>3} GiB holds {_holding(budget, gib << 30)}")
        return

    layout = budget.cache(max(memory - CONTEXT_BYTES, 0))
    caches = shape.nbytes(layout)
    _row("KV cache", caches["kv_cache"], f"{layout.tokens:,} tokens of {capacity.kv_type}")
    if layout.state_slots:
        _row("state", caches["recurrent_state"], f"{layout.state_slots:,} slots")
    _row("total", CONTEXT_BYTES + budget.fixed + sum(caches.values()), f"of {size(memory)}")
    click.echo(f"\nThat holds {_holding(budget, memory)}.")


def _plan_pooling(file: ModelFile, chosen: WorkerSettings, memory: int | None) -> None:
    """An embedder or a reranker has no KV cache, and so takes the same of any GPU."""
    model = load_encoder(file, len(read_vocabulary(file).tokens), chosen.context)
    planned = PoolingPlan(model.forward, pooling_capacity(model, chosen), H100)
    sizes = planned.memory | {"driver": CONTEXT_BYTES}
    for purpose, nbytes in sizes.items():
        _row(purpose, nbytes)
    if memory is not None:
        planned.check_fit(max(memory - CONTEXT_BYTES, 0))
    _row("total", sum(sizes.values()), f"for inputs of up to {model.context:,} tokens")


def _row(label: str, nbytes: int, note: str = "") -> None:
    click.echo(f"{label:<10}{size(nbytes):>12}  {note}".rstrip())


def _holding(budget: Budget, memory: int) -> str:
    try:
        layout = budget.cache(memory - CONTEXT_BYTES)
    except DeviceError:
        return "too little"
    capacity = budget.shape.capacity
    longest = layout.longest(capacity.context, capacity.batch_tokens)
    lengths = [*(length for length in (2048, 8192, 32768) if length < longest), longest]
    counts = [f"{_sequences(layout, capacity, length)} x {length:,}" for length in lengths]
    return f"{' or '.join(counts)} tokens at once"


def _sequences(layout: CacheLayout, capacity: Capacity, length: int) -> int:
    """How many fit, if all but one are decoding. A prompt holds more of its windows' pages."""
    reading = layout.blocks_for(length, capacity.batch_tokens)
    decoding = layout.blocks_for(length, min(PAGE_TOKENS, capacity.batch_tokens))
    fit = 1 + (layout.blocks - reading) // decoding
    return min(fit, capacity.sequences, layout.state_slots or fit)
