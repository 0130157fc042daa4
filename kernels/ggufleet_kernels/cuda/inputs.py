"""Packs a Step for the device, as src/step.cuh reads it."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import ADJUSTMENT, SAMPLING
from ggufleet.step import CONV_TAPS, MAX_ADJUSTMENTS, PAGE_TOKENS, STATE, STATE_RING, Step
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cuda.attention_tasks import (
    TASK_WORDS,
    Ints,
    TaskLimits,
    expand,
    most_tasks,
    plan_attention,
)
from ggufleet_kernels.cuda.layout import ceil_div
from ggufleet_kernels.draft_passes import lanes_of

_HEADER_WORDS = 16
_GROUP_WORDS = 3
_RUN_WORDS = 3 + STATE.itemsize // 4


def step_words(shape: CacheShape, vocabulary_size: int) -> int:
    """The most that a step can take."""
    capacity = shape.capacity
    group = _GROUP_WORDS + capacity.batch_tokens + TASK_WORDS * most_tasks(capacity)
    sample = 1 + SAMPLING.itemsize // 4 + ceil_div(vocabulary_size, 32)
    sequences = capacity.samples * sample + capacity.sequences * (shape.table_entries + _RUN_WORDS)
    adjustments = MAX_ADJUSTMENTS * ADJUSTMENT.itemsize // 4
    rows = 3 * capacity.batch_tokens
    return _HEADER_WORDS + rows + len(shape.windows) * group + sequences + adjustments


class StepInputs(NamedTuple):
    """The arrays of a packed step, in their order there."""

    tokens: Ints
    positions: Ints
    sampled_rows: Ints
    sampling: Ints  # [proposal, word]
    pages: Ints
    adjustments: Ints
    masks: Ints  # [mask, word]
    runs: Ints
    lanes: Ints
    groups: list[tuple[Ints, Ints]]  # the rows' slots, and attention's tasks
    sequences: int
    long_runs: int

    @classmethod
    def of(
        cls, step: Step, limits: Mapping[int | None, TaskLimits], parts: int, *, with_lanes: bool
    ) -> "StepInputs":
        """`limits` has an entry for each cache group, by its window and in order."""
        sequence: Ints | slice = slice(None)
        positions = step.starts
        if len(step.tokens) > len(step.counts) == 1 and not with_lanes:
            start = positions.item()  # A lone run's offset is broadcast to its rows.
            positions = np.arange(start, start + len(step.tokens), dtype=np.int32)
        elif len(step.tokens) > len(step.counts):
            sequence, place = expand(step.counts)
            positions = step.starts[sequence] + place
        page, within = np.divmod(positions, PAGE_TOKENS)

        groups = []
        for window, own in limits.items():
            pages = step.pages[step.table_offsets(window)[sequence] + page]
            groups.append((pages * PAGE_TOKENS + within, plan_attention(step, window, own, parts)))
        runs, long_runs = _runs(step)
        return cls(
            step.tokens,
            positions,
            step.sampled_rows,
            _words(step.sampling).reshape(-1, SAMPLING.itemsize // 4),
            step.pages,
            _words(step.adjustments),
            step.masks.view(np.int32),
            runs,
            lanes_of(step)[sequence] if with_lanes else runs[:0],
            groups,
            len(step.counts),
            long_runs,
        )

    def only(self, rows: Ints, tokens: Ints) -> "StepInputs":
        """Some rows of an MTP block's pass, whose runs each have one, with other tokens.

        This takes a fraction of the time that `of` does.
        """
        numbers = self.sampled_rows[: len(rows)]
        renumbered = np.full(len(self.tokens), -1, np.int32)
        renumbered[rows] = numbers
        groups = []
        for slots, all_tasks in self.groups:
            tasks = all_tasks.copy()
            tasks[:, 0] = owners = renumbered[tasks[:, 0]]
            groups.append((slots[rows], tasks[owners >= 0]))
        return self._replace(
            tokens=tokens,
            positions=self.positions[rows],
            sampled_rows=numbers,
            sampling=self.sampling[rows],
            lanes=self.lanes[rows],
            groups=groups,
            sequences=len(rows),
        )

    def pack(self, out: Ints, first_proposal: int, first_guess: int) -> int:
        """Fills the front of `out`, and returns how many words that took."""
        arrays = [
            *(self.tokens, self.positions, self.sampled_rows, self.sampling.ravel(), self.pages),
            *(self.adjustments, self.masks.ravel(), self.runs, self.lanes),
        ]
        for slots, tasks in self.groups:
            arrays += slots, tasks.ravel()
        first = _HEADER_WORDS + _GROUP_WORDS * len(self.groups)
        *offsets, end = accumulate(map(len, arrays), initial=first)
        sizes = len(self.tokens), self.sequences, len(self.sampled_rows), self.masks.shape[1]
        header = [*sizes, self.long_runs, first_proposal, first_guess, *offsets[:9]]
        for *own, (_, tasks) in zip(offsets[9::2], offsets[10::2], self.groups, strict=True):
            header += *own, len(tasks)
        np.concatenate((header, *arrays), out=out[:end], casting="same_kind")
        return end


def outgrow_ring(step: Step) -> NDArray[np.bool_]:
    """[sequence] Whether a hybrid's run, with the tokens that it replays, does not fit the ring."""
    spans: Ints = step.starts + step.counts - step.states["position"]
    return spans + CONV_TAPS - 1 > STATE_RING


def _runs(step: Step) -> tuple[Ints, int]:
    """A hybrid's RecurrentRuns, and how many at their front do not fit the ring."""
    if not len(step.states):
        return _words(step.states), 0
    first_rows, ends = step.counts.cumsum(dtype=np.int32) - step.counts, step.starts + step.counts
    runs = np.column_stack(
        (first_rows, step.starts, ends, _words(step.states).reshape(len(ends), -1))
    )
    if long_runs := int(np.count_nonzero(outgrow_ring(step))):
        runs = runs[(step.states["position"] - ends).argsort()]
    return runs.ravel(), long_runs


def _words(array: NDArray[Any]) -> Ints:
    return array.ravel().view(np.int32)
