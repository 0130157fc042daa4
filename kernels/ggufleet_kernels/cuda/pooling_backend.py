"""Pooling models on NVIDIA GPUs. A step is one copy to the device and one graph launch."""

from collections import deque
from itertools import cycle

import numpy as np

from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.compiler import compile_all
from ggufleet_kernels.cuda.gpu import Gpu, device_errors
from ggufleet_kernels.cuda.identity import gpu_uuid
from ggufleet_kernels.cuda.pooling_plan import PoolingPlan, graph_rows, pack_inputs
from ggufleet_kernels.cuda.upload import upload_weights
from ggufleet_kernels.pooling_backend import PackedStep
from ggufleet_kernels.pooling_ops import PoolingForward
from ggufleet_kernels.processor import Processor
from ggufleet_kernels.weights import Floats


class CudaPoolingBackend:
    def __init__(self, index: int) -> None:
        with device_errors("starting"):
            self.gpu = Gpu(index)
            self._free_at_start, _ = self.gpu.free_and_total()
        self.description = f"cuda:{index} ({self.gpu.name})"
        self.processors = [(0, Processor("cuda", self.gpu.name))]
        self.gpu_uuid = gpu_uuid(index)
        self._memory: dict[str, int] = {}
        # The host prepares and reads one step in one half while the device uses the other.
        self._halves = cycle((0, 1))
        self._pending: deque[tuple[int, int]] = deque()  # (half of the host buffers, inputs)

    def compile(self, forward: PoolingForward, capacity: Capacity) -> None:
        self.plan = PoolingPlan(forward, capacity, self.gpu.target)
        self.plan.check_fit(self._free_at_start)
        self._memory = {each: self.plan.memory[each] for each in ("weights", "workspace")}
        with device_errors("loading kernels"):
            self.gpu.load(compile_all(self.plan.kernels(), self.gpu.target.arch))

    def upload(self) -> None:
        with device_errors("taking the weights"):
            upload_weights(self.gpu, self.plan.storage.buffers("weights"))

    def warm_up(self) -> None:
        gpu, plan = self.gpu, self.plan
        with device_errors("warming up"):
            for buffer in plan.storage.buffers("workspace"):
                buffer.address = gpu.allocate(buffer.nbytes, buffer.name, zeroed=True)
            self._inputs = gpu.pinned(plan.storage.step.nbytes // 2, np.int32).reshape(2, -1)
            results = gpu.pinned(2 * plan.capacity.sequences * plan.result_width, np.float32)
            self._results: Floats = results.reshape(2, -1, plan.result_width)
            plan.results.address = results.ctypes.data
            self._done = gpu.event(), gpu.event()
            self._graphs = {rows: gpu.capture(each) for rows, each in plan.launches.items()}
        self.submit(PackedStep.warm_up())
        self.collect()

    def submit(self, step: PackedStep) -> None:
        half = next(self._halves)
        words = pack_inputs(step, half * self.plan.capacity.sequences, self._inputs[half])
        with device_errors("starting a step"):
            self.gpu.write(self.plan.storage.step.address, self._inputs[half, :words])
            self.gpu.replay(self._graphs[graph_rows(len(step.tokens))])
            self._done[half].record(self.gpu.stream)
        self._pending.append((half, len(step.lengths)))

    def collect(self) -> Floats:
        half, inputs = self._pending.popleft()
        with device_errors("running a step"):
            self._done[half].synchronize()
        return self._results[half, :inputs].copy()

    def progress(self) -> object:
        return None  # No step is slow enough to need it.

    def memory(self) -> dict[str, int]:
        return self._memory.copy()

    def close(self) -> None:
        self.gpu.close()
        self._memory = {}
