"""The back end for NVIDIA GPUs. A step is one copy to the device and one graph launch.

So is each pass of a drafter. The passes are queued before the step, and the host waits for none.
"""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.sampling import PROPOSAL
from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity, warm_up_step
from ggufleet_kernels.cuda.attention_tasks import TaskLimits, most_parts
from ggufleet_kernels.cuda.compiler import compile_all
from ggufleet_kernels.cuda.gpu import Gpu, device_errors
from ggufleet_kernels.cuda.identity import gpu_uuid
from ggufleet_kernels.cuda.inputs import pack_step
from ggufleet_kernels.cuda.layout import TILE, round_up
from ggufleet_kernels.cuda.memory import Budget
from ggufleet_kernels.cuda.plan import Plan, Size
from ggufleet_kernels.cuda.upload import upload_weights
from ggufleet_kernels.draft_passes import NO_DRAFTS, DraftPasses, Lookahead, needs_passes
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.weights import Floats

if TYPE_CHECKING:  # a GPU alone needs no LLVM
    from ggufleet_kernels.cpu.expert_host import ExpertHost, ExpertService


class CudaBackend:
    """With `experts`, the routed experts run there. It is closed with this back end."""

    def __init__(self, index: int, experts: "ExpertHost | None" = None) -> None:
        self._expert_host = experts
        self._experts: ExpertService | None = None
        with device_errors("starting"):
            self.gpu = Gpu(index)
            self._progress = self.gpu.pinned(1, np.uint64)
            self._free_at_start, _ = self.gpu.free_and_total()
        self.description = f"cuda:{index} ({self.gpu.name})"
        self.gpu_uuid = gpu_uuid(index)
        self._memory: dict[str, int] = {}
        self._submitted = 0
        # Each step, with its half of the host buffers and its drafts' places there.
        self._pending: deque[tuple[Step, int, NDArray[np.int32]]] = deque()
        self._lookahead: Lookahead | None = None
        self._samples = 0
        self._drafts = NO_DRAFTS

    def compile(self, forward: Forward, capacity: Capacity, drafter: Drafter | None = None) -> None:
        self._capacity, self._drafter = capacity, drafter
        self.plan = Plan(forward, capacity, self.gpu.target, drafter, bool(self._expert_host))
        self._budget = Budget.of(self.plan)
        self.layout = self._budget.cache(self._free_at_start)
        with device_errors("loading kernels"):
            self.gpu.load(compile_all(self.plan.kernels(), self.gpu.target.arch))
            if self._expert_host and (mailbox := self.plan.storage.mailbox):
                memory = self.gpu.pinned(mailbox.dtype.itemsize, np.uint8)
                self.plan.storage.mailbox_memory.address = memory.ctypes.data
                self._experts = self._expert_host.serve(mailbox, memory, capacity.memory_fraction)

    def upload(self) -> None:
        with device_errors("taking the weights"):
            upload_weights(self.gpu, self.plan.storage.buffers("weights"))
        if self._experts:
            self._experts.upload()

    def warm_up(self) -> CacheLayout:
        gpu, storage = self.gpu, self.plan.storage
        caches = storage.cache_shape.nbytes(self.layout)
        with device_errors("warming up"):
            for buffer in storage.buffers("workspace"):
                buffer.address = gpu.allocate(buffer.nbytes, buffer.name, zeroed=True)
            self.kv_cache = gpu.allocate(caches["kv_cache"], "KV cache")
            storage.place_caches(self.kv_cache, self.layout)
            if states := storage.buffers("recurrent_state"):
                for buffer in states:
                    buffer.nbytes *= self.layout.state_slots
                gpu.allocate_together(states, "recurrent state")
            # The host prepares and reads one step in one half while the device uses the other.
            self._inputs = (
                gpu.pinned(2 * storage.step.nbytes, np.uint8).view(np.int32).reshape(2, -1)
            )
            # This is not pinned, so the driver has read it when `write` returns.
            self._pass_inputs = np.empty(self._inputs.shape[1], np.int32)
            proposals = gpu.pinned(storage.proposals.nbytes, np.uint8)
            self._proposals = proposals.view(PROPOSAL).reshape(2, -1)
            self._done = gpu.event(), gpu.event()
            storage.proposals.address = self._proposals.ctypes.data
            storage.progress.address = self._progress.ctypes.data
            self._graphs = {size: gpu.capture(ls) for size, ls in self.plan.launches.items()}
            passes = self.plan.draft_launches.items()
            self._draft_graphs = {size: gpu.capture(launches) for size, launches in passes}

        self.submit(warm_up_step(self.layout))
        self.collect()
        self._memory = {
            "weights": self._budget.weights,
            **caches,
            "workspace": self._budget.workspace,
        }
        return self.layout

    def submit(self, step: Step) -> None:
        half, places = self._submitted % 2, NO_DRAFTS
        with device_errors("starting a step"):
            if needs_passes(step):
                passes = DraftPasses(step, self._drafter, self._capacity.samples, self._lookahead)
                for each, first_guess in passes:
                    self._queue_pass(each, half, first_guess)
                step, places = passes.drafted_step()
            size = Size.of(step)
            self._copy_in(step, self.plan.task_limits[size], self._inputs[half], half, 0)
            if self._experts:  # first, since under a debugger a launch waits for its end
                self._experts.start(len(step.tokens))
            self.gpu.replay(self._graphs[size])
            self._done[half].record(self.gpu.stream)
        self._submitted += 1
        self._pending.append((step, half, places))
        self._lookahead = None

    def collect(self) -> NDArray[np.void]:
        step, half, places = self._pending.popleft()
        self._samples = len(step.sampled_rows)
        with device_errors("running a step"):
            if not self._pending and Lookahead.pays(step, self._drafter):
                self._lookahead = ahead = Lookahead(step, self._capacity)
                self._queue_pass(ahead.step, 1 - half, ahead.first_guess)
            if self._experts:  # sleeps, where the driver's wait would take a core from them
                self._experts.finish(self._done[half].query)
            self._done[half].synchronize()
        proposals: NDArray[np.void] = self._proposals[half]
        self._drafts = np.maximum(proposals["guess"][places], 0) if len(places) else NO_DRAFTS
        return proposals[: self._samples].copy()

    def drafts(self) -> NDArray[np.int32]:
        return self._drafts

    def progress(self) -> object:
        return int(self._progress[0]), self._experts and self._experts.progress()

    def logits(self) -> Floats:
        value = self.plan.logits
        logits = np.empty((self._samples, round_up(value.columns, TILE)), np.float32)
        with device_errors("reading logits"):
            self.gpu.read(value.buffer.address, logits)
        return logits[:, : value.columns]

    def memory(self) -> dict[str, int]:
        return self._memory.copy()  # as of the warm-up: nothing is allocated after it

    def close(self) -> None:
        if self._expert_host:  # first, since the GPU may be waiting for it
            self._expert_host.close()
        self.gpu.close()
        self._memory, self._experts = {}, None

    def _queue_pass(self, step: Step, half: int, first_guess: int) -> None:
        assert self._drafter
        size = Size.holding(len(step.tokens), True) if self._drafter.follows else Size.of(step)
        self._copy_in(step, self.plan.draft_task_limits[size], self._pass_inputs, half, first_guess)
        self.gpu.replay(self._draft_graphs[size])

    def _copy_in(
        self,
        step: Step,
        limits: Mapping[int | None, TaskLimits],
        staging: NDArray[np.int32],
        half: int,
        first_guess: int,
    ) -> None:
        words = pack_step(
            step,
            limits,
            most_parts(self._capacity),
            staging,
            first_proposal=half * self._proposals.shape[1] + first_guess,
            first_guess=first_guess,
            with_lanes=bool(self._drafter and self._drafter.follows),
        )
        self.gpu.write(self.plan.storage.step.address, staging[:words])
