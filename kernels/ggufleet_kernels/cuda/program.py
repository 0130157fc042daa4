"""A step as plain data: kernels, buffers and launches. Making it needs no GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from ggufleet_kernels.weights import Floats, Matrix

Purpose = Literal["weights", "kv_cache", "recurrent_state", "workspace"]
Define = int | float | str


@dataclass(frozen=True)
class Target:
    """The device's limits, from which every launch is sized."""

    arch: str  # as NVRTC spells it: sm_80, sm_90a, or compute_80 for PTX
    multiprocessors: int
    shared_per_block: int
    shared_per_multiprocessor: int
    hopper: bool  # whether to use wgmma and bulk copies

    @property
    def overlaps_kernels(self) -> bool:
        return int(self.arch.partition("_")[2].removesuffix("a")) >= 90

    def shared_each(self, blocks: int) -> int:
        """The most shared memory that each of `blocks` blocks on one multiprocessor can have."""
        reserved = 1024  # by the driver, for every block
        return min(self.shared_per_block, self.shared_per_multiprocessor // blocks - reserved)


H100 = Target("sm_90a", 132, 227 * 1024, 228 * 1024, hopper=True)
A100 = Target("sm_80", 108, 163 * 1024, 164 * 1024, hopper=False)
RTX_4090 = Target("sm_89", 128, 99 * 1024, 100 * 1024, hopper=False)


@dataclass(frozen=True)
class Kernel:
    """The function `name` of src/`name`.cu, compiled with these macros."""

    name: str
    defines: tuple[tuple[str, str], ...]

    @staticmethod
    @lru_cache(maxsize=1024, typed=True)  # Every layer asks again, and 1 is not spelt as 1.0 is.
    def of(name: str, **defines: Define) -> "Kernel":
        return Kernel(name, tuple(sorted((key, _literal(value)) for key, value in defines.items())))


PROBE = Kernel("probe", ())


@dataclass(eq=False)
class Buffer:
    """Device memory. It starts as its `source`, or as zeros. Caches start as they are found."""

    name: str
    purpose: Purpose
    nbytes: int
    source: Matrix | Floats | Callable[[], Floats] | None = None
    address: int = 0  # once allocated


@dataclass(frozen=True)
class Within:
    """An argument that points into a buffer, so that each layer need not have its own kernel."""

    buffer: Buffer
    offset: int

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset


Argument = Buffer | Within | None


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Shapes and scales are compiled in, so every argument is a pointer."""

    label: str
    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0


def _literal(value: Define) -> str:
    if isinstance(value, str):
        return value
    return str(int(value)) if isinstance(value, int) else f"{float(np.float32(value)).hex()}f"
