"""Runs a model, or a drafter, on a step."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import Step
from ggufleet_kernels.cpu.builder import Builder
from ggufleet_kernels.cpu.drafting import DraftRecorder
from ggufleet_kernels.cpu.inputs import PASS_ROWS
from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.native.rows import copy_row
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.program import Call, Job, Program
from ggufleet_kernels.draft_passes import lanes_of
from ggufleet_kernels.drafter import DraftOps
from ggufleet_kernels.weights import Floats


class Runner:
    """The programs of one `forward`, and of the MTP block that may `follow` it."""

    def __init__(
        self,
        recorder: DraftRecorder,
        instructions: InstructionSet,
        forward: Callable[[DraftOps[Any]], Any],
        follow: Callable[[DraftOps[Any], Any], None] | None = None,
    ) -> None:
        self._recorder = recorder
        self.logits: Floats = forward(recorder)
        self._layers = Program(recorder.layers.phases, instructions)
        self._head = Program(recorder.head.phases, instructions)
        width = recorder.sampled.shape[1]
        copy = Job(Call(copy_row, x=recorder.residual, width=width, out=recorder.sampled))
        phases = [*recorder.layers.phases, [copy], *recorder.head.phases]
        self._both = Program(phases, instructions)
        self._follow = None
        if follow:
            recorder.layers = Builder(recorder.layers.storage, recorder.layers.rows)
            follow(recorder, recorder.last_stream)
            self._follow = Program(recorder.layers.phases, instructions)

    def run(self, pool: Pool, step: Step, tokens: NDArray[np.int32]) -> None:
        """Fills a row of `logits` for each sampled row."""
        recorder, sampled, lanes = self._recorder, step.sampled_rows, self._recorder.lanes
        if not lanes and len(tokens) <= PASS_ROWS and sampled.tolist() == [*range(len(tokens))]:
            # A decoding step is short enough that waking the threads a second time would show.
            (rows,) = recorder.inputs.passes(step, tokens)
            pool.run(self._both, len(rows))
            return
        for rows in recorder.inputs.passes(step, tokens):
            if lanes:
                read = lanes_of(step).repeat(step.counts)[rows.start : rows.stop]
                positions = recorder.inputs.positions[: len(rows)]
                lanes.recall(read, positions)
            pool.run(self._layers, len(rows))
            (here,) = np.nonzero((sampled >= rows.start) & (sampled < rows.stop))
            recorder.sampled[here] = recorder.residual[sampled[here] - rows.start]
            if lanes:
                written = read if self._follow else np.minimum(read, ~read)
                lanes.keep(recorder.last_stream, written, positions)
            if self._follow:
                pool.run(self._follow, len(rows))
        pool.run(self._head, len(sampled))
