"""The kernels of pooling models, whose rows are whole inputs laid end to end."""

import math
from collections.abc import Callable

from ggufleet_kernels.cpu.native.attention import rotate
from ggufleet_kernels.cpu.native.ir import F32, I32, I64, Value, Variable
from ggufleet_kernels.cpu.native.kernel import Task
from ggufleet_kernels.cpu.native.maths import exact_gelu, exp, inverse_rms
from ggufleet_kernels.cpu.native.rows import FLOATS, SPAN, Form, padded, row_at, write_records

_QUERIES = 32  # in a task of `attend_packed`
_KEYS = 64  # whose scores are held at a time
_TOGETHER = 4  # keys, or elements of values, whose sums are kept in registers


def add_looked_up(task: Task, *, x: Value, table: Value, indices: Value, width: Value) -> None:
    """`x += table[index]`"""
    row = row_at(x, task.row, width)
    term = row_at(table, indices.load(I32, task.row).to(I64), width)
    for column in task.code.range(0, width, SPAN):
        row.store(row.load(FLOATS, column) + term.load(FLOATS, column), column)


def add_and_norm(
    task: Task,
    centered: bool,
    *,
    x: Value,
    term: Value,
    gain: Value,
    bias: Value,
    epsilon: Value,
    width: Value,
    out: Value,
) -> None:
    """`x += term`, and then `out = norm(x) * gain + bias`, where `out` may be `x` itself."""
    code = task.code
    row, normed = row_at(x, task.row, width), row_at(out, task.row, width)
    total = Variable(code.value(0, FLOATS))
    for column in code.range(0, width, SPAN):
        value = row.load(FLOATS, column) + term.load(FLOATS, column)
        row.store(value, column)
        total.set(total.get() + value)
    if centered:
        mean = total.get().sum() / width.to(F32)
        for column in code.range(0, width, SPAN):
            real = column.to(I32) + code.vector(I32, range(SPAN)) < width.to(I32)
            normed.store(real.where(row.load(FLOATS, column) - mean, 0), column)
        row = normed
    factor = inverse_rms(row, width, SPAN, epsilon)
    for column in code.range(0, width, SPAN):
        value = row.load(FLOATS, column) * factor
        normed.store(value.fma(gain.load(FLOATS, column), bias.load(FLOATS, column)), column)


def encode_gelu(task: Task, form: Form, *, x: Value, width: Value, out: Value) -> None:
    """Writes the records of `gelu(x)`, in its exact form."""
    row = row_at(x, task.row, width)
    write_records(task, form, width, out, lambda at: exact_gelu(row.load(FLOATS, at)))


def rotate_heads(
    task: Task,
    size: int,
    normed: bool,
    *,
    x: Value,
    width: Value,
    gain: Value,
    epsilon: Value,
    rotations: Value,
) -> None:
    """Norms, if `normed`, and rotates each head of a row in place."""
    code, floats = task.code, F32 * math.gcd(size, SPAN)
    for first in code.range(0, width, size):
        head = row_at(x, task.row, width) + first * 4
        if normed:
            factor = inverse_rms(head, code.value(size), floats.lanes, epsilon)
        for element in code.range(0, size, floats.lanes):
            value = head.load(floats, element)
            if normed:
                value = value * factor * gain.load(floats, element)
            head.store(rotate(value, rotations.load(floats, task.row * size + element)), element)


def attend_packed(
    task: Task,
    size: int,
    heads: int,
    kv_heads: int,
    causal: bool,
    *,
    q: Value,
    k: Value,
    v: Value,
    scale: Value,
    positions: Value,
    lengths: Value,
    out: Value,
) -> None:
    """Attends for one head of the _QUERIES rows from the task's, if those begin a tile of an input.

    `positions` and `lengths` are by row. Each lane of a vector has a query of its own, so nothing
    is summed across lanes, and keys and values are read where the matmul left them.
    """
    code, lanes = task.code, 2 * task.instructions.lanes
    floats = F32 * lanes
    position, length = (each.load(I32, task.row).to(I64) for each in (positions, lengths))

    def head_of(rows: Value, count: int) -> Callable[[Value], Value]:
        """Returns the address of the task's head, as a function of the position in its input."""
        stride, head = padded(count * size) * 4, task.part // (heads // count)
        first = rows + (task.row - position) * stride + head * (size * 4)
        return lambda at: first + at * stride

    query_at, out_at = head_of(q, heads), head_of(out, heads)
    key_at, value_at = head_of(k, kv_heads), head_of(v, kv_heads)
    queries, mixed = code.allocate(floats, size), code.allocate(floats, size)  # [element, lane]
    scores = code.allocate(floats, _KEYS)  # [key, lane]

    def score(chunk: Value, count: Value, first_query: Value, peak: Variable) -> None:
        own = first_query.to(I32) + code.vector(I32, range(lanes))
        for first in code.range(0, count, _TOGETHER):
            keys = [chunk + (first + i).at_most(count - 1) for i in range(_TOGETHER)]
            addresses = [key_at(key) for key in keys]
            sums = [Variable(code.value(0, floats)) for _ in keys]
            for element in code.range(0, size):
                query = queries.load(floats, element * lanes)
                for address, total in zip(addresses, sums, strict=True):
                    total.set(query.fma(address.load(F32, element), total.get()))
            for i, (key, total) in enumerate(zip(keys, sums, strict=True)):
                dots = (own >= key.to(I32)).where(total.get(), -math.inf) if causal else total.get()
                scores.store(dots, (first + i) * lanes)
                peak.set(peak.get().at_least(dots))

    def mix(chunk: Value, count: Value, fade: Value) -> None:
        together = range(math.gcd(size, _TOGETHER))
        for first in code.range(0, size, len(together)):
            sums = [Variable(mixed.load(floats, (first + i) * lanes) * fade) for i in together]
            for key in code.range(0, count):
                weight, value = scores.load(floats, key * lanes), value_at(chunk + key)
                for i, total in enumerate(sums):
                    total.set(weight.fma(value.load(F32, first + i), total.get()))
            for i, total in enumerate(sums):
                mixed.store(total.get(), (first + i) * lanes)

    end = (position % _QUERIES).equals(0).where((position + _QUERIES).at_most(length), 0)
    for first_query in code.range(position, end, lanes):
        for lane in code.range(0, lanes):  # those past the input's end repeat its last row
            query = query_at((first_query + lane).at_most(length - 1))
            for element in code.range(0, size):
                queries.store(query.load(F32, element) * scale, element * lanes + lane)
        for element in code.range(0, size):
            mixed.store(code.value(0, floats), element * lanes)

        peak, total = Variable(code.value(-math.inf, floats)), Variable(code.value(0, floats))
        seen = end if causal else length
        for chunk in code.range(0, seen, _KEYS):
            count, earlier = (seen - chunk).at_most(_KEYS), peak.get()
            score(chunk, count, first_query, peak)
            fade = exp(earlier - peak.get())  # rescales what earlier chunks have added
            total.set(total.get() * fade)
            for key in code.range(0, count):
                weight = exp(scores.load(floats, key * lanes) - peak.get())
                scores.store(weight, key * lanes)
                total.set(total.get() + weight)
            mix(chunk, count, fade)

        for element in code.range(0, size):
            mixed.store(mixed.load(floats, element * lanes) / total.get(), element * lanes)
        for lane in code.range(0, (end - first_query).at_most(lanes)):
            for element in code.range(0, size):
                out_at(first_query + lane).store(mixed.load(F32, element * lanes + lane), element)
