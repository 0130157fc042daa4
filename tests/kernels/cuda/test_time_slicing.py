"""Processes that share a GPU stop each other's kernels anywhere, which pulls their blocks apart."""

import hashlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np

from ggufleet_kernels.devices import open_backend
from tests.driver import drive, make_step
from tests.kernels.cuda.layers import SHAPES, Layer

PROCESSES = 3
ROWS = 2048, 1003, 300, 100, 27, 1
ROUNDS = 60


class Stack(Layer):
    """The same layer over and over, so that a step outlasts a time slice."""

    def __init__(self, shape):
        super().__init__(shape)
        self.mixers = [(replace(self.attention), replace(self.out)) for _ in range(16)]

    def forward(self, ops):
        x = ops.embed(self.table, self.norms[0], 30.0)
        for attention, out in self.mixers:
            attended = ops.attend(ops.qkv(x, attention), attention)
            x = ops.project(x, attended, out, self.norms[1], 0.9, None)
            hidden = ops.gate_up(x, self.gate, self.up, "silu")
            x = ops.project(x, hidden, self.down, self.norms[0], 1.0, None)
        return ops.logits(x, self.head, self.usable, 1.0)


def distinct_logits(device, together):
    """A digest of each different result, for each number of rows."""
    model = Stack(SHAPES["8b-Q4_K_M"])
    tokens = np.random.default_rng(1).integers(0, model.shape.tokens, max(ROWS))
    found = {rows: set() for rows in ROWS}
    with drive(open_backend(device), model, batch_tokens=max(ROWS), sequences=8) as driver:
        (table,) = driver.page_tables([max(ROWS)])
        together.wait()
        for rows in ROWS * ROUNDS:
            _, logits = driver.run(make_step([(tokens[:rows], 0, table)], [rows - 1]))
            assert np.isfinite(logits[:, model.usable]).all()
            found[rows].add(hashlib.sha256(logits.tobytes()).digest())
    return found


def test_processes_that_share_a_gpu_all_finish_with_the_same_bits(cuda):
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(PROCESSES, spawn) as pool:
        together = manager.Barrier(PROCESSES, timeout=300)
        first, *others = pool.map(distinct_logits, [cuda] * PROCESSES, [together] * PROCESSES)
    assert all(len(digests) == 1 for digests in first.values())
    assert others == [first] * len(others)
