"""A device's memory and, through NVML, a GPU's other readings. None waits for a step."""

import logging
import threading
from typing import TYPE_CHECKING

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import Backend
from ggufleet_kernels.pooling_backend import PoolingBackend

if TYPE_CHECKING:
    from ggufleet_kernels.cuda.nvml import NvmlGpu

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 5.0


class Sensors:
    """Any thread may read them. `gpu` is None on a CPU, and without NVML."""

    def __init__(self, backend: Backend | PoolingBackend) -> None:
        self._own = backend.memory()
        self._closed = threading.Event()
        self.gpu = _find(backend.gpu_uuid) if backend.gpu_uuid else None
        self.recent_memory = self.memory()
        """A few seconds old at most, for those who cannot wait for the driver."""
        if self.gpu:
            threading.Thread(target=self._refresh, name="sensors", daemon=True).start()

    def memory(self) -> dict[str, int]:
        """Bytes by purpose. With NVML they add up to nvidia-smi's total.

        As there, `reserved` is the driver's own, and counts as neither used nor free. `other` is
        what else is used: this process's context and code, and every other process.
        """
        if not (self.gpu and (reading := self.gpu.memory())):
            return self._own.copy()
        used, reserved, free = reading
        other = max(used - sum(self._own.values()), 0)
        return self._own | {"other": other, "reserved": reserved, "free": free}

    def close(self) -> None:
        self._closed.set()

    def _refresh(self) -> None:
        while not self._closed.wait(_REFRESH_SECONDS):
            self.recent_memory = self.memory()


def _find(uuid: str) -> "NvmlGpu | None":
    try:
        from ggufleet_kernels.cuda.nvml import NvmlGpu

        return NvmlGpu(uuid)
    except ImportError:
        problem = "nvidia-ml-py is missing; install ggufleet with its cuda extra"
    except DeviceError as error:
        problem = str(error)
    log.warning("the GPU's free memory, use, power and heat go unreported: %s", problem)
    return None
