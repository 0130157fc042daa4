"""The kernels of a mixture of experts.

A pass of n rows makes `n * used` assignments of a row to an expert. They are sorted by expert, and
each expert's share is then treated as a small pass of its own, by the kernels of dense layers. So
an expert is read once a pass, and a row's result does not depend on the rows that share it.
"""

from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Kind

from ggufleet_kernels.cpu.native.formats import FORMATS, PANEL_ROWS
from ggufleet_kernels.cpu.native.ir import F32, I8, I32, I64, Value, Variable
from ggufleet_kernels.cpu.native.kernel import Task
from ggufleet_kernels.cpu.native.maths import exp, times_sigmoid
from ggufleet_kernels.cpu.native.matmul import matmul
from ggufleet_kernels.cpu.native.rows import (
    FLOATS,
    SPAN,
    TILE,
    Form,
    count_spans,
    encode_gated,
    padded,
    record_at,
    record_bytes,
    row_at,
)
from ggufleet_kernels.weights import Activation

ASSIGNMENT = np.dtype([(name, np.int64) for name in ("row", "expert", "first", "count")])
"""One of the sorted assignments. Its expert has `count` of them, from index `first` on."""

SUM_COLUMNS = 512  # in one task of `add_experts`, whose terms are in other cores' caches

_TAKEN = -(2**31)


def route(
    task: Task,
    count: int,
    used: int,
    *,
    logits: Value,
    scales: Value,
    chosen: Value,
    weights: Value,
) -> None:
    """Picks one row's experts, from the highest logit down, and weighs them.

    Logits are compared as integers, so that even NaN picks `used` different experts.
    """
    code, words = task.code, I32 * SPAN
    logits += task.row * (4 * padded(count))
    chosen, weights = chosen + task.row * (4 * used), weights + task.row * (4 * used)
    keys, lanes = code.allocate(I32, padded(count)), code.vector(I32, range(SPAN))
    for first in code.range(0, count, SPAN):
        bits = logits.load(words, first)
        key = (bits ^ bits.shift_signed(31) >> 1).at_least(_TAKEN + 1)
        keys.store((lanes + first.to(I32) < count).where(key, _TAKEN), first)

    total = Variable(code.value(0, F32))
    for rank in code.range(0, used):
        highest, lowest = Variable(code.value(_TAKEN, words)), Variable(code.value(count, words))
        for first in code.range(0, count, SPAN):
            highest.set(highest.get().at_least(keys.load(words, first)))
        best = highest.get().fold(Value.at_least)
        for first in code.range(0, count, SPAN):
            indices = keys.load(words, first).equals(best).where(lanes + first.to(I32), count)
            lowest.set(lowest.get().at_most(indices))
        expert = lowest.get().fold(Value.at_most)
        chosen.store(expert, rank)
        keys.store(code.value(_TAKEN, I32), expert.to(I64))
        weight = exp(logits.load(F32, expert.to(I64)) - logits.load(F32, chosen.load(I32).to(I64)))
        weights.store(weight, rank)
        total.set(total.get() + weight)
    for rank in code.range(0, used):
        scale = scales.load(F32, chosen.load(I32, rank).to(I64))
        weights.store(weights.load(F32, rank) / total.get() * scale, rank)


def sort_by_expert(
    task: Task, count: int, used: int, *, chosen: Value, assignments: Value, places: Value
) -> None:
    """A counting sort of the whole pass. `places` gets the index of each [row, rank]."""
    code = task.code
    counts, firsts, placed = (code.allocate(I64, count) for _ in range(3))
    for expert in code.range(0, count):
        counts.store(code.value(0), expert)
    for choice in code.range(0, task.rows * used):
        expert = chosen.load(I32, choice).to(I64)
        counts.store(counts.load(I64, expert) + 1, expert)
    total = Variable(code.value(0))
    for expert in code.range(0, count):
        firsts.store(total.get(), expert)
        placed.store(total.get(), expert)
        total.set(total.get() + counts.load(I64, expert))
    for choice in code.range(0, task.rows * used):
        expert = chosen.load(I32, choice).to(I64)
        place = placed.load(I64, expert)
        placed.store(place + 1, expert)
        places.store(place, choice)
        fields = choice // used, expert, firsts.load(I64, expert), counts.load(I64, expert)
        for index, field in enumerate(fields):
            (assignments + place * ASSIGNMENT.itemsize).store(field, index)


def gather_records(
    task: Task, form: Form, *, assignments: Value, inputs: Value, width: Value, out: Value
) -> None:
    """Copies the records of one assignment's row into the tiles of its expert."""
    row, _, first, count = _read(assignments, task.index)
    size = record_bytes(form)
    source, target = replace(task, row=row), replace(task, row=task.index - first, rows=count)
    out += first * count_spans(width) * size
    for span in task.code.range(0, count_spans(width)):
        record = record_at(source, form, inputs, width, span).load(I8 * size)
        record_at(target, form, out, width, span).store(record)


def encode_expert_hidden(
    task: Task,
    activation: Activation,
    form: Form,
    *,
    assignments: Value,
    gate: Value,
    up: Value,
    width: Value,
    out: Value,
) -> None:
    """Writes the records of one assignment's hidden layer into the tiles of its expert."""
    _, _, first, count = _read(assignments, task.index)
    encode_gated(
        replace(task, row=task.index - first, rows=count),
        activation,
        form,
        gate=row_at(gate, first, width),
        up=row_at(up, first, width),
        width=width,
        out=out + first * count_spans(width) * record_bytes(form),
    )


def expert_matmul(
    task: Task,
    kind: Kind,
    form: Form,
    *,
    assignments: Value,
    weights: Value,
    panels: Value,
    blocks: Value,
    inputs: Value,
    biases: Value,
    out: Value,
) -> None:
    """Multiplies all the rows of one expert by one of its `panels` panels.

    There are `panels` tasks for each assignment, since the count of experts in use is not known
    beforehand. Of an expert with n rows every nth task works, which spreads the work evenly.
    """
    code, format = task.code, FORMATS[kind]
    _, expert, first, count = _read(assignments, task.index // panels)
    index, width = task.index - first * panels, panels * PANEL_ROWS
    block_inputs = format.columns // SPAN * record_bytes(form)
    with code.when((index % count).equals(0)):
        for row in code.range(0, count, TILE):
            matmul(
                replace(task, row=row, rows=count, part=index // count),
                kind,
                form,
                weights=weights + expert * width * blocks * format.size,
                blocks=blocks,
                inputs=inputs + first * blocks * block_inputs,
                scale=code.value(1, F32),
                base=biases + expert * width * 4,
                base_stride=code.value(0),
                out=out + first * width * 4,
                out_stride=width,
            )


def add_experts(
    task: Task,
    used: int,
    shared: bool,
    accumulate: bool,
    *,
    places: Value,
    weights: Value,
    results: Value,
    shared_results: Value,
    shared_logits: Value,
    scale: Value,
    width: Value,
    out: Value,
) -> None:
    """Sums one row's experts by rank, then the shared one, and adds that to `out` or replaces it.

    The shared expert's weight is the sigmoid of the row's first `shared_logits`.
    """
    code, choices = task.code, [task.row * used + rank for rank in range(used)]
    terms = [(row_at(results, places.load(I64, i), width), weights.load(F32, i)) for i in choices]
    if shared:
        weight = times_sigmoid(code.value(1, F32), shared_logits.load(F32, task.row * SPAN))
        terms.append((row_at(shared_results, task.row, width), weight))
    row, first = row_at(out, task.row, width), task.part * SUM_COLUMNS
    for column in code.range(first, (first + SUM_COLUMNS).at_most(width), SPAN):
        total = code.value(0, FLOATS)
        for result, weight in terms:
            total = result.load(FLOATS, column).fma(weight, total)
        row.store(total.fma(scale, row.load(FLOATS, column) if accumulate else 0), column)


def _read(assignments: Value, index: Value) -> list[Value]:
    record = assignments + index * ASSIGNMENT.itemsize
    return [record.load(I64, field) for field in range(ASSIGNMENT.itemsize // 8)]
