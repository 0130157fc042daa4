"""Pooling models on machines with no GPU."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cpu.cores import Cores
from ggufleet_kernels.cpu.inputs import PASS_ROWS
from ggufleet_kernels.cpu.packing import pack_all
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.pooling_recorder import PoolingRecorder
from ggufleet_kernels.cpu.program import Program
from ggufleet_kernels.cpu.storage import Storage
from ggufleet_kernels.host_memory import available_memory
from ggufleet_kernels.pooling_backend import PackedStep
from ggufleet_kernels.pooling_ops import PoolingForward, list_matrices
from ggufleet_kernels.weights import Floats


class CpuPoolingBackend:
    """Takes the arguments of CpuBackend, and likewise computes a step when it is collected."""

    gpu_uuid = None

    def __init__(self, threads: int | None = None, instructions: str | None = None) -> None:
        self._cores = cores = Cores.choose(threads, instructions)
        self.description, self.processors = cores.description, [(0, cores.processor)]
        self._pool = Pool(cores.threads, cores.instructions)
        self._storage = Storage()
        self._pending: deque[PackedStep] = deque()

    def compile(self, forward: PoolingForward, capacity: Capacity) -> None:
        self._storage.reserve_weights(list_matrices(forward))
        self._recorder = PoolingRecorder(self._storage, max(PASS_ROWS, capacity.context))
        forward(self._recorder)
        needed = sum(self._storage.sizes.values())
        if needed > (allowed := int(available_memory() * capacity.memory_fraction)):
            raise DeviceError(
                f"the model needs {needed >> 20} MiB, but {allowed >> 20} MiB may be used; lower "
                "--context, raise --memory-fraction, free some memory or choose a smaller file"
            )
        self._layers = Program(self._recorder.layers.phases, self._cores.instructions)

    def upload(self) -> None:
        pack_all(self._storage.weights, self._cores.threads)

    def warm_up(self) -> None:
        self.submit(PackedStep.warm_up())
        self.collect()

    def submit(self, step: PackedStep) -> None:
        self._pending.append(step)

    def collect(self) -> Floats:
        results = []
        for each in _passes(self._pending.popleft()):
            self._recorder.describe(each)
            self._pool.run(self._layers, len(each.tokens))
            results.append(self._recorder.results(each))
        return np.concatenate(results)

    def progress(self) -> object:
        return self._pool.progress()

    def memory(self) -> dict[str, int]:
        return {purpose: self._storage.sizes[purpose] for purpose in ("weights", "workspace")}

    def close(self) -> None:
        self._pool.close()
        self._storage = Storage()
        for name in ("_recorder", "_layers"):
            vars(self).pop(name, None)


def _passes(step: PackedStep) -> Iterator[PackedStep]:
    """Cuts a step into runs of inputs within PASS_ROWS, and longer inputs that each go alone."""
    bounds, first = step.bounds, 0
    while first < len(step.lengths):
        end = max(first + 1, int(bounds.searchsorted(bounds[first] + PASS_ROWS, "right")) - 1)
        tokens = step.tokens[bounds[first] : bounds[end]]
        yield PackedStep(tokens, step.lengths[first:end], step.first_segment_lengths[first:end])
        first = end
