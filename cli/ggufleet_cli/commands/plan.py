import re
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import click

from ggufleet.cache_layout import CacheLayout
from ggufleet.errors import GgufleetError
from ggufleet.modelfile import ModelFile, read_model
from ggufleet.modelfile.pooling import pooling_type
from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet.step import PAGE_TOKENS
from ggufleet_cli import settings
from ggufleet_cli.flags import find_model, flag, log_flag, model_argument
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.memory import CONTEXT_BYTES, Budget, size
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.pooling_plan import PoolingPlan
from ggufleet_kernels.cuda.program import H100
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.split.choice import choose_fit, first_gpu_layer, ways_to_split
from ggufleet_kernels.split.parts import Outline
from ggufleet_kernels.split.placement import Needs
from ggufleet_kernels.split.planner import GpuRoom, Planner
from ggufleet_worker.engine.pooling_startup import pooling_capacity
from ggufleet_worker.engine.startup import fit_context, read_for_serving
from ggufleet_worker.model.load_encoder import load_encoder
from ggufleet_worker.settings import WorkerSettings
from ggufleet_worker.speculation.setup import load_drafter

_USUAL_GIB = 8, 16, 24, 48, 80
_SIZE = re.compile(r"(?:([1-9][0-9]?) ?[x*] ?)?([0-9]{1,9}(?:\.[0-9]+)?) ?([mg]i?b)")
_UNITS = {"mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}


def _parse_sizes(text: str) -> tuple[int, ...]:
    sizes: list[int] = []
    for each in re.split("[,+]", text):
        if not (match := _SIZE.fullmatch(each.strip().lower())):
            raise ValueError(
                f"{each!r} is not a size; write it as in 24GiB, 80GB or 512MiB, and several as in "
                "24GiB,16GiB or 4x80GiB"
            )
        sizes += [int(float(match[2]) * _UNITS[match[3]])] * int(match[1] or 1)
    return tuple(sizes)


@click.command()
@model_argument()
@flag(
    "--memory",
    type=_parse_sizes,
    metavar="SIZES",
    help="Of a worker's GPUs, as in 24GiB, 24GiB,16GiB or 4x80GiB. Default: compare usual sizes.",
)
@settings.memory_flags
@settings.size_flags
@settings.speculation_flags
@log_flag()
def plan(model: str, memory: tuple[int, ...] | None, **flags: Any) -> None:
    """Print what MODEL would take of each GPU's memory, and how many sequences fit. Needs no GPU.

    If it does not fit --memory, what would fit follows and the exit status is 1.
    """
    memories = memory or ()
    device = "cuda:" + ",".join(map(str, range(len(memories) or 1)))
    chosen = WorkerSettings(find_model(model), device, **flags)
    if chosen.gpu_layers == 0:
        raise GgufleetError("--gpu-layers 0 leaves nothing on a GPU to plan; leave it out")
    file = read_model(chosen.model)
    if pooling_type(file):
        _plan_pooling(file, chosen, memories[0] if memories else None)
        return
    _, vocabulary, loaded, capacity = read_for_serving(chosen, file)
    planner = Planner(Outline(loaded.forward), capacity, chosen.cpu_experts)
    if chosen.context and chosen.kv_tokens:  # a worker refuses these if they disagree, on any GPU
        fit_context(chosen.context, planner.shape.least(), chosen)
    first = first_gpu_layer(planner.outline, chosen.gpu_layers)
    drafter = load_drafter(chosen, file, vocabulary, loaded)
    if not chosen.splits(planner.outline.layers):
        _plan_whole(planner, loaded.forward, drafter, *memories)
    elif memories:
        _plan_split(planner, memories, chosen.gpu_layers)
    else:
        _compare(lambda gpu: planner.fit([gpu], first).layout, planner.shape)


def _plan_whole(
    planner: Planner, forward: Forward, drafter: Drafter | None, memory: int | None = None
) -> None:
    capacity, cpu_experts = planner.capacity, planner.cpu_experts
    budget = Budget.of(Plan(forward, capacity, H100, drafter, cpu_experts))
    drafts_with = "the MTP block" if drafter and drafter.follows else "the draft model"
    _row("weights", budget.weights, note=f"with {drafts_with}" if drafter else "")
    _row("workspace", budget.workspace)
    _row("graphs", budget.graphs)
    _row("driver", CONTEXT_BYTES)
    shape = budget.shape
    if memory is None:
        layout = shape.holding(1)
        blocks = sum(1024 / group.block_tokens for group in layout.groups)
        windowed = ", but windowed layers keep only their window" * any(shape.windows)
        _row("KV cache", int(blocks * shape.block_bytes), note=f"for each 1,024 tokens{windowed}")
        if shape.state_bytes:
            _row("state", shape.state_bytes, note="for each sequence, and for each cached prefix")
        _tell_experts(planner, 0)
        click.echo()
        _compare(lambda gpu: shape.within(planner.allowed(gpu) - budget.fixed), shape)
        return

    gpu = _gpu(0, memory)
    layout = budget.cache(gpu.free, ways_to_split(forward, capacity, gpu, cpu_experts, drafter))
    needs = Needs(CONTEXT_BYTES + budget.fixed, shape.block_bytes, shape.state_bytes)
    _cache_rows([needs], layout, capacity, f"of {size(memory)}")
    _tell_experts(planner, 0)
    click.echo(f"\nThat holds {_holding(layout, capacity)}.")


def _plan_split(planner: Planner, memories: Sequence[int], gpu_layers: int | None) -> None:
    fit = choose_fit(planner, list(starmap(_gpu, enumerate(memories))), gpu_layers)
    stages, shares = len(fit.placement), fit.placement[-len(memories) :]
    budgets = [Budget.of(planner.plan(share.layers, H100, stages)) for share in shares]
    needs = [Needs(CONTEXT_BYTES, 0, 0) + each for each in fit.needs]
    rows: dict[str, list[int | None]] = {
        "weights": [budget.weights for budget in budgets],
        # This counts the rows that wait to cross too.
        "workspace": [
            n.fixed - b.weights - b.graphs for n, b in zip(fit.needs, budgets, strict=True)
        ],
        "graphs": [budget.graphs for budget in budgets],
        "driver": [CONTEXT_BYTES] * len(budgets),
    }
    if first := shares[0].layers.start:
        from ggufleet_kernels.cpu.stage import cpu_needs  # GPUs alone need no LLVM.

        capacity = planner.outline.stage_capacity(planner.capacity, stages)
        needs.insert(0, cpu_needs(planner.outline.part(range(first)), capacity))
        for label, cells in rows.items():
            cells.insert(0, needs[0].fixed if label == "weights" else None)
    _row("", *(share.device for share in fit.placement))
    _row("layers", *(f"{share.layers[0]}-{share.layers[-1]}" for share in fit.placement))
    for label, cells in rows.items():
        _row(label, *cells)
    _cache_rows(needs, fit.layout, planner.capacity, f"of {' + '.join(map(size, memories))}")
    _tell_experts(planner, first)
    click.echo(f"\nThat holds {_holding(fit.layout, planner.capacity)}.")


def _plan_pooling(file: ModelFile, chosen: WorkerSettings, memory: int | None) -> None:
    """An embedder or a reranker has no KV cache, and so takes the same of any GPU."""
    model = load_encoder(file, len(read_vocabulary(file).tokens), chosen.context)
    planned = PoolingPlan(model.forward, pooling_capacity(model, chosen), H100)
    sizes = planned.memory | {"driver": CONTEXT_BYTES}
    for purpose, nbytes in sizes.items():
        _row(purpose, nbytes)
    if memory is not None:
        planned.check_fit(max(memory - CONTEXT_BYTES, 0))
    _row("total", sum(sizes.values()), note=f"for inputs of up to {model.context:,} tokens")


def _gpu(index: int, memory: int) -> GpuRoom:
    return GpuRoom(f"cuda:{index}", max(memory - CONTEXT_BYTES, 0), H100)


def _row(label: str, *cells: int | str | None, note: str = "") -> None:
    texts = (size(cell) if isinstance(cell, int) else cell or "" for cell in cells)
    click.echo(f"{label:<10}{''.join(f'{text:>12}' for text in texts)}  {note}".rstrip())


def _cache_rows(needs: Sequence[Needs], layout: CacheLayout, capacity: Capacity, of: str) -> None:
    tokens = f"{layout.tokens:,} tokens of {capacity.kv_type}"
    _row("KV cache", *(layout.blocks * each.block for each in needs), note=tokens)
    if slots := layout.state_slots:
        _row("state", *(slots * each.slot for each in needs), note=f"{slots:,} slots")
    _row("total", *(each.total(layout) for each in needs), note=of)


def _tell_experts(planner: Planner, first: int) -> None:
    if planner.cpu_experts:
        from ggufleet_kernels.cpu.expert_host import expert_bytes

        inventory = Inventory()
        planner.outline.part(range(first, planner.outline.layers))(inventory)
        taken = size(expert_bytes(inventory.mixtures)) + " more" * bool(first)
        click.echo(f"\nThe experts take {taken} of the host's memory.")


def _compare(cache_on: Callable[[GpuRoom], CacheLayout], shape: CacheShape) -> None:
    layouts = {gib: cache_on(_gpu(0, gib << 30)) for gib in _USUAL_GIB}
    small = [gib for gib, layout in layouts.items() if layout.blocks < shape.least().blocks]
    for gib, layout in layouts.items():
        holding = "too little" if gib in small else _holding(layout, shape.capacity)
        click.echo(f"{gib:>3} GiB holds {holding}")
    if small:
        click.echo(f"\nAdd --memory {small[-1]}GiB, or another size, for the ways to make it fit.")


def _holding(layout: CacheLayout, capacity: Capacity) -> str:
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
