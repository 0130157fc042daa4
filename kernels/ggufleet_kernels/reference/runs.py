"""Splits a step into its sequences' runs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import PAGE_TOKENS, Step


@dataclass(frozen=True)
class Run:
    """One sequence's share of a step: the positions from `start` up to `end`."""

    step: Step
    index: int  # of the sequence in the step
    rows: slice
    start: int
    end: int

    @property
    def positions(self) -> NDArray[np.int32]:
        return np.arange(self.start, self.end, dtype=np.int32)

    def slots(self, first: int, window: int | None) -> NDArray[np.int32]:
        """Where layers with this window cache the positions from `first` to the run's end."""
        positions = np.arange(first, self.end, dtype=np.int32)
        offset = self.step.table_offsets(window)[self.index]
        pages = self.step.pages[offset + positions // PAGE_TOKENS]
        slots: NDArray[np.int32] = pages * PAGE_TOKENS + positions % PAGE_TOKENS
        return slots


def split_runs(step: Step) -> list[Run]:
    runs: list[Run] = []
    row = 0
    for count, start in zip(step.counts.tolist(), step.starts.tolist(), strict=True):
        runs.append(Run(step, len(runs), slice(row, row + count), start, start + count))
        row += count
    return runs
