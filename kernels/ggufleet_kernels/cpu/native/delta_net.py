"""The Gated DeltaNet kernel, and the layout of its slots of state.

Prompts, decoding and replay all go through one token-by-token recurrence, so they give the same
bits. A layer's slot is its ring of inputs and then its state, which is [V head, block of columns,
element of k, column]. Each lane works on one column, so the recurrence sums nothing across lanes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from ggufleet.step import CONV_TAPS, MAX_SNAPSHOTS, NO_SLOT, STATE, STATE_RING
from ggufleet_kernels.cpu.native.ir import F32, I32, I64, Operand, Type, Value, Variable
from ggufleet_kernels.cpu.native.kernel import Task
from ggufleet_kernels.cpu.native.maths import exp, inverse_rms, softplus, sqrt, times_sigmoid
from ggufleet_kernels.cpu.native.rows import SPAN, padded
from ggufleet_kernels.weights import DeltaNet

RUN = np.dtype([("start", "<i4"), ("count", "<i4"), ("state", STATE)])
"""A pass has one for each row. `count` is 0 unless the row is the first of its run in that pass."""

_HISTORY = CONV_TAPS - 1
_L2_EPSILON = 1e-6


@dataclass(frozen=True)
class DeltaHeads:
    """The shape of a DeltaNet layer. A row of its inputs is qkv, beta and alpha, each padded."""

    size: int
    count: int
    key_count: int

    @classmethod
    def of(cls, layer: DeltaNet) -> "DeltaHeads":
        return cls(layer.head_size, layer.heads, layer.key_heads)

    @property
    def channels(self) -> int:
        return (2 * self.key_count + self.count) * self.size

    @property
    def beta_column(self) -> int:
        return padded(self.channels)

    @property
    def alpha_column(self) -> int:
        return self.beta_column + padded(self.count)

    @property
    def input_width(self) -> int:
        return self.alpha_column + padded(self.count)

    @property
    def slot_bytes(self) -> int:
        return 4 * padded(STATE_RING * self.input_width + self.count * self.size**2)

    @property
    def vector(self) -> Type:
        return F32 * math.gcd(self.size, SPAN)

    def ring_entry(self, slots: Value, slot: Value, position: Value) -> Value:
        return slots + slot * self.slot_bytes + position % STATE_RING * (4 * self.input_width)

    def state(self, slots: Value, slot: Value, head: Value) -> Value:
        before = head * self.size**2 + STATE_RING * self.input_width
        return slots + slot * self.slot_bytes + before * 4


class _Run:
    """Reads a RUN record, whose fields are all 32-bit words."""

    def __init__(self, record: Value) -> None:
        words = [record.load(I32, index).to(I64) for index in range(RUN.itemsize // 4)]
        self.start, self.count, self.source, self.position, self.slot, self.settle = words[:6]
        self.end = self.start + self.count
        self._snapshots = record + 6 * 4

    def saves(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over (tokens seen, slot, end of the ring's inputs) of each state to be written.

        The run's own slot comes last, since its ring may hold inputs that a snapshot needs.
        """
        code = self.start.code
        for index in code.range(0, MAX_SNAPSHOTS + 1):
            own, entry = index.equals(MAX_SNAPSHOTS), index % MAX_SNAPSHOTS * 2
            seen = own.where(self.settle, self._snapshots.load(I32, entry).to(I64))
            slot = own.where(self.slot, self._snapshots.load(I32, entry + 1).to(I64))
            with code.when(slot > NO_SLOT):
                yield seen, slot, own.where(self.end, seen)


def delta_net(
    task: Task,
    heads: DeltaHeads,
    *,
    runs: Value,
    inputs: Value,
    zeros: Value,
    gate: Value,
    conv: Value,
    decay_rate: Value,
    decay_bias: Value,
    gain: Value,
    epsilon: Value,
    slots: Value,
    out: Value,
) -> None:
    """Takes one run through one key head and all the V heads that share it.

    No other task then touches those channels of the ring, so it can be updated in place. `conv` is
    [tap, channel], and `zeros` stands for the inputs before a sequence's start.
    """
    code, size, vector = task.code, heads.size, heads.vector
    run = _Run(runs + task.row * RUN.itemsize)
    q, k, v, mixed = (code.allocate(F32, size) for _ in range(4))
    state = code.allocate(F32, size * size)

    def inputs_at(position: Value) -> Value:
        own = inputs + (task.row + position - run.start) * (4 * heads.input_width)
        earlier = (position < 0).where(zeros, heads.ring_entry(slots, run.source, position))
        return (position < run.start).where(earlier, own)

    def save_state(head: Value, seen: Value) -> None:
        for wanted, slot, _ in run.saves():
            unchanged = slot.equals(run.source) & seen.equals(run.position)
            with code.when(wanted.equals(seen) & unchanged.equals(0)):
                _copy(state, heads.state(slots, slot, head), size * size, vector)

    def advance(head: Value, position: Value) -> None:
        taps = [inputs_at(position + (tap - _HISTORY)) for tap in range(CONV_TAPS)]
        _convolve(heads, taps, conv, task.part * size, q)
        _convolve(heads, taps, conv, (task.part + heads.key_count) * size, k)
        _convolve(heads, taps, conv, (head + 2 * heads.key_count) * size, v)
        _normalize(heads, q, size**-0.5)
        _normalize(heads, k, 1)
        beta, alpha = (
            taps[-1].load(F32, head + at) for at in (heads.beta_column, heads.alpha_column)
        )
        strength = times_sigmoid(code.value(1, F32), beta)
        decay = exp(decay_rate.load(F32, head) * softplus(alpha + decay_bias.load(F32, head)))
        _update(heads, state, q, k, v, strength, decay, mixed)

    def write_output(head: Value, position: Value) -> None:
        first = (task.row + position - run.start) * padded(heads.count * size) + head * size
        factor = inverse_rms(mixed, code.value(size), vector.lanes, epsilon)
        for element in code.range(0, size, vector.lanes):
            normed = mixed.load(vector, element) * factor * gain.load(vector, element)
            logits = gate.load(vector, first + element)
            out.store(normed * times_sigmoid(logits, logits), first + element)

    with code.when(run.count > 0):
        for head in code.range(task.part, heads.count, heads.key_count):
            with code.when(run.source <= NO_SLOT):
                for index in code.range(0, size * size, vector.lanes):
                    state.store(code.value(0, vector), index)
            with code.when(run.source > NO_SLOT):
                _copy(heads.state(slots, run.source, head), state, size * size, vector)
            for position in code.range(run.position, run.end + 1):
                save_state(head, position)
                with code.when(position < run.end):
                    advance(head, position)
                    with code.when(position >= run.start):
                        write_output(head, position)
        _save_inputs(task, heads, run, slots, inputs_at)


def _convolve(
    heads: DeltaHeads, taps: list[Value], conv: Value, channel: Value, out: Value
) -> None:
    """Writes the SiLU of one head's convolution, over the rows of inputs that `taps` point to."""
    for element in out.code.range(0, heads.size, heads.vector.lanes):
        total, at = out.code.value(0, heads.vector), channel + element
        for tap, row in enumerate(taps):
            weights = conv.load(heads.vector, at + tap * heads.channels)
            total = row.load(heads.vector, at).fma(weights, total)
        out.store(times_sigmoid(total, total), element)


def _normalize(heads: DeltaHeads, head: Value, length: float) -> None:
    """Scales a head in place to this Euclidean length."""
    code, vector = head.code, heads.vector
    squares = Variable(code.value(0, vector))
    for element in code.range(0, heads.size, vector.lanes):
        x = head.load(vector, element)
        squares.set(x.fma(x, squares.get()))
    factor = code.value(length, F32) / sqrt(squares.get().sum() + _L2_EPSILON)
    for element in code.range(0, heads.size, vector.lanes):
        head.store(head.load(vector, element) * factor, element)


def _update(
    heads: DeltaHeads,
    state: Value,
    q: Value,
    k: Value,
    v: Value,
    strength: Value,
    decay: Value,
    out: Value,
) -> None:
    """Applies the delta rule for one token, and writes `q @ S`."""
    code, vector = state.code, heads.vector
    chains = math.gcd(heads.size, 2)  # with one sum, each addition would wait for the last

    def weighted_sum(weights: Value, row_at: Callable[[Value], Value]) -> Value:
        sums = [Variable(code.value(0, vector)) for _ in range(chains)]
        for first in code.range(0, heads.size, chains):
            for i, total in enumerate(sums):
                total.set(row_at(first + i).fma(weights.load(F32, first + i), total.get()))
        return reduce(add, (total.get() for total in sums))

    def update_block(column: Value) -> None:
        block = state + column * (4 * heads.size)
        recalled = weighted_sum(k, lambda i: block.load(vector, i * vector.lanes))
        delta = (v.load(vector, column) - recalled * decay) * strength

        def updated_row(i: Value) -> Value:
            row = delta.fma(k.load(F32, i), block.load(vector, i * vector.lanes) * decay)
            block.store(row, i * vector.lanes)
            return row

        out.store(weighted_sum(q, updated_row), column)

    for column in code.range(0, heads.size, vector.lanes):
        update_block(column)


def _save_inputs(
    task: Task, heads: DeltaHeads, run: _Run, slots: Value, inputs_at: Callable[[Value], Value]
) -> None:
    """Writes the task's channels to the ring of each slot that the run saves to."""
    code, size = task.code, heads.size
    for seen, slot, end in run.saves():
        first = (seen - _HISTORY).at_least(slot.equals(run.source).where(run.start, 0))
        for position in code.range(first, end):
            source, target = inputs_at(position), heads.ring_entry(slots, slot, position)
            # The heads of q, of k and of v that belong to one key head are all key_count apart.
            for head in code.range(task.part, heads.channels // size, heads.key_count):
                _copy(source + head * (4 * size), target + head * (4 * size), size, heads.vector)
            for head in code.range(task.part, heads.count, heads.key_count):
                for column in heads.beta_column, heads.alpha_column:
                    target.store(source.load(F32, head + column), head + column)


def _copy(source: Value, target: Value, floats: Operand, vector: Type) -> None:
    for index in source.code.range(0, floats, vector.lanes):
        target.store(source.load(vector, index), index)
