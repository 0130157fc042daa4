"""What each device of a split model holds, for its metrics."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ggufleet_kernels.backend import Backend
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.split.pipeline import Pipeline


@dataclass(frozen=True)
class Holding:
    device: str  # "cpu" or "cuda:N"
    gpu_uuid: str | None
    memory: Counter[str] = field(default_factory=Counter)  # as Backend.memory has it
    inventory: Inventory = field(default_factory=Inventory)  # of what it computes with


def holdings_of(backend: Backend, forward: Forward) -> list[Holding]:
    """Returns one for each device of a back end that is warmed up, or none if it is not split."""
    stages: list[tuple[Any, Forward]] = [(backend, forward)]
    if isinstance(backend, Pipeline):
        stages = list(zip(backend.stages, backend.parts, strict=True))
    host = getattr(stages[-1][0], "expert_host", None)  # which only a GPU can have
    if len(stages) == 1 and not host:
        return []

    holdings = {stage.device: Holding(stage.device, stage.gpu_uuid) for stage, _ in stages}
    for stage, part in stages:
        holdings[stage.device].memory.update(stage.memory())
        part(holdings[stage.device].inventory)
    if host:
        cpu = holdings.setdefault("cpu", Holding("cpu", None))
        cpu.memory.update(host.memory())
        for each in holdings.values():
            if each is not cpu:
                _move_experts(each.inventory, cpu.inventory)
    return list(holdings.values())


def _move_experts(source: Inventory, target: Inventory) -> None:
    routed = {matrix for experts in source.mixtures for matrix in experts.routed}
    target.mixtures += source.mixtures
    target.matrices += routed
    source.mixtures = []
    source.matrices = [matrix for matrix in source.matrices if matrix not in routed]
