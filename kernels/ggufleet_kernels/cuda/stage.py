"""A GPU as a stage of a split model. A step is one graph launch between copies.

The host waits for no other stage: the stream does, on an event of the other's context.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.crossing import Crossing
from ggufleet_kernels.cuda.crossing import crossing_rows
from ggufleet_kernels.cuda.gpu import device_errors
from ggufleet_kernels.cuda.memory import gpu_needs
from ggufleet_kernels.cuda.plan import Plan
from ggufleet_kernels.cuda.runner import Runner
from ggufleet_kernels.split.parts import Part
from ggufleet_kernels.split.placement import Needs
from ggufleet_kernels.split.stage import Inbox, Ports, Signal
from ggufleet_kernels.weights import Floats

if TYPE_CHECKING:
    from ggufleet_kernels.cpu.expert_host import ExpertHost


@dataclass(frozen=True)
class _Done:
    """A Signal."""

    stage: "CudaStage"
    event: Any

    def wait(self) -> None:
        with self.stage.working("running a step"):
            self.event.synchronize()


class CudaStage:
    """A Stage with a context of its own, so that two on one GPU share nothing, as on two."""

    def __init__(self, index: int, experts: "ExpertHost | None", peer_copies: bool) -> None:
        self._peer_copies = peer_copies
        self.device, self.expert_host = f"cuda:{index}", experts
        self._runner = Runner(index, experts, own_context=True)
        self._gpu = self._runner.gpu
        self._gpu.leave()
        self.description, self.gpu_uuid = self._runner.description, self._runner.gpu_uuid
        self.processors = self._runner.processors
        self.target = self._gpu.target
        self._samples = 0

    @contextmanager
    def working(self, doing: str) -> Iterator[None]:
        """Makes its context current, and names it in any error."""
        with device_errors(doing, self.device):
            self._gpu.enter()
            try:
                yield
            finally:
                self._gpu.leave()

    def free_memory(self) -> int:
        with self.working("starting"):
            return self._gpu.free_and_total()[0]

    def prepare(self, part: Part, capacity: Capacity) -> Needs:
        self._part, self._capacity = part, capacity
        self._plan = Plan(part, capacity, self.target, cpu_experts=bool(self.expert_host))
        return gpu_needs(self._plan)

    def allowance(self, needs: Needs, whole: CacheShape) -> int:
        return int(self.free_memory() * self._capacity.memory_fraction)

    def compile(self, layout: CacheLayout) -> None:
        with self.working("loading kernels"):
            self._runner.load(self._plan, layout)

    def upload(self) -> None:
        with self.working("taking the weights"):
            self._runner.upload()

    def connect(self, sender: str | None, following: Ports | None) -> Ports:
        capacity, gpu, storage = self._capacity, self._gpu, self._plan.storage
        self._inbox, self._outbox = None, following.inbox if following else None
        with self.working("warming up"):
            self._runner.allocate()
            places = capacity.flights * capacity.samples
            self._guesses = following.guesses if following else gpu.pinned(places, np.int32)
            storage.scratch("guesses", 0).address = self._guesses.ctypes.data
            if sender and (crossing := self._part.receives):
                self._inbox = self._open_inbox(sender, crossing)
            if self._outbox and self._outbox.peer:
                gpu.enable_peer_copies(self._outbox.peer)
            self._runner.capture()
            gpu.stream.synchronize()  # Zeros must not land on the rows that another stream sends.
        crossing = self._part.receives or self._part.sends
        assert crossing, "a whole model needs no stage"
        self._rows, self._row_bytes = crossing_rows(storage, crossing), crossing.row.itemsize
        return Ports(self._inbox, self._guesses)

    def start(self, step: Step, flight: int, after: Signal | None) -> Signal:
        gpu, runner, rows = self._gpu, self._runner, self._rows.address
        offset, nbytes = flight * self._rows.nbytes, len(step.tokens) * self._row_bytes
        with self.working("starting a step"):
            size = runner.copy_in(step, flight)
            if after:
                assert isinstance(after, _Done), "a CPU is done with a step once it has started it"
                gpu.stream.wait_for_event(after.event)
            if self._inbox:
                gpu.copy(rows, self._inbox.address + offset, nbytes)
            runner.replay(size, len(step.tokens))
            if self._outbox:
                gpu.copy(self._outbox.address + offset, rows, nbytes)
            runner.done[flight].record(gpu.stream)
        return _Done(self, runner.done[flight])

    def finish(self, flight: int) -> None:
        with self.working("running a step"):
            self._runner.wait(flight)

    def proposals(self, flight: int, count: int) -> NDArray[np.void]:
        self._samples = count
        return self._runner.read(flight, count)

    def progress(self) -> object:
        return self._runner.progress()

    def logits(self) -> Floats:
        with self.working("reading logits"):
            return self._runner.logits(self._samples)

    def memory(self) -> dict[str, int]:
        return self._runner.memory.copy()

    def close(self) -> None:
        self._gpu.enter()
        self._runner.close()

    def _open_inbox(self, sender: str, crossing: Crossing) -> Inbox:
        """In its own memory if the sender can copy straight to that, and else in pinned memory."""
        gpu, flights = self._gpu, self._capacity.flights
        nbytes = flights * crossing_rows(self._plan.storage, crossing).nbytes
        from_peer = self._peer_copies and sender != "cpu"
        if from_peer and gpu.takes_peer_copies(int(sender.removeprefix("cuda:"))):
            self._runner.memory["workspace"] += nbytes
            return Inbox(gpu.allocate(nbytes, "inbox"), peer=gpu.peer)
        memory = gpu.pinned(nbytes, np.uint8)
        memory[:] = 0  # A CPU leaves the padding of its rows as it finds it.
        return Inbox(memory.ctypes.data, memory.view(crossing.row).reshape(flights, -1))
