"""Cuts a step's attention into the tasks that blocks of the attention kernels take."""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.layout import ceil_div

Ints = NDArray[np.int32]

SEGMENT = 256  # keys; see src/softmax.cuh
SHORT_RUN = 8  # the most tokens in a run that gets split-KV
TASK_WORDS = 8


class TaskLimits(NamedTuple):
    """What a cache group's attention kernel asks of a step's tasks."""

    rows: int  # the most tokens in one
    fill: int  # how many make one wave of blocks


def most_parts(capacity: Capacity) -> int:
    """How many results of a token and a segment split-KV may keep. By then the GPU is full."""
    return min(4096, SHORT_RUN * capacity.sequences * ceil_div(capacity.context, SEGMENT))


def most_tasks(capacity: Capacity) -> int:
    return capacity.batch_tokens + most_parts(capacity)


def plan_attention(step: Step, window: int | None, limits: TaskLimits, most: int) -> Ints:
    """AttentionTasks for the layers that have `window`, longest first.

    A run is cut into pieces, and each is a task over all the keys that it sees. A short run that
    would then outlast the rest of the step gets split-KV: a task for each segment of those keys,
    until the step has `most` parts.
    """
    rows, position, pages = step.counts, step.starts, step.table_offsets(window)
    if len(rows) == 1:
        start, count = position.item(), len(step.tokens)
        if count > SHORT_RUN or start + count <= SEGMENT:
            return _plan_lone_run(start, start + count, pages.item(), window, limits.rows)
    first_row, short = rows.cumsum() - rows, rows <= SHORT_RUN
    if len(step.tokens) > len(rows):
        run, place = expand((rows - 1) // limits.rows + 1)
        skipped = place * limits.rows
        rows, position = np.minimum(rows[run] - skipped, limits.rows), position[run] + skipped
        first_row, pages, short = first_row[run] + skipped, pages[run], short[run]
    end = position + rows
    begin = np.maximum(position - (window - 1), 0) if window else np.zeros_like(end)

    parts = (end - 1) // SEGMENT - begin // SEGMENT + 1
    keys = end - begin
    split = short & (parts > 1) & (keys > keys.sum() // limits.fill)
    kept = parts * rows * split
    part_ends = kept.cumsum()
    parts[(part_ends > most) | ~split] = 1

    piece, place = expand(parts)
    fields = first_row, rows, position, pages, begin, end, part_ends - kept, parts
    tasks: Ints = np.array(fields, np.int32).T[piece]
    key_begin, key_end = tasks[:, 4], tasks[:, 5]
    segment = (key_begin // SEGMENT + place) * SEGMENT
    np.maximum(key_begin, segment, out=key_begin)
    np.copyto(key_end, segment + SEGMENT, where=place + 1 < tasks[:, 7])
    return tasks[(key_begin - key_end).argsort()]


def _plan_lone_run(start: int, stop: int, pages: int, window: int | None, rows: int) -> Ints:
    """The same for one run with no split-KV. An idle GPU waits for this, and NumPy is slower."""
    words, reach = array("i"), (window or stop) - 1
    for position in reversed(range(start, stop, rows)):
        end = position + rows if position + rows < stop else stop
        begin = position - reach if position > reach else 0
        words.extend((position - start, end - position, position, pages, begin, end, 0, 1))
    return np.ndarray((len(words) // TASK_WORDS, TASK_WORDS), np.int32, words)


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 3]: the owners [0, 0, 1, 1, 1] and the places [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum() - counts)[owners]
