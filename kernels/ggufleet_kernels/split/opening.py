"""Opens the stages of a split model on their devices."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.stage import CudaStage
from ggufleet_kernels.split.choice import choose_placement
from ggufleet_kernels.split.parts import Outline
from ggufleet_kernels.split.pipeline import Pipeline
from ggufleet_kernels.split.placement import Placement
from ggufleet_kernels.split.planner import GpuRoom
from ggufleet_kernels.split.stage import Stage

if TYPE_CHECKING:
    from ggufleet_kernels.cpu.expert_host import ExpertHost


def open_pipeline(
    indices: Sequence[int],
    threads: int | None,
    gpu_layers: int | None,
    experts: "ExpertHost | None",
    peer_copies: bool,
) -> Pipeline:
    """A stage on each of these GPUs, after one on the CPU if there are `gpu_layers`."""
    stages: list[Stage] = []
    with ExitStack() as on_failure:
        if gpu_layers is not None:
            from ggufleet_kernels.cpu.stage import CpuStage  # GPUs alone need no LLVM.

            stages.append(CpuStage(threads))
            on_failure.callback(stages[-1].close)
        for index in indices:
            stages.append(CudaStage(index, experts, peer_copies))
            on_failure.callback(stages[-1].close)
        on_failure.pop_all()
    return Pipeline(stages, partial(_place, stages, gpu_layers, bool(experts)))


def _place(
    stages: Sequence[Stage],
    gpu_layers: int | None,
    cpu_experts: bool,
    outline: Outline,
    capacity: Capacity,
) -> Placement:
    devices = [stage.device for stage in stages]
    rooms = [
        GpuRoom(stage.device, stage.free_memory() // devices.count(stage.device), stage.target)
        for stage in stages
        if stage.target
    ]
    return choose_placement(outline, capacity, rooms, gpu_layers, cpu_experts)
