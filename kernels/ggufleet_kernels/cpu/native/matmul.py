"""The kernels that read weights: the matmul, for every type, and the look-up of a row."""

import math
from collections.abc import Iterable

from gguf import GGMLQuantizationType as Kind

from ggufleet_kernels.cpu.native.formats import FORMATS, PANEL_ROWS, Block, Floating, Quantized
from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.native.ir import F32, I8, I32, I64, Operand, Value
from ggufleet_kernels.cpu.native.kernel import Task
from ggufleet_kernels.cpu.native.rows import (
    BYTES_RECORD,
    REMAINDER_UNITS,
    SCALE,
    SPAN,
    SUM,
    TILE,
    Form,
    record_bytes,
)

_LINE = 64
_FLOAT_GROUP = 4  # columns of floats that are held in registers at a time


def matmul(
    task: Task,
    kind: Kind,
    form: Form,
    *,
    weights: Value,
    blocks: Value,
    inputs: Value,
    scale: Value,
    base: Value,
    base_stride: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """`out = base + weights @ inputs * scale`, or -inf where `base` is, for a panel and a tile.

    A few weights at a time are decoded into registers, and all the tile's rows pass over them. So
    every row sees the same operations in the same order, whatever the size of the tile.
    """
    code, format = task.code, FORMATS[kind]
    record = record_bytes(form)
    spans = format.columns // SPAN
    count = (task.rows - task.row).at_most(TILE)
    panel = weights + task.part * blocks * (format.size * PANEL_ROWS)
    tile = inputs + task.row * blocks * (spans * record)
    outputs = F32 * PANEL_ROWS
    sums = code.allocate(outputs, TILE)
    for row in code.range(0, count):
        sums.store(code.value(0, outputs), row * PANEL_ROWS)

    def accumulate(count: Operand, float_lanes: int) -> None:
        # Floats need several registers of sums, or each addition would wait for the last.
        lanes = task.instructions.lanes
        height = (
            lanes * task.instructions.dot_chains if isinstance(format, Quantized) else float_lanes
        )
        for index in code.range(0, blocks):
            address = panel + index * (format.size * PANEL_ROWS)
            records = tile + index * count * (spans * record)
            for first in code.range(0, PANEL_ROWS, height):
                share, own_sums = address + first * format.size, sums + first * 4
                if isinstance(format, Quantized):
                    parts = [
                        Block(task.instructions, address, first + offset, lanes)
                        for offset in range(0, height, lanes)
                    ]
                    _add_groups(format, form, parts, share, records, count, own_sums)
                else:
                    block = Block(task.instructions, address, first, height)
                    _add_floats(format, block, share, records, count, own_sums)

    # The same code is written twice, since without the loop over rows it is scheduled much better.
    with code.when(count <= 1):
        accumulate(1, PANEL_ROWS)
    with code.when(count > 1):
        accumulate(count, 2 * task.instructions.lanes)

    for index in code.range(0, count):
        row, column = task.row + index, task.part * PANEL_ROWS
        start = base.load(outputs, row * base_stride + column)
        result = sums.load(outputs, index * PANEL_ROWS).fma(scale, start)
        out.store((start <= -math.inf).where(start, result), row * out_stride + column)


def _add_groups(
    format: Quantized,
    form: Form,
    parts: list[Block],
    share: Value,
    records: Value,
    count: Operand,
    sums: Value,
) -> None:
    """Adds one block's share to the sums. `parts` are consecutive vectors of the panel's rows."""
    code, instructions = sums.code, parts[0].instructions
    record_size = record_bytes(form)
    column = 0
    for groups in zip(*map(format.groups, parts), strict=True):
        width = 4 * len(groups[0].codes)
        span, first = divmod(column, SPAN)
        _prefetch(instructions, format, len(parts) * instructions.lanes, share, column, width)
        for row in code.range(0, count):
            record = records + (row + count * span) * record_size
            terms = [record + at for at in range(0, record_size, BYTES_RECORD)]
            term_sums = [term.load(F32, SUM[first, width]) for term in terms]
            input_sum, scale = _joined(term_sums), record.load(F32, SCALE)
            for part, group in enumerate(groups):
                dot = _joined(
                    instructions.dot(group.codes, format.bits, term + first, term_sum)
                    for term, term_sum in zip(terms, term_sums, strict=True)
                )
                own_sums = sums + part * instructions.lanes * 4
                total = own_sums.load(dot.type, row * PANEL_ROWS)
                if group.offset is None:
                    total = dot.fma(group.scale * scale, total)
                else:
                    total = dot.fma(group.scale, group.offset * input_sum).fma(scale, total)
                _put(own_sums, total, row, count)
        column += width


def _joined(terms: Iterable[Value]) -> Value:
    """Adds what a record's remainders gave, if it has any, to what its first bytes gave."""
    first, *remainders = terms
    return remainders[0].fma(1 / REMAINDER_UNITS, first) if remainders else first


def _add_floats(
    format: Floating, block: Block, share: Value, records: Value, count: Operand, sums: Value
) -> None:
    for first in range(0, SPAN, _FLOAT_GROUP):
        _prefetch(block.instructions, format, block.rows, share, first, _FLOAT_GROUP)
        weights = [format.column(block, first + i) for i in range(_FLOAT_GROUP)]
        for row in sums.code.range(0, count):
            record = records + row * record_bytes(Form.FLOATS)
            total = sums.load(F32 * block.rows, row * PANEL_ROWS)
            for column, weight in enumerate(weights, first):
                total = weight.fma(record.load(F32, column), total)
            _put(sums, total, row, count)


def _put(sums: Value, total: Value, row: Value, count: Operand) -> None:
    sums.store(total, row * PANEL_ROWS)
    # With no loop between them, a block's prefetches would go out in one burst and stall.
    if not isinstance(count, Value):
        total.pin()


def _prefetch(
    instructions: InstructionSet,
    format: Floating | Quantized,
    rows: int,
    share: Value,
    column: int,
    width: int,
) -> None:
    """Prefetches as many bytes as these columns use, so that requests to memory go out evenly.

    `share` is the address of the part of a block's bytes that falls to these rows.
    """
    size = format.size * rows
    for offset in range(0, size, _LINE):
        if column <= offset * format.columns // size < column + width:
            for distance, level in instructions.prefetches:
                (share + distance + offset).prefetch(level)


def embed(
    task: Task,
    kind: Kind,
    *,
    weights: Value,
    blocks: Value,
    tokens: Value,
    scale: Value,
    out: Value,
) -> None:
    """`out = weights[token] * scale`. It decodes a vector of rows, and keeps one."""
    format, lanes = FORMATS[kind], task.instructions.lanes
    token = tokens.load(I32, task.row).to(I64)
    lane = token % lanes
    for index in task.code.range(0, blocks):
        address = weights + (token // PANEL_ROWS * blocks + index) * (format.size * PANEL_ROWS)
        block = Block(task.instructions, address, token % PANEL_ROWS - lane, lanes)
        target = out + (task.row * blocks + index) * (format.columns * 4)
        if isinstance(format, Floating):
            for column in range(format.columns):
                target.store(format.column(block, column).lane(lane) * scale, column)
            continue
        for group in format.groups(block):
            offset = 0 if group.offset is None else group.offset.lane(lane)
            for word in group.codes:
                codes = word.lane(lane).view(I8).to(F32)
                target.store(codes.fma(group.scale.lane(lane), offset) * scale)
                target += 16
