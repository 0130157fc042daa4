"""Split models whose cuts a test chooses."""

from itertools import pairwise

import pytest

from ggufleet.errors import DeviceError
from ggufleet_kernels.cpu.stage import CpuStage
from ggufleet_kernels.devices import allows_peer_copies, find_devices
from ggufleet_kernels.split.pipeline import Pipeline
from ggufleet_kernels.split.placement import Share


def first_gpu():
    try:
        return find_devices("cuda")[0]
    except DeviceError as error:
        pytest.skip(str(error))


def open_stage(kind):
    if kind == "cpu":
        return CpuStage(1)
    index = int(first_gpu().removeprefix("cuda:"))
    from ggufleet_kernels.cuda.stage import CudaStage

    return CudaStage(index, None, allows_peer_copies())


def split(kinds, cuts):
    """A back end with a stage of each kind, "cpu" or "cuda". The later ones begin at `cuts`."""
    if "cuda" in kinds:
        first_gpu()
    stages = [open_stage(kind) for kind in kinds]

    def place(outline, capacity):
        runs = zip(stages, pairwise([0, *cuts, outline.layers]), strict=True)
        return [Share(stage.device, range(*run)) for stage, run in runs]

    return Pipeline(stages, place)
