"""What a worker would find on a GPU, for a process that must make no context there itself."""

import logging

from ggufleet.errors import DeviceError
from ggufleet_kernels.cuda.gpu import target_and_total
from ggufleet_kernels.cuda.identity import gpu_uuid
from ggufleet_kernels.cuda.memory import CONTEXT_BYTES
from ggufleet_kernels.split.planner import GpuRoom

log = logging.getLogger(__name__)


def survey_gpu(device: str) -> GpuRoom:
    """`device` is a usable "cuda:N"."""
    index = int(device.removeprefix("cuda:"))
    target, free = target_and_total(index)
    try:
        from ggufleet_kernels.cuda.nvml import NvmlGpu

        if reading := NvmlGpu(gpu_uuid(index) or "").memory():
            *_, free = reading
    except (ImportError, DeviceError) as error:
        log.warning("taking all the memory of %s to be free: %s", device, error)
    return GpuRoom(device, max(free - CONTEXT_BYTES, 0), target)
