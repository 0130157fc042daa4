"""The kernels that work on one row of activations at a time.

A matmul reads its inputs as records, laid out [tile of rows, span of columns, row]. For weights
that are floats, a record is the span's floats. For quantized weights it is the span rounded to
signed bytes, then as floats their scale and the sums that the weights' offsets multiply.
"""

import math
from collections.abc import Callable
from typing import Literal

from ggufleet_kernels.cpu.native.ir import F32, I8, Value
from ggufleet_kernels.cpu.native.kernel import Task
from ggufleet_kernels.cpu.native.maths import (
    inverse_rms,
    max_abs,
    nearest,
    tanh,
    times_sigmoid,
)
from ggufleet_kernels.weights import Activation

SPAN = 32  # columns in a record. Zeros pad every row of activations to a whole number of them.
TILE = 32  # rows that a matmul takes at a time
FLOATS = F32 * SPAN
CAP_COLUMNS = 4096  # logits in one task of `soft_cap`

# Where a quantized record's floats are. A sum is known by its first column and its length.
SCALE = 8
SUM = {(0, 32): 9, (0, 16): 10, (16, 16): 11}

_SWIGLU_LIMIT, _SWIGLU_SLOPE = 7, 1.702


def padded(width: int) -> int:
    return width + -width % SPAN


def record_bytes(quantized: bool) -> int:
    return 48 if quantized else 4 * SPAN


def count_spans(width: Value) -> Value:
    return (width + (SPAN - 1)) // SPAN


def row_at(rows: Value, index: Value, width: Value) -> Value:
    return rows + index * count_spans(width) * (4 * SPAN)


def record_at(task: Task, quantized: bool, records: Value, width: Value, span: Value) -> Value:
    """Returns the address of one record of the task's row."""
    within = task.row % TILE
    first = task.row - within
    count = (task.rows - first).at_most(TILE)
    return records + (first * count_spans(width) + span * count + within) * record_bytes(quantized)


def encode(task: Task, quantized: bool, *, x: Value, width: Value, out: Value) -> None:
    """Writes the records of `x`."""
    row = row_at(x, task.row, width)
    write_records(task, quantized, width, out, lambda column: row.load(FLOATS, column))


def encode_scaled(
    task: Task, quantized: bool, *, x: Value, gain: Value, width: Value, out: Value
) -> None:
    """Writes the records of `x * gain`."""
    row = row_at(x, task.row, width)
    write_records(
        task, quantized, width, out, lambda at: row.load(FLOATS, at) * gain.load(FLOATS, at)
    )


def encode_normed(
    task: Task, quantized: bool, *, x: Value, gain: Value, epsilon: Value, width: Value, out: Value
) -> None:
    """Writes the records of `norm(x)`."""
    write_records(task, quantized, width, out, _normed(task, x, gain, epsilon, width))


def encode_gated(
    task: Task,
    activation: Activation | Literal["sigmoid"],
    quantized: bool,
    *,
    gate: Value,
    up: Value,
    width: Value,
    out: Value,
) -> None:
    """Writes the records of `activation(gate) * up`."""
    gate, up = row_at(gate, task.row, width), row_at(up, task.row, width)

    def gated(column: Value) -> Value:
        a, b = gate.load(FLOATS, column), up.load(FLOATS, column)
        match activation:
            case "sigmoid":
                return times_sigmoid(b, a)
            case "silu":
                return times_sigmoid(a, a) * b
            case "gelu":  # whose (1 + tanh(u)) / 2 is the sigmoid of 2u
                return times_sigmoid(a, (a * a).fma(0.044715, 1) * a * math.sqrt(8 / math.pi)) * b
            case "clamped_swiglu":
                a, b = a.at_most(_SWIGLU_LIMIT), b.at_least(-_SWIGLU_LIMIT).at_most(_SWIGLU_LIMIT)
                return times_sigmoid(a, a * _SWIGLU_SLOPE) * (b + 1)

    write_records(task, quantized, width, out, gated)


def add_update(
    task: Task,
    normed: bool,
    *,
    x: Value,
    update: Value,
    gain: Value,
    epsilon: Value,
    scale: Value,
    output_scale: Value,
    width: Value,
) -> None:
    """`x = (x + update * scale) * output_scale`, with the update normed first if `normed`."""
    row, own = row_at(x, task.row, width), row_at(update, task.row, width)
    read = _normed(task, update, gain, epsilon, width) if normed else None
    for column in task.code.range(0, width, SPAN):
        term = read(column) if read else own.load(FLOATS, column)
        row.store(term.fma(scale, row.load(FLOATS, column)) * output_scale, column)


def sum_normed(
    task: Task,
    *,
    a: Value,
    a_gain: Value,
    a_epsilon: Value,
    b: Value,
    b_gain: Value,
    b_epsilon: Value,
    width: Value,
) -> None:
    """`a = norm(a) + norm(b)`, each by a norm of its own."""
    first = _normed(task, a, a_gain, a_epsilon, width)
    second = _normed(task, b, b_gain, b_epsilon, width)
    for column in task.code.range(0, width, SPAN):
        row_at(a, task.row, width).store(first(column) + second(column), column)


def merge_embeddings(
    task: Task,
    size: int,
    *,
    projected: Value,
    looked_up: Value,
    gain: Value,
    epsilon: Value,
    width: Value,
    layer_stride: Value,
    out: Value,
) -> None:
    """Writes `(norm(projected) + looked_up) / sqrt(2)` for one layer's `size` columns of a row.

    `out` is [layer, row, column], so that each layer's part is an array of activations.
    """
    code, vector = task.code, F32 * math.gcd(size, SPAN)
    a, b = (
        row_at(rows, task.row, width) + task.part * (4 * size) for rows in (projected, looked_up)
    )
    target = row_at(out + task.part * layer_stride, task.row, code.value(size))
    factor = inverse_rms(a, code.value(size), vector.lanes, epsilon)
    for column in code.range(0, size, vector.lanes):
        both = (a.load(vector, column) * factor).fma(
            gain.load(vector, column), b.load(vector, column)
        )
        target.store(both * math.sqrt(0.5), column)


def soft_cap(task: Task, *, logits: Value, cap: Value, width: Value) -> None:
    """Replaces part of a row of logits with `cap * tanh(logit / cap)`, but leaves -inf."""
    row, first = row_at(logits, task.row, width), task.part * CAP_COLUMNS
    for column in task.code.range(first, (first + CAP_COLUMNS).at_most(width), SPAN):
        x = row.load(FLOATS, column)
        row.store((x <= -math.inf).where(x, tanh(x / cap) * cap), column)


def _normed(
    task: Task, x: Value, gain: Value, epsilon: Value, width: Value
) -> Callable[[Value], Value]:
    row = row_at(x, task.row, width)
    factor = inverse_rms(row, width, SPAN, epsilon)
    return lambda column: row.load(FLOATS, column) * factor * gain.load(FLOATS, column)


def write_records(
    task: Task, quantized: bool, width: Value, out: Value, values: Callable[[Value], Value]
) -> None:
    for span in task.code.range(0, count_spans(width)):
        record, x = record_at(task, quantized, out, width, span), values(span * SPAN)
        if not quantized:
            record.store(x)
            continue
        # NaN or infinity makes junk of the codes, but it reaches the result through the scale.
        largest = max_abs(x).at_least(1e-30)
        codes = nearest(x * (task.code.value(127, F32) / largest))
        record.store(codes.to(I8))
        record.store(largest / 127, SCALE)
        low, high = (codes.pick(range(first, first + 16)).sum() for first in (0, 16))
        for columns, total in {(0, 32): low + high, (0, 16): low, (16, 16): high}.items():
            record.store(total.to(F32), SUM[columns])
