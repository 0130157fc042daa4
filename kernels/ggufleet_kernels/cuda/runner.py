"""A plan at work on a GPU: its memory, its graphs, and the host's buffers for each flight."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.sampling import PROPOSAL
from ggufleet.step import Step
from ggufleet_kernels.cuda.attention_tasks import TaskLimits, most_parts
from ggufleet_kernels.cuda.compiler import compile_all
from ggufleet_kernels.cuda.gpu import Gpu, device_errors
from ggufleet_kernels.cuda.identity import gpu_uuid
from ggufleet_kernels.cuda.inputs import StepInputs
from ggufleet_kernels.cuda.layout import TILE, ceil_div, round_up
from ggufleet_kernels.cuda.memory import fixed_memory
from ggufleet_kernels.cuda.plan import Plan, Size
from ggufleet_kernels.cuda.upload import upload_weights
from ggufleet_kernels.processor import Processor
from ggufleet_kernels.weights import Floats

if TYPE_CHECKING:  # a GPU alone needs no LLVM
    from ggufleet_kernels.cpu.expert_host import ExpertHost, ExpertService


class Runner:
    """What CudaBackend and CudaStage share. They turn the driver's errors into DeviceErrors.

    The host prepares and reads the step of one flight while the device uses the others' buffers.
    With `experts`, the routed experts run there. It is closed with this.
    """

    def __init__(self, index: int, experts: "ExpertHost | None", own_context: bool = False) -> None:
        self.expert_host = experts
        self._experts: ExpertService | None = None
        with device_errors("starting"):
            self.gpu = Gpu(index, own_context)
            self._progress = self.gpu.pinned(1, np.uint64)
        self.description = f"cuda:{index} ({self.gpu.name})"
        if experts:
            self.description += f" with experts on {experts.cores.description}"
        host = experts.cores.processor if experts else None
        self.processors = [(0, Processor("cuda", self.gpu.name, host))]
        self.gpu_uuid = gpu_uuid(index)
        self.memory: dict[str, int] = {}  # Nothing is allocated after `allocate`.

    def load(self, plan: Plan, layout: CacheLayout) -> None:
        self._plan, self._layout, storage = plan, layout, plan.storage
        self.gpu.load(compile_all(plan.kernels(), self.gpu.target.arch))
        if self.expert_host and (mailbox := storage.mailbox):
            memory = self.gpu.pinned(mailbox.dtype.itemsize, np.uint8)
            storage.mailbox_memory.address = memory.ctypes.data
            fraction = storage.capacity.memory_fraction
            self._experts = self.expert_host.serve(mailbox, memory, fraction)

    def upload(self) -> None:
        upload_weights(self.gpu, self._plan.storage.buffers("weights"))
        if self._experts:
            self._experts.upload()

    def allocate(self) -> None:
        gpu, storage, layout = self.gpu, self._plan.storage, self._layout
        caches, flights = storage.cache_shape.nbytes(layout), storage.capacity.flights
        for buffer in storage.buffers("workspace"):
            buffer.address = gpu.allocate(buffer.nbytes, buffer.name, zeroed=True)
        self.kv_cache = gpu.allocate(caches["kv_cache"], "KV cache")
        storage.place_caches(self.kv_cache, layout)
        if states := storage.buffers("recurrent_state"):
            for buffer in states:
                buffer.nbytes *= layout.state_slots
            gpu.allocate_together(states, "recurrent state")
        inputs = gpu.pinned(flights * storage.step.nbytes, np.uint8)
        self._inputs = inputs.view(np.int32).reshape(flights, -1)
        # This is not pinned, so the driver has read it when `write` returns.
        self._pass_inputs = np.empty(self._inputs.shape[1], np.int32)
        proposals = gpu.pinned(storage.proposals.nbytes, np.uint8)
        self.proposals: NDArray[np.void] = proposals.view(PROPOSAL).reshape(flights, -1)
        self.done = [gpu.event() for _ in range(flights)]
        storage.proposals.address = self.proposals.ctypes.data
        storage.progress.address = self._progress.ctypes.data
        fixed = fixed_memory(storage, ())
        self.memory = {"weights": fixed["weights"], **caches, "workspace": fixed["workspace"]}

    def capture(self) -> None:
        """Makes the graphs, from the addresses that the buffers have now."""
        gpu, plan = self.gpu, self._plan
        self._graphs = {size: gpu.capture(each) for size, each in plan.launches.items()}
        self._draft_graphs = {size: gpu.capture(each) for size, each in plan.draft_launches.items()}

    def copy_in(self, step: Step, flight: int) -> Size:
        size, first = Size.of(step), flight * self.proposals.shape[1]
        inputs = self._lay_out(step, self._plan.task_limits[size])
        self._write(inputs, self._inputs[flight], first, step.first_guess)
        return size

    def replay(self, size: Size, rows: int) -> None:
        """Runs the step that was last copied in."""
        if self._experts:  # first, since under a debugger a launch waits for its end
            self._experts.start(rows)
        self.gpu.replay(self._graphs[size])

    def queue_pass(self, step: Step, flight: int, first_guess: int) -> None:
        """Copies in a pass of the drafter, and runs it."""
        size = Size.holding(len(step.tokens), True) if self._plan.follows else Size.of(step)
        inputs = self._lay_out(step, self._plan.draft_task_limits[size])
        self._run_pass(inputs, size, flight, first_guess)

    def lay_out_passes(self, step: Step, rows: int) -> StepInputs:
        """For passes of an MTP block that each take `only` up to so many of the step's rows."""
        limits = self._plan.draft_task_limits[Size.holding(rows, True)]
        waves = ceil_div(len(step.tokens), rows)  # Each pass has the GPU to itself.
        return self._lay_out(
            step, {w: TaskLimits(1, waves * own.fill) for w, own in limits.items()}
        )

    def queue_rows(self, inputs: StepInputs, flight: int, first_guess: int) -> None:
        """Runs one of those."""
        self._run_pass(inputs, Size.holding(len(inputs.tokens), True), flight, first_guess)

    def wait(self, flight: int) -> None:
        """Waits for the oldest step, whose event in `done` has been recorded."""
        if self._experts:  # sleeps, where the driver's wait would take a core from them
            self._experts.finish(self.done[flight].query)
        self.done[flight].synchronize()

    def read(self, flight: int, count: int) -> NDArray[np.void]:
        """A copy of a flight's first proposals. NumPy's own would go field by field, and slowly."""
        return np.frombuffer(bytearray(self.proposals[flight, :count].tobytes()), PROPOSAL)

    def progress(self) -> object:
        return int(self._progress[0]) + (self._experts.progress() if self._experts else 0)

    def logits(self, samples: int) -> Floats:
        value = self._plan.logits
        logits = np.empty((samples, round_up(value.columns, TILE)), np.float32)
        self.gpu.read(value.buffer.address, logits)
        return logits[:, : value.columns]

    def close(self) -> None:
        if self.expert_host:  # first, since the GPU may be waiting for it
            self.expert_host.close()
        self.gpu.close()
        self.memory, self._experts = {}, None

    def _lay_out(self, step: Step, limits: Mapping[int | None, TaskLimits]) -> StepInputs:
        parts = most_parts(self._plan.storage.capacity)
        return StepInputs.of(step, limits, parts, with_lanes=self._plan.follows)

    def _run_pass(self, inputs: StepInputs, size: Size, flight: int, first_guess: int) -> None:
        first = flight * self.proposals.shape[1] + first_guess
        self._write(inputs, self._pass_inputs, first, first_guess)
        self.gpu.replay(self._draft_graphs[size])

    def _write(
        self, inputs: StepInputs, staging: NDArray[np.int32], first_proposal: int, first_guess: int
    ) -> None:
        words = inputs.pack(staging, first_proposal, first_guess)
        self.gpu.write(self._plan.storage.step.address, staging[:words])
