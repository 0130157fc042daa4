"""Compiles kernels with NVRTC, which needs no GPU, and keeps the results on disk."""

import functools
import hashlib
import logging
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from cuda.bindings import nvrtc

from ggufleet.errors import DeviceError
from ggufleet_kernels.code_cache import cached
from ggufleet_kernels.cuda.program import Kernel

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "src"

# Left to choose where a * b + c is fused, the compiler could round two variants differently.
_FLAGS = "-std=c++20", "-default-device", "--fmad=false"


def compile_all(kernels: Iterable[Kernel], arch: str) -> dict[Kernel, bytes]:
    """Each kernel's cubin, from the cache or else compiled, on all cores."""
    unique = list(set(kernels))
    with _keeping_signals(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(unique, pool.map(lambda k: _cached(k, arch), unique), strict=True))


def compile_kernel(kernel: Kernel, arch: str, *flags: str) -> tuple[bytes, str]:
    """The cubin, or for a virtual `arch` the PTX, and the compiler's messages."""
    name = f"{kernel.name}.cu"
    options = [*_FLAGS, *flags, f"-arch={arch}", f"-I{SOURCES}"]
    options += [f"-D{macro}={value}" for macro, value in kernel.defines]
    _, program = nvrtc.nvrtcCreateProgram((SOURCES / name).read_bytes(), name.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        raw = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw)
        messages = raw.decode(errors="replace").strip("\0\n ")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log.debug("nvrtc %s\n%s", " ".join(options), messages)
            first = next((line for line in messages.splitlines() if "error" in line), status.name)
            raise DeviceError(f"{name} does not compile for {arch}: {first}")
        size_of, read = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
        if arch.startswith("compute_"):
            size_of, read = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
        code = bytearray(size_of(program)[1])
        read(program, code)
        return bytes(code), messages
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def compiler_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:  # the bindings are there, but not the library
        raise DeviceError("NVRTC is missing; install ggufleet with its cuda extra") from None
    return f"{major}.{minor}"


@contextmanager
def _keeping_signals() -> Iterator[None]:
    """NVRTC borrows these signals, and gives them back set to interrupt no wait."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


def _cached(kernel: Kernel, arch: str) -> bytes:
    key = repr((kernel, arch, _FLAGS, compiler_version(), _sources()))
    return cached(kernel.name, key, lambda: compile_kernel(kernel, arch)[0])


@functools.cache
def _sources() -> str:
    return hashlib.sha256(b"".join(p.read_bytes() for p in sorted(SOURCES.iterdir()))).hexdigest()
