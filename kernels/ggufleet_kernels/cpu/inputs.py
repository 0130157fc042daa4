"""Cuts a step into passes, and describes the rows of each to the kernels."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import NO_SLOT, Step
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cpu.native.delta_net import RUN
from ggufleet_kernels.cpu.storage import Storage
from ggufleet_kernels.weights import Floats, Rope

PASS_ROWS = 256
"""A longer step goes through the layers in several passes, whose activations stay in the cache."""


class PassInputs:
    """The arrays from which the kernels learn about the rows of the current pass."""

    def __init__(self, storage: Storage, shape: CacheShape) -> None:
        self._storage = storage
        self.tokens = storage.array("tokens", np.int32, PASS_ROWS)
        self.positions = storage.array("positions", np.int32, PASS_ROWS)
        self.runs = storage.array("runs", RUN, PASS_ROWS)
        self.tables = {
            window: storage.array(("tables", window), np.int32, PASS_ROWS)
            for window in shape.windows
        }
        entries = shape.capacity.sequences * shape.table_entries
        self.pages = storage.array("pages", np.int32, entries)
        self._rotations: dict[tuple[Rope, int], Floats] = {}

    def rotations(self, rope: Rope, head_size: int) -> Floats:
        """Returns the array that will hold `rope.table` of each pass's positions."""
        table = self._storage.array(rope, np.float32, PASS_ROWS, head_size // 2, 2)
        return self._rotations.setdefault((rope, head_size), table)

    def passes(self, step: Step, tokens: NDArray[np.int32]) -> Iterator[range]:
        """Fills the arrays for each pass in turn, and yields the step's rows that it covers."""
        first_rows = step.counts.cumsum() - step.counts
        positions = np.arange(len(tokens)) + (step.starts - first_rows).repeat(step.counts)
        tables = {window: step.table_offsets(window).repeat(step.counts) for window in self.tables}
        self.pages[: len(step.pages)] = step.pages

        for first in range(0, len(tokens), PASS_ROWS):
            count = min(len(tokens) - first, PASS_ROWS)
            rows = slice(first, first + count)
            self.tokens[:count], self.positions[:count] = tokens[rows], positions[rows]
            for window, offsets in tables.items():
                self.tables[window][:count] = offsets[rows]
            for (rope, head_size), rotations in self._rotations.items():
                rotations[:count] = rope.table(self.positions[:count], head_size)
            if len(step.states):
                self._describe_runs(step, first_rows - first)
            yield range(first, first + count)

    def _describe_runs(self, step: Step, first_rows: NDArray[np.integer]) -> None:
        """Fills `runs`, given the row of this pass at which each run begins.

        A run that crosses passes becomes several runs that each obey STATE. Each settles as far as
        it can in the run's own slot, and the next starts from there.
        """
        (here,) = np.nonzero((first_rows < PASS_ROWS) & (first_rows + step.counts > 0))
        first_rows, states = first_rows[here], step.states[here]
        rows, done = np.maximum(first_rows, 0), np.maximum(-first_rows, 0)
        starts = step.starts[here] + done
        counts = np.minimum(step.counts[here] - done, PASS_ROWS - rows)
        if done[0]:  # only the first run can have begun in an earlier pass
            states["source"][0] = states["slot"][0]
            states["position"][0] = min(states["settle"][0], starts[0])
        states["settle"] = np.minimum(states["settle"], starts + counts)
        snapshots = states["snapshots"]
        taken_after = snapshots["position"] - starts[:, None]
        snapshots["slot"][(taken_after <= 0) | (taken_after > counts[:, None])] = NO_SLOT

        self.runs["count"] = 0
        for field, values in {"start": starts, "count": counts, "state": states}.items():
            self.runs[field][rows] = values
