"""Each device's memory and, through NVML, a GPU's other readings. None waits for a step."""

import logging
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import Backend
from ggufleet_kernels.pooling_backend import PoolingBackend
from ggufleet_kernels.split.holdings import Holding

if TYPE_CHECKING:
    from ggufleet_kernels.cuda.nvml import NvmlGpu

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 5.0


class DeviceSensors:
    """`gpu` is None on a CPU, and without NVML."""

    def __init__(self, own: Mapping[str, int], gpu_uuid: str | None) -> None:
        self._own = dict(own)
        self.gpu = _find(gpu_uuid) if gpu_uuid else None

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


class Sensors:
    """Any thread may read them. `holdings` are the back end's, if it is split."""

    def __init__(self, backend: Backend | PoolingBackend, holdings: Sequence[Holding] = ()) -> None:
        self.devices = {
            each.device: DeviceSensors(each.memory, each.gpu_uuid) for each in holdings
        } or {"": DeviceSensors(backend.memory(), backend.gpu_uuid)}
        """By name, which is empty unless the model is split."""
        self._closed = threading.Event()
        self.recent_memory = self._memory()
        """Of all devices. A few seconds old at most, for those who cannot wait for the driver."""
        if any(each.gpu for each in self.devices.values()):
            threading.Thread(target=self._refresh, name="sensors", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _refresh(self) -> None:
        while not self._closed.wait(_REFRESH_SECONDS):
            self.recent_memory = self._memory()

    def _memory(self) -> dict[str, int]:
        total = Counter[str]()
        for each in self.devices.values():
            total.update(each.memory())
        return dict(total)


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
