"""The kernel that makes an MTP block's input."""

import math

from ggufleet_kernels.cpu.native.ir import F32, Value
from ggufleet_kernels.cpu.native.kernel import Task
from ggufleet_kernels.cpu.native.maths import inverse_rms
from ggufleet_kernels.cpu.native.rows import SPAN, row_at


def store_normed(
    task: Task, width: int, *, x: Value, gain: Value, epsilon: Value, out: Value
) -> None:
    """Writes `norm(x)` to one half of a row of twice its width. `out` is that half of row 0."""
    code, vector = task.code, F32 * math.gcd(width, SPAN)
    row = row_at(x, task.row, code.value(width))
    half = row_at(out, task.row, code.value(2 * width))
    factor = inverse_rms(row, code.value(width), vector.lanes, epsilon)
    for column in code.range(0, width, vector.lanes):
        half.store(row.load(vector, column) * factor * gain.load(vector, column), column)
