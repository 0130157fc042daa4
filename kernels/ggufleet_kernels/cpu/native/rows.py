"""The kernels that work on one row of activations at a time.

A matmul reads its inputs as records of one Form, laid out [tile of rows, span of columns, row].
"""

import math
from collections.abc import Callable
from enum import Enum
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
BYTES_RECORD = 48
REMAINDER_UNITS = 128  # in one unit of the bytes before them

_SWIGLU_LIMIT, _SWIGLU_SLOPE = 7, 1.702


class Form(Enum):
    """What a record holds of its span. Weights that are floats take FLOATS, and others the rest."""

    FLOATS = 4 * SPAN
    BYTES = BYTES_RECORD
    """It rounded to signed bytes, then as floats their scale and the sums that offsets multiply."""
    TWO_BYTES = 2 * BYTES_RECORD
    """That, and the same for the remainders, with no scale: 15 bits, for twice the products."""


def padded(width: int) -> int:
    return width + -width % SPAN


def record_bytes(form: Form) -> int:
    return form.value


def count_spans(width: Value) -> Value:
    return (width + (SPAN - 1)) // SPAN


def row_at(rows: Value, index: Value, width: Value) -> Value:
    return rows + index * count_spans(width) * (4 * SPAN)


def record_at(task: Task, form: Form, records: Value, width: Value, span: Value) -> Value:
    """Returns the address of one record of the task's row."""
    within = task.row % TILE
    first = task.row - within
    count = (task.rows - first).at_most(TILE)
    return records + (first * count_spans(width) + span * count + within) * record_bytes(form)


def encode(task: Task, form: Form, *, x: Value, width: Value, out: Value) -> None:
    """Writes the records of `x`."""
    row = row_at(x, task.row, width)
    write_records(task, form, width, out, lambda column: row.load(FLOATS, column))


def encode_scaled(
    task: Task, form: Form, *, x: Value, gain: Value, width: Value, out: Value
) -> None:
    """Writes the records of `x * gain`."""
    row = row_at(x, task.row, width)
    write_records(task, form, width, out, lambda at: row.load(FLOATS, at) * gain.load(FLOATS, at))


def encode_normed(
    task: Task, form: Form, *, x: Value, gain: Value, epsilon: Value, width: Value, out: Value
) -> None:
    """Writes the records of `norm(x)`."""
    write_records(task, form, width, out, _normed(task, x, gain, epsilon, width))


def encode_gated(
    task: Task,
    activation: Activation | Literal["sigmoid"],
    form: Form,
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

    write_records(task, form, width, out, gated)


def copy_row(task: Task, *, x: Value, width: Value, out: Value) -> None:
    source, target = row_at(x, task.row, width), row_at(out, task.row, width)
    for column in task.code.range(0, width, SPAN):
        target.store(source.load(FLOATS, column), column)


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
    task: Task, form: Form, width: Value, out: Value, values: Callable[[Value], Value]
) -> None:
    for span in task.code.range(0, count_spans(width)):
        record, x = record_at(task, form, out, width, span), values(span * SPAN)
        if form is Form.FLOATS:
            record.store(x)
            continue
        # NaN or infinity makes junk of the codes, but it reaches the result through the scale.
        largest = max_abs(x).at_least(1e-30)
        scaled = x * (task.code.value(127, F32) / largest)
        record.store(largest / 127, SCALE)
        _store_codes(record, codes := nearest(scaled))
        if form is Form.TWO_BYTES:
            remainders = (scaled - codes.to(F32)) * REMAINDER_UNITS
            _store_codes(record + BYTES_RECORD, nearest(remainders))


def _store_codes(record: Value, codes: Value) -> None:
    record.store(codes.to(I8))
    low, high = (codes.pick(range(first, first + 16)).sum() for first in (0, 16))
    for columns, total in {(0, 32): low + high, (0, 16): low, (16, 16): high}.items():
        record.store(total.to(F32), SUM[columns])
