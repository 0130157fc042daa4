"""Finds devices and opens a back end on one. Neither back end is imported until it is needed."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import Backend
from ggufleet_kernels.pooling_backend import PoolingBackend

log = logging.getLogger(__name__)

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_DRIVER_FILES = "dev/nvidiactl", "proc/driver/nvidia", "usr/lib/wsl/lib/libcuda.so.1"


def find_devices(choice: str) -> list[str]:
    """What each worker of `choice` runs on: "cpu", "cuda:N", or for a split "cuda:N,M".

    "cuda" is every usable GPU. "auto" is the same, or the CPU when there is none.
    """
    _check_choice(choice)
    if choice == "cpu":
        return ["cpu"]
    try:
        gpus = _usable_gpus()
    except DeviceError as error:
        if choice != "auto":
            raise DeviceError(f"cannot use {choice}: {error}; or pass --device cpu") from None
        if has_nvidia_gpu() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            log.warning(
                "using the CPU: this machine's NVIDIA GPU cannot be used, so answers will be far "
                "slower: %s. `ggufleet doctor` checks the fix, and --device cpu silences this",
                error,
            )
        else:
            log.info("using the CPU: %s", error)
        return ["cpu"]
    if choice in ("auto", "cuda"):
        return gpus
    device = "cuda:" + ",".join(str(int(index)) for index in re.findall(r"[0-9]+", choice))
    for named in stage_devices(device):
        if named not in gpus:
            raise DeviceError(f"there is no usable {named}; choose from {', '.join(gpus)}")
    return [device]


def first_device(choice: str, gpu_layers: int | None) -> str:
    """What a lone worker of `choice` runs on, as `find_devices` names it."""
    _check_choice(choice)
    return "cpu" if gpu_layers == 0 else find_devices(choice)[0]


def stage_devices(device: str) -> list[str]:
    """The "cpu" or "cuda:N" of each stage that one of `find_devices` names."""
    return [f"cuda:{index}" for index in re.findall(r"[0-9]+", device)] or [device]


def allows_peer_copies() -> bool:
    """Whether a split's GPUs may write to each other's memory. Some boards only claim they can."""
    choice = os.environ.get("GGUFLEET_PEER_COPIES") or "auto"
    if choice not in ("auto", "off"):
        raise DeviceError(f"GGUFLEET_PEER_COPIES is {choice!r}; use auto or off")
    return choice == "auto"


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """Whether the hardware is there, which can be told with no driver and no Python package."""
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return any(os.path.exists(root / name) for name in _DRIVER_FILES)


def open_backend(
    choice: str,
    threads: int | None = None,
    gpu_layers: int | None = None,
    cpu_experts: bool = False,
) -> Backend:
    """A back end on the first device that `choice` stands for. `threads` is for a CPU.

    With `gpu_layers`, which is fewer than the model has, the other layers run on the CPU.
    """
    device = first_device(choice, gpu_layers)
    if device == "cpu":
        from ggufleet_kernels.cpu.backend import CpuBackend

        return CpuBackend(threads)
    experts, peer_copies = None, allows_peer_copies()
    if cpu_experts:
        from ggufleet_kernels.cpu.expert_host import ExpertHost

        experts = ExpertHost(threads)
    indices = [int(each.removeprefix("cuda:")) for each in stage_devices(device)]
    if len(indices) > 1 or gpu_layers:
        from ggufleet_kernels.split.opening import open_pipeline

        return open_pipeline(indices, threads, gpu_layers, experts, peer_copies)
    from ggufleet_kernels.cuda.backend import CudaBackend

    return CudaBackend(indices[0], experts)


def open_pooling_backend(choice: str, threads: int | None = None) -> PoolingBackend:
    """The same, for an embedding or reranking model. It is never split, and takes the first GPU."""
    device = stage_devices(find_devices(choice)[0])[0]
    if device == "cpu":
        from ggufleet_kernels.cpu.pooling_backend import CpuPoolingBackend

        return CpuPoolingBackend(threads)
    from ggufleet_kernels.cuda.pooling_backend import CudaPoolingBackend

    return CudaPoolingBackend(int(device.removeprefix("cuda:")))


def examine_gpus() -> Iterator[tuple[str, str]]:
    """(subject, finding) pairs, up to a DeviceError that says how to fix the first thing wrong."""
    with _importing_cuda():
        from ggufleet_kernels.cuda.doctor import examine
    return examine()


def _check_choice(choice: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,9}( *, *(cuda:)?[0-9]{1,9})*)?", choice):
        raise DeviceError(
            f"unknown device {choice!r}; use auto, cpu, cuda, cuda:N, or cuda:N,M to split the "
            "model"
            + "; --gpu-layers leaves layers on the CPU"
            * ("," in choice and "cpu" in choice)
        )


def _usable_gpus() -> list[str]:
    with _importing_cuda():
        from ggufleet_kernels.cuda.gpu import usable_gpus
    return [f"cuda:{index}" for index in usable_gpus()]


@contextmanager
def _importing_cuda() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise DeviceError(
            f"the Python package {error.name} is missing; install ggufleet with its cuda extra"
        ) from None
    except ImportError as error:  # PyCUDA is there, but a library that it links to is not
        raise DeviceError(
            f"PyCUDA does not load ({error}); install the NVIDIA driver, or in Docker add --gpus"
        ) from None
