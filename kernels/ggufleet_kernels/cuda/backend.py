"""The back end for NVIDIA GPUs. A step is one copy to the device and one graph launch.

So is each pass of a drafter. The passes are queued before the step, and the host waits for none.
"""

from collections import deque
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity, warm_up_step
from ggufleet_kernels.cuda.gpu import device_errors
from ggufleet_kernels.cuda.memory import Budget
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.runner import Runner
from ggufleet_kernels.draft_passes import NO_DRAFTS, DraftPasses, Drawn, needs_passes
from ggufleet_kernels.draft_states import DraftStates
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.lookahead import Lookahead
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.split.choice import ways_to_split
from ggufleet_kernels.split.planner import GpuRoom
from ggufleet_kernels.weights import Floats

if TYPE_CHECKING:  # a GPU alone needs no LLVM
    from ggufleet_kernels.cpu.expert_host import ExpertHost


class CudaBackend:
    """With `experts`, the routed experts run there. It is closed with this back end."""

    def __init__(self, index: int, experts: "ExpertHost | None" = None) -> None:
        self.device, self.expert_host = f"cuda:{index}", experts
        self._runner = Runner(index, experts)
        self.gpu = self._runner.gpu
        self.description, self.gpu_uuid = self._runner.description, self._runner.gpu_uuid
        self.processors = self._runner.processors
        with device_errors("starting"):
            self._free_at_start, _ = self.gpu.free_and_total()
        self._submitted = 0
        # Each step, with its half of the host buffers and its drafts' places there.
        self._pending: deque[tuple[Step, int, NDArray[np.int32]]] = deque()
        self._drawn: Drawn | None = None
        self._samples = 0
        self._drafts = NO_DRAFTS

    def compile(self, forward: Forward, capacity: Capacity, drafter: Drafter | None = None) -> None:
        self._capacity, self._drafter = capacity, drafter
        cpu_experts = bool(self.expert_host)
        self.plan = Plan(forward, capacity, self.gpu.target, drafter, cpu_experts)
        room = GpuRoom(self.device, self._free_at_start, self.gpu.target)
        splits = ways_to_split(forward, capacity, room, cpu_experts, drafter)
        self.layout = Budget.of(self.plan).cache(room.free, splits)
        self._draft_states = DraftStates(self.layout.state_slots)
        with device_errors("loading kernels"):
            self._runner.load(self.plan, self.layout)

    def upload(self) -> None:
        with device_errors("taking the weights"):
            self._runner.upload()

    def warm_up(self) -> CacheLayout:
        with device_errors("warming up"):
            self._runner.allocate()
            self._runner.capture()
        self.kv_cache = self._runner.kv_cache
        self.submit(warm_up_step(self.layout))
        self.collect()
        return self.layout

    def submit(self, step: Step) -> None:
        runner, half, places = self._runner, self._submitted % 2, NO_DRAFTS
        with device_errors("starting a step"):
            if needs_passes(step):
                first, states = self._capacity.samples, self._draft_states
                passes = DraftPasses(step, self._drafter, first, states, self._drawn)
                for each, first_guess in passes:
                    runner.queue_pass(each, half, first_guess)
                step, places = passes.drafted_step()
            runner.replay(runner.copy_in(step, half), len(step.tokens))
            runner.done[half].record(self.gpu.stream)
        self._submitted += 1
        self._pending.append((step, half, places))
        self._drawn = None

    def collect(self) -> NDArray[np.void]:
        step, half, places = self._pending.popleft()
        self._samples = len(step.sampled_rows)
        with device_errors("running a step"):
            if not self._pending and Lookahead.pays(step, self._drafter):
                return self._wait_looking_ahead(step, half, places)
            return self._wait(half, places)

    def drafts(self) -> NDArray[np.int32]:
        return self._drafts

    def progress(self) -> object:
        return self._runner.progress()

    def logits(self) -> Floats:
        with device_errors("reading logits"):
            return self._runner.logits(self._samples)

    def memory(self) -> dict[str, int]:
        return self._runner.memory.copy()

    def close(self) -> None:
        self._runner.close()

    def _wait(self, half: int, places: NDArray[np.int32]) -> NDArray[np.void]:
        self._runner.wait(half)
        proposals: NDArray[np.void] = self._runner.proposals[half]
        self._drafts = np.maximum(proposals["guess"][places], 0) if len(places) else NO_DRAFTS
        return self._runner.read(half, self._samples)

    def _wait_looking_ahead(
        self, step: Step, half: int, places: NDArray[np.int32]
    ) -> NDArray[np.void]:
        runner, ahead = self._runner, Lookahead(step, self._capacity)
        runner.queue_pass(ahead.first, 1 - half, ahead.first_guess)
        later = ahead.later and runner.lay_out_passes(ahead.later, len(ahead.first.counts))
        proposals = self._wait(half, places)
        for each in ahead.later_passes(proposals["guess"].tolist(), self._drafts.tolist()):
            assert later
            runner.queue_rows(later.only(each.rows, each.tokens), 1 - half, each.first_guess)
        self._drawn = ahead.drawn
        return proposals
