"""Places a model as its flags ask, or refuses it with the flags that would fit. Needs no GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ggufleet.cache_layout import CacheLayout
from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.memory import size
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.split.parts import Outline
from ggufleet_kernels.split.placement import Placement
from ggufleet_kernels.split.planner import Fit, GpuRoom, Planner

_USEFUL_CONTEXT = 8192
_MOST_GPUS_OFFERED = 16


def choose_placement(
    outline: Outline,
    capacity: Capacity,
    gpus: Sequence[GpuRoom],
    gpu_layers: int | None,
    cpu_experts: bool,
) -> Placement:
    return choose_fit(Planner(outline, capacity, cpu_experts), gpus, gpu_layers).placement


def choose_fit(planner: Planner, gpus: Sequence[GpuRoom], gpu_layers: int | None) -> Fit:
    first, least = first_gpu_layer(planner.outline, gpu_layers), planner.shape.least()
    if len(gpus) > (most := planner.most_gpus(first)):
        raise DeviceError(
            f"{planner.outline.layers - first} layers of this model cannot be divided among "
            f"{len(gpus)} GPUs; name at most {most}" + ", or raise --gpu-layers" * bool(first)
        )
    fit = planner.fit(gpus, first)
    if fit.holds(least):
        return fit
    capacity, cures = planner.capacity, list(_other_placements(planner, gpus, first))
    if tokens := _most_tokens(planner, gpus, first):
        cures.insert(0, f"{'--kv-tokens' if capacity.kv_tokens else '--context'} {tokens}")
    needed = " + ".join(size(needs.total(least)) for needs in fit.needs)
    allowed = " + ".join(size(planner.allowed(gpu)) for gpu in gpus)
    raise DeviceError(
        f"the layers on {', '.join(gpu.device for gpu in gpus)} need {needed}, but {allowed} may "
        f"be used; it would fit with {', or '.join(cures) or 'larger GPUs'}"
    )


def _most_tokens(planner: Planner, gpus: Sequence[GpuRoom], first: int) -> int:
    """Returns the --kv-tokens, or else the --context, that fits where the one asked for does not.

    The layers are divided anew: cuts for a cache that is far too large may overfill a GPU.
    """
    asked = planner.capacity
    if not asked.kv_tokens and asked.least_kv_tokens == 1:
        return 0
    capacity = replace(asked, kv_tokens=None, least_kv_tokens=1)
    layout = Planner(planner.outline, capacity, planner.cpu_experts).fit(gpus, first).layout
    lookahead = asked.kv_tokens or asked.batch_tokens  # --kv-tokens counts every page
    return layout.longest(asked.kv_tokens or asked.context, lookahead)


def first_gpu_layer(outline: Outline, gpu_layers: int | None) -> int:
    """Returns how many layers --gpu-layers leaves on the CPU. As in llama.cpp, 99 may mean all."""
    first = max(outline.layers - gpu_layers, 0) if gpu_layers else 0
    if first and first not in outline.cuts:
        enough = outline.layers - max(cut for cut in (0, *outline.cuts) if cut < first)
        raise DeviceError(
            f"--gpu-layers {gpu_layers} would part layers that share a KV cache; use {enough}"
        )
    return first


def useful_cache(shape: CacheShape) -> CacheLayout:
    """Returns the least cache for which a split is offered, or chosen unasked."""
    capacity = shape.capacity
    if capacity.kv_tokens or capacity.least_kv_tokens > 1:
        return shape.least()
    return shape.holding(min(capacity.context, _USEFUL_CONTEXT))


def ways_to_split(
    forward: Forward,
    capacity: Capacity,
    gpu: GpuRoom,
    cpu_experts: bool,
    drafter: Drafter | None = None,
) -> Iterator[str]:
    """Yields flags with which a model too large for one GPU would fit. It plans only if read."""
    planner = Planner(Outline(forward), capacity, cpu_experts, drafter)
    yield from _other_placements(planner, [gpu], 0)


def _other_placements(planner: Planner, gpus: Sequence[GpuRoom], first: int) -> Iterator[str]:
    """Yields flags with which a model that does not fit these GPUs would, the fastest first."""
    outline, least = planner.outline, useful_cache(planner.shape)
    # A split leaves an MTP block out by itself, but refuses a draft model.
    proviso = " and no --draft-model" if planner.drafter and not planner.drafter.follows else ""
    smallest = min(gpus, key=lambda gpu: gpu.free)
    for count in range(len(gpus) + 1, _MOST_GPUS_OFFERED + 1):
        if planner.fits([*gpus, *[smallest] * (count - len(gpus))], first, least):
            yield f"{count} such GPUs (--device cuda:{','.join(map(str, range(count)))}){proviso}"
            break
    offloading = Planner(outline, planner.capacity, cpu_experts=True, drafter=planner.drafter)
    if offloading.cpu_experts and not planner.cpu_experts and offloading.fits(gpus, first, least):
        yield "--cpu-experts"
    for cut in outline.cuts:
        if cut > first and planner.fits(gpus, cut, least):
            yield f"--gpu-layers {outline.layers - cut}{proviso}"
            break
