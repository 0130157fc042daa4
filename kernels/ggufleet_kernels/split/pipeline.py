"""The back end of a split model. Each step passes through the stages in order.

Every stage takes its steps in the order of their submission, so the pages of all stages change as
those of one device would. A stage waits only for the stage before it. The first waits for the last
only if its step is fed a guess that is still being drawn, so other steps overlap.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.errors import DeviceError
from ggufleet.sampling import NO_ADJUSTMENTS, NO_MASKS
from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity, warm_up_step
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.draft_passes import NO_DRAFTS
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.processor import Processors
from ggufleet_kernels.split.parts import Outline, Part
from ggufleet_kernels.split.placement import Needs, Placement, common_layout
from ggufleet_kernels.split.stage import Signal, Stage
from ggufleet_kernels.weights import Floats

Place = Callable[[Outline, Capacity], Placement]


class Pipeline:
    """A Backend. `place` gives each of the stages its layers. They are closed with this."""

    def __init__(self, stages: Sequence[Stage], place: Place) -> None:
        self.stages = stages
        self.placement: Placement = ()
        self.parts: list[Part] = []
        self.gpu_uuid = stages[-1].gpu_uuid
        self._place = place
        # A CPU computes on the thread that starts it, which must not be the one that reads steps.
        self._starter = None
        if not all(stage.target for stage in stages):
            self._starter = ThreadPoolExecutor(1, "ggufleet-stages")
        self._submitted = 0
        self._pending: deque[tuple[int, int, Future[None] | None]] = deque()  # flight, proposals
        self._drawing: dict[int, Signal | None] = {}  # by first_guess, the latest step last

    @property
    def description(self) -> str:
        if not self.parts:
            return " + ".join(stage.description for stage in self.stages)
        return " + ".join(
            f"{stage.description} layers {part.layers[0]}-{part.layers[-1]}"
            for stage, part in zip(self.stages, self.parts, strict=True)
        )

    @property
    def processors(self) -> Processors:
        return [
            (part.layers.start, processor)
            for stage, part in zip(self.stages, self.parts, strict=True)
            for _, processor in stage.processors
        ]

    def compile(self, forward: Forward, capacity: Capacity, drafter: Drafter | None = None) -> None:
        if drafter:
            raise DeviceError(
                "a split model cannot draft with an MTP block or a draft model; leave out "
                "--draft-model, and set --speculate to auto, lookup or off"
            )
        outline = Outline(forward)
        self.placement = self._place(outline, capacity)
        self.parts = [outline.part(share.layers) for share in self.placement]
        self._capacity = outline.stage_capacity(capacity, len(self.stages))
        needs = [
            stage.prepare(part, self._capacity)
            for stage, part in zip(self.stages, self.parts, strict=True)
        ]
        self._layout = self._size_cache(outline.shape(capacity), needs)
        for stage in self.stages:
            stage.compile(self._layout)

    def upload(self) -> None:
        for stage in self.stages:
            stage.upload()

    def warm_up(self) -> CacheLayout:
        ports, senders = None, [None, *(stage.device for stage in self.stages)]
        for stage, sender in reversed(list(zip(self.stages, senders, strict=False))):
            ports = stage.connect(sender, ports)
        self.submit(warm_up_step(self._layout))
        self.collect()
        return self._layout

    def submit(self, step: Step) -> None:
        flight, started = self._submitted % self._capacity.flights, None
        if self._starter:
            started = self._starter.submit(self._start, step, flight)
        else:
            self._start(step, flight)
        self._submitted += 1
        self._pending.append((flight, len(step.sampled_rows), started))

    def collect(self) -> NDArray[np.void]:
        flight, count, started = self._pending.popleft()
        if started:
            started.result()
        for stage in self.stages:  # in order, so that a failure is laid at the right device's door
            stage.finish(flight)
        return self.stages[-1].proposals(flight, count)

    def drafts(self) -> NDArray[np.int32]:
        return NO_DRAFTS

    def progress(self) -> object:
        return [stage.progress() for stage in self.stages]

    def logits(self) -> Floats:
        return self.stages[-1].logits()

    def memory(self) -> dict[str, int]:
        return dict(sum((Counter(stage.memory()) for stage in self.stages), Counter[str]()))

    def close(self) -> None:
        if self._starter:
            self._starter.shutdown(cancel_futures=True)
        with ExitStack() as closing:
            # First to last, so that no stage's inbox is freed while rows are on their way to it.
            for stage in reversed(self.stages):
                closing.callback(stage.close)

    def _size_cache(self, whole: CacheShape, needs: Sequence[Needs]) -> CacheLayout:
        totals: dict[str, Needs] = {}
        for stage, own in zip(self.stages, needs, strict=True):
            totals[stage.device] = totals.get(stage.device, Needs(0, 0, 0)) + own
        if "cpu" in totals:  # Neither its layers nor the GPUs' experts have taken their memory yet.
            totals["cpu"] += Needs(self._expert_bytes(), 0, 0)
        allowed = {s.device: s.allowance(totals[s.device], whole) for s in self.stages}
        least = whole.least()
        for device, total in totals.items():
            if (needed := total.total(least)) > allowed[device]:
                raise DeviceError(
                    f"the layers on {device} need {needed >> 20:,} MiB, but "
                    f"{allowed[device] >> 20:,} MiB may be used; give it fewer, lower --context "
                    "or --kv-tokens, or raise --memory-fraction"
                )
        return common_layout(whole, zip(totals.values(), allowed.values(), strict=True))

    def _expert_bytes(self) -> int:
        from ggufleet_kernels.cpu.expert_host import expert_bytes  # GPUs alone need no LLVM.

        inventory = Inventory()
        for share, part in zip(self.placement, self.parts, strict=True):
            if share.cpu_experts:
                part(inventory)
        return expert_bytes(inventory.mixtures)

    def _start(self, step: Step, flight: int) -> None:
        *earlier, last = self.stages
        signal, unsampled = self._awaited(step), _unsampled(step)
        for stage in earlier:
            signal = stage.start(unsampled, flight, signal)
        self._drawing.pop(step.first_guess, None)
        self._drawing[step.first_guess] = last.start(step, flight, signal)

    def _awaited(self, step: Step) -> Signal | None:
        """Returns the signal of the latest step whose guesses this one is fed."""
        places, size = ~step.tokens[step.tokens < 0], self._capacity.samples
        fed = set((places // size * size).tolist())
        return next(
            (self._drawing[first] for first in reversed(self._drawing) if first in fed), None
        )


def _unsampled(step: Step) -> Step:
    """Returns the step less what only the last stage reads, which may be megabytes."""
    return replace(
        step,
        sampled_rows=step.sampled_rows[:0],
        sampling=step.sampling[:0],
        adjustments=NO_ADJUSTMENTS,
        masks=NO_MASKS,
    )
