"""The kernels that work on one row of activations at a time.

A product reads its inputs as records, laid out [tile of rows, span of columns, row]. For weights
that are floats, a record is the span's floats. For quantized weights it is the span rounded to
signed bytes, then as floats their scale and the sums that the weights' offsets multiply.
"""

import math
from collections.abc import Callable

from ggufleet_kernels.cpu.native.ir import F32, I8, Value
from ggufleet_kernels.cpu.native.kernel import Task
from ggufleet_kernels.cpu.native.maths import exp, inverse_rms, largest_size, nearest
from ggufleet_kernels.weights import Activation

SPAN = 32  # columns in a record. Zeros pad every row of activations to a whole number of them.
TILE = 32  # rows that a product takes at a time

# Where a quantized record's floats are. A sum is known by its first column and its length.
SCALE = 8
SUM = {(0, 32): 9, (0, 16): 10, (16, 16): 11}

_FLOATS = F32 * SPAN


def record_bytes(quantized: bool) -> int:
    return 48 if quantized else 4 * SPAN


def encode(task: Task, quantized: bool, *, x: Value, width: Value, out: Value) -> None:
    """The records of `x`."""
    row = _row(task, x, width)
    _write_records(task, quantized, width, out, lambda column: row.load(_FLOATS, column))


def encode_normed(
    task: Task, quantized: bool, *, x: Value, gain: Value, epsilon: Value, width: Value, out: Value
) -> None:
    """The records of `norm(x)`."""
    _write_records(task, quantized, width, out, _normed(task, x, gain, epsilon, width))


def encode_gated(
    task: Task,
    activation: Activation,
    quantized: bool,
    *,
    gate: Value,
    up: Value,
    width: Value,
    out: Value,
) -> None:
    """The records of `activation(gate) * up`."""
    gate, up = _row(task, gate, width), _row(task, up, width)

    def gated(column: Value) -> Value:
        x = gate.load(_FLOATS, column)
        # GELU's (1 + tanh(u)) / 2 is the logistic function of 2u.
        slope = x if activation == "silu" else (x * x).fma(0.044715, 1) * x * math.sqrt(8 / math.pi)
        return x / (exp(slope * -1) + 1) * up.load(_FLOATS, column)

    _write_records(task, quantized, width, out, gated)


def add_normed(
    task: Task, *, x: Value, update: Value, gain: Value, epsilon: Value, scale: Value, width: Value
) -> None:
    """`x += norm(update) * scale`"""
    row, normed = _row(task, x, width), _normed(task, update, gain, epsilon, width)
    for column in task.code.range(0, width, SPAN):
        row.store(normed(column).fma(scale, row.load(_FLOATS, column)), column)


def _spans(width: Value) -> Value:
    return (width + (SPAN - 1)) // SPAN


def _row(task: Task, rows: Value, width: Value) -> Value:
    return rows + task.row * _spans(width) * (4 * SPAN)


def _normed(
    task: Task, x: Value, gain: Value, epsilon: Value, width: Value
) -> Callable[[Value], Value]:
    row = _row(task, x, width)
    factor = inverse_rms(row, width, SPAN, epsilon)
    return lambda column: row.load(_FLOATS, column) * factor * gain.load(_FLOATS, column)


def _write_records(
    task: Task, quantized: bool, width: Value, out: Value, values: Callable[[Value], Value]
) -> None:
    within = task.row % TILE
    first = task.row - within
    count = (task.rows - first).at_most(TILE)
    for span in task.code.range(0, _spans(width)):
        record = out + (first * _spans(width) + span * count + within) * record_bytes(quantized)
        x = values(span * SPAN)
        if not quantized:
            record.store(x)
            continue
        # NaN or infinity makes junk of the codes, but it reaches the result through the scale.
        largest = largest_size(x).at_least(1e-30)
        codes = nearest(x * (task.code.value(127, F32) / largest))
        record.store(codes.to(I8))
        record.store(largest / 127, SCALE)
        low, high = (codes.pick(range(first, first + 16)).sum() for first in (0, 16))
        for columns, total in {(0, 32): low + high, (0, 16): low, (16, 16): high}.items():
            record.store(total.to(F32), SUM[columns])
