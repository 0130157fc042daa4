"""Chooses the layers of each device from its memory. Needs no device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.program import Target
from ggufleet_kernels.split.parts import Outline
from ggufleet_kernels.split.placement import Placement, Share


@dataclass(frozen=True)
class GpuRoom:
    """What one stage may have of a GPU."""

    device: str
    free: int  # bytes
    target: Target


def choose_placement(
    outline: Outline,
    capacity: Capacity,
    gpus: Sequence[GpuRoom],
    gpu_layers: int | None,
    cpu_experts: bool,
) -> Placement:
    """Gives the GPUs the last `gpu_layers` layers, or all, in proportion to their free memory."""
    first = 0 if gpu_layers is None else outline.layers - gpu_layers
    if first and first not in outline.cuts:
        raise DeviceError(
            f"--gpu-layers {gpu_layers} would part layers that share a KV cache; "
            f"use {outline.layers - max(outline.cuts, default=0)} or more"
        )
    cuts = [cut for cut in outline.cuts if cut > first]
    if len(cuts) < len(gpus) - 1:
        raise DeviceError(
            f"these layers can be divided among {len(cuts) + 1} GPUs at most, not {len(gpus)}; "
            "name fewer in --device"
        )
    edges, (*ends, total) = [first], accumulate(gpu.free for gpu in gpus)
    for index, end in enumerate(ends):
        wanted = first + (outline.layers - first) * end / total
        possible = [cut for cut in cuts[: len(cuts) - len(ends) + index + 1] if cut > edges[-1]]
        edges.append(min(possible, key=lambda cut: abs(cut - wanted)))
    runs = pairwise([*edges, outline.layers])
    shares = [Share(g.device, range(*run), cpu_experts) for g, run in zip(gpus, runs, strict=True)]
    return [Share("cpu", range(first)), *shares] if first else shares
