"""Groups a machine's GPUs into workers, each with as many as its models need."""

from collections.abc import Callable, Sequence

from ggufleet_kernels.split.choice import first_gpu_layer, useful_cache
from ggufleet_kernels.split.planner import GpuRoom, Planner

_Suffice = Callable[[Sequence[GpuRoom]], bool]


def holds(planner: Planner, gpu_layers: int | None, gpus: Sequence[GpuRoom]) -> bool:
    """One GPU need only run the model. Several must also leave it a useful cache."""
    least = useful_cache(planner.shape) if len(gpus) > 1 else planner.shape.least()
    return planner.fits(gpus, first_gpu_layer(planner.outline, gpu_layers), least)


def group_gpus(
    gpus: Sequence[GpuRoom], suffice: _Suffice, may_split: bool = True
) -> list[list[GpuRoom]]:
    """A GPU that suffices is a group. The rest are grouped in order, since neighbours share links.

    Those left over join the last such group, and else go unused. If no group suffices, all make
    one, whose worker then runs with a small cache or says what would fit. Without `may_split`
    no GPUs are joined, and that worker gets the largest.
    """
    alone = [gpu for gpu in gpus if suffice([gpu])]
    if not may_split:
        return [[gpu] for gpu in alone or [max(gpus, key=lambda gpu: gpu.free)]]
    groups: list[list[GpuRoom]] = []
    waiting: list[GpuRoom] = []
    for gpu in gpus:
        if gpu not in alone:
            waiting.append(gpu)
            if group := _sufficient(waiting, suffice):
                groups.append(group)
                waiting = [each for each in waiting if each not in group]
    for gpu in waiting:
        if groups and suffice([*groups[-1], gpu]):
            groups[-1].append(gpu)
    return [[gpu] for gpu in alone] + groups or [list(gpus)]


def _sufficient(gpus: Sequence[GpuRoom], suffice: _Suffice) -> list[GpuRoom]:
    """Returns a group of these, or none. One that has no room for a layer would spoil it."""
    group = list(gpus)
    while group and not suffice(group):
        group.remove(min(group, key=lambda gpu: gpu.free))
    return group
