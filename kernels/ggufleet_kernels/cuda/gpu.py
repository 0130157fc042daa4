"""One GPU: its context, stream, memory, modules and graphs. The thread that opens it owns it."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import pycuda.driver as drv
from cuda.bindings import driver as cu
from numpy.typing import DTypeLike, NDArray

from ggufleet.errors import DeviceError
from ggufleet_kernels.cuda.compiler import compiler_version
from ggufleet_kernels.cuda.layout import round_up
from ggufleet_kernels.cuda.program import A100, RTX_4090, Buffer, Kernel, Launch, Target
from ggufleet_kernels.host_memory import available_memory
from ggufleet_kernels.split.stage import Peer

log = logging.getLogger(__name__)

_OLDEST = 8, 0
_OLDEST_DRIVER = 12020  # Driver 535.
_FIRST_DRIVER_WITH_EDGE_DATA = 12030  # Driver 545.
_CONSUMER_SHARED = 100 * 1024  # of which a block can have 99
# The driver compiles their PTX for the GPU at hand, which must have as much shared memory.
_IMITATED = {
    "ampere": replace(A100, arch="compute_80"),
    "ada": replace(RTX_4090, arch="compute_89"),
}


def driver_version() -> str:
    """The CUDA release that the driver supports, or a DeviceError if it will not do."""
    number = drv.get_driver_version()
    version = f"{number // 1000}.{number % 1000 // 10}"
    if number < _OLDEST_DRIVER:
        raise DeviceError(f"the NVIDIA driver supports CUDA {version}; update it to 535 or later")
    if (needed := int(compiler_version().partition(".")[0])) > number // 1000:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version}, but NVRTC is for CUDA {needed}; "
            "update the driver, or install ggufleet with its cuda12 extra in a new environment"
        )
    return version


def usable_gpus() -> list[int]:
    """The GPUs that our kernels run on, or a DeviceError that says why there are none."""
    try:
        drv.init()
    except drv.Error as error:
        raise DeviceError(f"the NVIDIA driver finds no GPU ({error}); check nvidia-smi") from None
    driver_version()
    devices = [drv.Device(index) for index in range(drv.Device.count())]
    usable = [i for i, device in enumerate(devices) if device.compute_capability() >= _OLDEST]
    if not usable:
        found = ", ".join(device.name() for device in devices) or "none"
        raise DeviceError(
            f"a GPU of compute capability 8.0 or later is needed, and there is {found}"
        )
    return usable


@contextmanager
def device_errors(doing: str, device: str = "the GPU") -> Iterator[None]:
    try:
        yield
    except drv.Error as error:
        raise DeviceError(f"{device} failed while {doing}: {error}") from error


class Gpu:
    """Its context is current until `leave`. That is the GPU's primary one, unless it is its own."""

    def __init__(self, index: int, own_context: bool = False) -> None:
        drv.init()
        self._index, device = index, drv.Device(index)
        self.name: str = device.name()
        self.target = _target(device)
        self._shares_host_memory = bool(device.integrated)
        if own_context:
            self._context = device.make_context()
        else:
            self._context = device.retain_primary_context()
            self.enter()
        self.stream = drv.Stream()
        self._functions: dict[Kernel, Any] = {}
        self._allocations: dict[int, tuple[Any, str]] = {}
        self._graphs: list[Any] = []

    def enter(self) -> None:
        """Makes its context the calling thread's. Every other method needs that."""
        self._context.push()

    def leave(self) -> None:
        self._context.pop()

    @property
    def peer(self) -> Peer:
        return Peer(self._index, self._context.handle)

    def takes_peer_copies(self, sender: int) -> bool:
        """Whether the driver says that this GPU's memory can be written by that one."""
        if sender == self._index:
            return True
        (possible,) = _checked(cu.cuDeviceCanAccessPeer(sender, self._index))
        return bool(possible)

    def enable_peer_copies(self, receiver: Peer) -> None:
        if receiver.index != self._index:
            _checked(cu.cuCtxEnablePeerAccess(receiver.context, 0))

    def free_and_total(self) -> tuple[int, int]:
        free, total = drv.mem_get_info()
        if self._shares_host_memory:  # the driver counts the page cache as used, the model included
            free = min(available_memory(), total)
        return free, total

    def allocate(self, nbytes: int, purpose: str, *, zeroed: bool = False) -> int:
        try:
            allocation = drv.mem_alloc(nbytes)
        except drv.MemoryError:
            raise DeviceError(
                f"the GPU has no room for {nbytes / 2**20:,.0f} MiB of {purpose}: "
                f"{self.free_and_total()[0] / 2**20:,.0f} MiB are free; lower --memory-fraction"
            ) from None
        what = f"{nbytes:,} bytes of {purpose}"
        log.debug("allocated %s", what)
        self._allocations[int(allocation)] = allocation, what
        if zeroed:
            drv.memset_d8_async(allocation, 0, nbytes, self.stream)
        return int(allocation)

    def allocate_together(self, buffers: Sequence[Buffer], purpose: str) -> None:
        """As one allocation, because the driver would round each of many up to 2 MiB."""
        *offsets, end = accumulate((round_up(buffer.nbytes, 256) for buffer in buffers), initial=0)
        start = self.allocate(end, purpose)
        for buffer, offset in zip(buffers, offsets, strict=True):
            buffer.address = start + offset

    def release(self, address: int) -> None:
        allocation, what = self._allocations.pop(address)
        allocation.free()
        log.debug("released %s", what)

    def pinned(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """Host memory that every GPU reaches at the same address."""
        flags = drv.host_alloc_flags.DEVICEMAP | drv.host_alloc_flags.PORTABLE
        array: NDArray[Any] = drv.pagelocked_empty(count, dtype, mem_flags=flags)
        return array

    def write(self, address: int, array: NDArray[Any]) -> None:
        """In the stream's order. A pinned array must stay as it is until then."""
        drv.memcpy_htod_async(address, array, self.stream)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """In the stream's order. Either end may be pinned memory, or another context's."""
        _checked(cu.cuMemcpyAsync(to, source, nbytes, self.stream.handle))

    def read(self, address: int, array: NDArray[Any]) -> None:
        self.stream.synchronize()
        if array.size:
            drv.memcpy_dtoh(array, address)

    def event(self) -> Any:
        return drv.Event(drv.event_flags.DISABLE_TIMING)

    def load(self, cubins: Mapping[Kernel, bytes]) -> None:
        for kernel, cubin in cubins.items():
            function = drv.module_from_buffer(cubin).get_function(kernel.name)
            room = self.target.shared_per_block - function.shared_size_bytes
            function.set_attribute(drv.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, room)
            # Kernels overlap only if they divide a multiprocessor's L1 and shared memory alike.
            function.set_attribute(drv.function_attribute.PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
            self._functions[kernel] = function

    def call(
        self,
        kernel: Kernel,
        grid: tuple[int, int, int],
        threads: int,
        arguments: Sequence[int],
        shared_bytes: int = 0,
    ) -> None:
        """Launch with 64-bit arguments."""
        function = self._functions[kernel].prepare("P" * len(arguments))
        function.prepared_async_call(
            grid, (threads, 1, 1), self.stream, *arguments, shared_size=shared_bytes
        )

    def run(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            addresses = [buffer.address if buffer else 0 for buffer in launch.arguments]
            self.call(launch.kernel, launch.grid, launch.threads, addresses, launch.shared_bytes)

    def capture(self, launches: Sequence[Launch]) -> Any:
        """A graph of `launches`, for `replay`. PyCUDA wraps no graphs, so NVIDIA's bindings do."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked(cu.cuStreamBeginCapture(self.stream.handle, mode))
        try:
            self.run(launches)
        finally:
            ended = cu.cuStreamEndCapture(self.stream.handle)
        (graph,) = _checked(ended)
        has_edge_data = drv.get_driver_version() >= _FIRST_DRIVER_WITH_EDGE_DATA
        if self.target.overlaps_kernels and has_edge_data and len(launches) > 1:
            _overlap(graph, len(launches) - 1)
        (executable,) = _checked(cu.cuGraphInstantiate(graph, 0))
        self._graphs.append(executable)
        _checked(cu.cuGraphDestroy(graph))
        _checked(cu.cuGraphUpload(executable, self.stream.handle))
        return executable

    def replay(self, graph: Any) -> None:
        _checked(cu.cuGraphLaunch(graph, self.stream.handle))

    def close(self) -> None:
        try:
            self.stream.synchronize()
            for graph in self._graphs:
                cu.cuGraphExecDestroy(graph)
            for address in list(self._allocations):
                self.release(address)
            self._functions.clear()
        except drv.Error as error:  # after a fault every call fails, and exiting frees it all
            log.debug("could not release the GPU: %s", error)
        finally:
            self.leave()


def target_and_total(index: int) -> tuple[Target, int]:
    """Of a GPU on which this process has no context, and makes none."""
    device = drv.Device(index)
    return _target(device), device.total_memory()


def _target(device: Any) -> Target:
    """GGUFLEET_CUDA_KERNELS can make a GPU run as a lesser one would."""
    choice = os.environ.get("GGUFLEET_CUDA_KERNELS") or "auto"
    if choice in _IMITATED:
        return _IMITATED[choice]
    if choice not in ("auto", "portable"):
        choices = ", ".join(["auto", "portable", *_IMITATED])
        raise DeviceError(f"GGUFLEET_CUDA_KERNELS is {choice!r}; use one of {choices}")
    major, minor = device.compute_capability()
    hopper = major == 9 and choice == "auto"
    shared = device.max_shared_memory_per_multiprocessor
    if choice == "portable":
        shared = min(shared, _CONSUMER_SHARED)
    return Target(
        arch=f"sm_{major}{minor}{'a' if hopper else ''}",
        multiprocessors=device.multiprocessor_count,
        shared_per_block=min(device.max_shared_memory_per_block_optin, shared - 1024),
        shared_per_multiprocessor=shared,
        hopper=hopper,
    )


def _overlap(graph: Any, edges: int) -> None:
    """Lets each kernel start when the one before it says so, rather than when it ends."""
    # The bindings of CUDA 12 keep the plain names for calls that take no edge data.
    get, remove, add = (
        getattr(cu, f"{name}_v2", None) or getattr(cu, name)
        for name in ("cuGraphGetEdges", "cuGraphRemoveDependencies", "cuGraphAddDependencies")
    )
    sources, targets, plain, _ = _checked(get(graph, edges))
    _checked(remove(graph, sources, targets, plain, edges))
    edge = cu.CUgraphEdgeData()
    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    _checked(add(graph, sources, targets, [edge] * edges, edges))


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if int(status):
        raise DeviceError(f"a call to CUDA failed: {status.name}")
    return values
