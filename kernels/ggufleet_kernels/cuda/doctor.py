"""Checks, one after another, everything that the CUDA back end needs."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from ggufleet.errors import DeviceError
from ggufleet_kernels.code_cache import cache_folder
from ggufleet_kernels.cuda.compiler import compile_kernel, compiler_version
from ggufleet_kernels.cuda.gpu import Gpu, device_errors, driver_version, usable_gpus
from ggufleet_kernels.cuda.memory import size
from ggufleet_kernels.cuda.program import PROBE


def examine() -> Iterator[tuple[str, str]]:
    """(subject, finding) pairs, up to a DeviceError that says how to fix the first thing wrong."""
    yield "driver", f"CUDA {driver_version()}"
    yield "compiler", f"NVRTC {compiler_version()}, caching in {cache_folder()}"
    for index in usable_gpus():
        with device_errors("running a test kernel"), closing(Gpu(index)) as gpu:
            target, (free, total) = gpu.target, gpu.free_and_total()
            yield f"cuda:{index}", f"{gpu.name}, {target.arch}, {size(free)} free of {size(total)}"
            shared = f"{target.shared_per_block // 1024} KiB of shared memory a block"
            yield "limits", f"{target.multiprocessors} multiprocessors, {shared}"
            _probe(gpu)
            yield "kernels", f"{'Hopper' if target.hopper else 'portable'}; a test kernel ran"


def _probe(gpu: Gpu) -> None:
    results = np.zeros(128, np.float32)
    address = gpu.allocate(results.nbytes, "test results", zeroed=True)
    gpu.load({PROBE: compile_kernel(PROBE, gpu.target.arch)[0]})
    gpu.call(PROBE, (1, 1, 1), 32, [address])
    gpu.read(address, results)
    if (results != 96).any():
        raise DeviceError(
            f"{gpu.name} gave wrong results; look for hardware faults with nvidia-smi"
        )
