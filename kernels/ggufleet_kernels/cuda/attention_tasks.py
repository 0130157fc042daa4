"""Cuts a step's attention into the tasks that blocks of src/attention.cu take."""

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cuda.layout import ceil_div

Ints = NDArray[np.int32]

SEGMENT = 256  # keys; see src/attention.cu
QUERY_ROWS = 64  # in a block of that kernel
TASK_WORDS = 8


def most_parts(capacity: Capacity) -> int:
    """How many segments a step may share out. By then the GPU is full many times over."""
    return min(4096, capacity.sequences * ceil_div(capacity.context, SEGMENT))


def most_tasks(capacity: Capacity) -> int:
    return capacity.batch_tokens + most_parts(capacity)


def plan_attention(step: Step, window: int | None, task_rows: int, most: int) -> Ints:
    """AttentionTasks for the layers that have `window`, longest first.

    A run of several tokens is cut into tasks of `task_rows`, each over all its keys. A single token
    is too little for that, so it gets a task for each segment of keys, up to `most` in a step.
    """
    counts, starts = step.counts, step.starts
    parts = np.where(counts == 1, starts // SEGMENT + 1, 1)
    shared_out = parts * (parts > 1)
    part_ends = shared_out.cumsum()
    parts[part_ends > most] = 1

    sequence, place = expand(parts + (counts - 1) // task_rows)
    parts = parts[sequence]
    split = parts > 1
    skipped = np.where(split, 0, place * task_rows)
    rows = np.minimum(counts[sequence] - skipped, task_rows)
    position = starts[sequence] + skipped
    key_begin = place * split * SEGMENT
    key_end = np.where(place + 1 < parts, key_begin + SEGMENT, position + rows)

    first_row = (counts.cumsum() - counts)[sequence] + skipped
    first_part = (part_ends - shared_out)[sequence]
    pages = step.table_offsets(window)[sequence]
    fields = first_row, rows, position, pages, key_begin, key_end, first_part, parts
    tasks: Ints = np.array(fields, np.int32).T[(key_begin - key_end).argsort()]
    return tasks


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 3]: the owners [0, 0, 1, 1, 1] and the places [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum() - counts)[owners]
