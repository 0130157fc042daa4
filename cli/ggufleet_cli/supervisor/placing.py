"""Deals a machine's workers out over its devices, with as many GPUs to each as its model needs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ggufleet_kernels.devices import find_devices, stage_devices
from ggufleet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ggufleet_kernels.split.planner import GpuRoom

log = logging.getLogger(__name__)


def place_workers(
    models: Sequence[WorkerSettings],
    claims: Mapping[Path, float] | None = None,
    count: int | None = None,
) -> list[WorkerSettings]:
    """Returns `count` workers for each model, by default one on each device or group of GPUs.

    All the models name the same device. `claims` are LocalFleet's.
    """
    claims = claims or {}
    devices = find_devices(models[0].device)  # This asks the driver, but makes no context.
    if any(each.gpu_layers == 0 for each in models):
        devices = ["cpu"]
    elif len(devices) > 1:
        from ggufleet_kernels.cuda.survey import survey_gpu

        devices = group_devices(models, claims, list(map(survey_gpu, devices)))
    workers = []
    for common in models:
        pools = claims.get(common.model) == 0  # Such a model is small, and is never split.
        own = [stage_devices(device)[0] for device in devices] if pools else devices
        workers += [replace(common, device=own[i % len(own)]) for i in range(count or len(own))]
    return workers


def group_devices(
    models: Sequence[WorkerSettings], claims: Mapping[Path, float], gpus: Sequence["GpuRoom"]
) -> list[str]:
    """Returns a `--device` for each group of GPUs in which every model fits its share."""
    from ggufleet.modelfile import read_model
    from ggufleet.modelfile.pooling import pooling_type
    from ggufleet_kernels.split.groups import group_gpus, holds
    from ggufleet_kernels.split.parts import Outline
    from ggufleet_kernels.split.planner import Planner
    from ggufleet_worker.engine.startup import read_for_serving
    from ggufleet_worker.speculation.setup import load_drafter

    planners: list[tuple[Planner, int | None]] = []
    may_split = True
    for each in models:
        if not pooling_type(file := read_model(each.model)):  # Those are never split.
            _, vocabulary, model, capacity = read_for_serving(each, file)
            drafter = load_drafter(each, file, vocabulary, model)
            share = claims.get(each.model, 1) / sum(claims.get(m.model, 1) for m in models)
            capacity = replace(capacity, memory_fraction=capacity.memory_fraction * share)
            planner = Planner(Outline(model.forward), capacity, each.cpu_experts, drafter)
            planners.append((planner, each.gpu_layers))
            may_split &= not each.needs_one_device
    groups = group_gpus(gpus, lambda gpus: all(holds(*each, gpus) for each in planners), may_split)

    indices = [[gpu.device.removeprefix("cuda:") for gpu in group] for group in groups]
    devices = [f"cuda:{','.join(each)}" for each in indices]
    if splits := [device for device in devices if "," in device]:
        log.info("one GPU is too small, so each of these is one worker's: %s", " and ".join(splits))
    if unused := [gpu.device for gpu in gpus if not any(gpu in group for group in groups)]:
        log.warning("leaving %s unused: too little memory is free there", " and ".join(unused))
    return devices
