"""Runs a step on the GPU an operation at a time, and checks each against the CPU's."""

import numpy as np

from ggufleet.step import PAGE_TOKENS
from ggufleet_kernels.cache_shape import page_bytes
from ggufleet_kernels.cuda.builder import GraphBuilder
from ggufleet_kernels.cuda.layout import TILE, round_up
from ggufleet_kernels.cuda.plan import Size
from ggufleet_kernels.cuda.recorder import Recorder
from ggufleet_kernels.reference.elementwise import sigmoid
from ggufleet_kernels.reference.kv_cache import Q8_0, new_kv_cache
from ggufleet_kernels.reference.ops import ReferenceOps, Residual

# Rounding to a half is off by 3e-4 at most in the mean. An operation does it up to four times: to
# its input, a block's scale, a weight and its output.
TOLERANCE = 1.2e-3


def assert_close(found, expected, what):
    """Row by row, so that one bad row cannot hide among many."""
    found, expected = (a.astype(np.float64).reshape(len(a), -1) for a in (found, expected))
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert (errors < TOLERANCE).all(), f"{what}: row {errors.argmax()} is off by {errors.max():.2g}"


class CheckedOps:
    """Ops whose reference is always given the GPU's own input, so that errors do not add up."""

    def __init__(self, backend, step):
        # This leaves the step's inputs on the device. Its outputs are overwritten below.
        backend.submit(step)
        backend.collect()
        self._gpu, self._storage, self._step = backend.gpu, backend.plan.storage, step
        self._rows = len(step.tokens)
        self._recorder = Recorder(GraphBuilder(self._storage, self._gpu.target, *Size.of(step)))
        self._layout = backend.layout
        self._cache = {}
        self._reference = ReferenceOps(step, self._cache)

    def embed(self, table, norm, scale):
        x = self._run("embed", table, norm, scale)
        return self._check_residual(x, self._reference.embed(table, norm, scale), "embed")

    def qkv(self, x, attention):
        if attention.kv_source:
            return self._check_queries(x, attention, self._reference.qkv(x[1], attention))
        offsets = self._step.table_offsets(attention.window)
        runs = zip(self._step.starts, self._step.counts, offsets, strict=True)
        positions = [(np.arange(start, start + count), table) for start, count, table in runs]
        pages = np.concatenate(
            [self._step.pages[table + p // PAGE_TOKENS] for p, table in positions]
        )
        slots = pages * PAGE_TOKENS + np.concatenate([p for p, _ in positions]) % PAGE_TOKENS
        self._cache |= new_kv_cache([attention], pages.max() + 1)
        expected = self._reference.qkv(x[1], attention)
        expected_kv = self._cache[attention][slots]

        q = self._check_queries(x, attention, expected)
        self._cache[attention] = self._read_cache(attention)
        kv = self._cache[attention][slots]
        if kv.dtype == Q8_0:
            # Half a step is the format's own error. The arithmetic before it adds under a quarter.
            steps = expected_kv.reshape(kv["codes"].shape) / kv["scale"][..., None].astype("f4")
            np.testing.assert_allclose(kv["codes"], steps, rtol=0, atol=0.75)
            assert (np.abs(kv["codes"]).max(axis=-1) == 127).all()
        else:
            assert_close(kv, expected_kv, "K and V")
        return q

    def _check_queries(self, x, attention, expected):
        q, size = self._run("qkv", x[0], attention), attention.q.rows
        found = self._read(q.buffer, np.float16, q.columns).astype(np.float32)
        assert_close(found[:, :size], expected[:, :size], "Q")
        if attention.gate:  # The GPU keeps its sigmoids, and the reference its logits.
            assert_close(found[:, size:], sigmoid(expected[:, size:]), "gate")
            found[:, size:] = expected[:, size:]
        return q, found

    def attend(self, q, attention):
        out = self._run("attend", q[0], attention)
        found = self._read_tiled(out)
        assert_close(found, self._reference.attend(q[1], attention), "attention")
        return out, found

    def gate_up(self, x, *arguments):
        out = self._run("gate_up", x[0], *arguments)
        found = self._read_tiled(out)
        assert_close(found, self._reference.gate_up(x[1], *arguments), "gate and up")
        return out, found

    def project(self, x, inputs, *arguments):
        new = self._run("project", x[0], inputs[0], *arguments)
        expected = self._reference.project(x[1], inputs[1], *arguments)
        return self._check_residual(new, expected, "projection")

    def logits(self, x, weight, usable, *scaling):
        out = self._run("logits", x[0], weight, usable, *scaling)
        found = self._read(
            out.buffer, np.float32, round_up(out.columns, TILE), len(self._step.sampled_rows)
        )
        expected = self._reference.logits(x[1], weight, usable, *scaling)
        assert_close(found[:, np.flatnonzero(usable)], expected[:, usable], "logits")
        assert np.isneginf(np.delete(found, np.flatnonzero(usable), axis=1)).all()

    def _run(self, operation, *arguments):
        done = len(self._recorder.graph.launches)
        value = getattr(self._recorder, operation)(*arguments)
        if operation not in ("project", "experts", "parallel_experts"):  # which update their input
            self._gpu.write(value.buffer.address, self._poison(value, operation))
        self._gpu.run(self._recorder.graph.launches[done:])
        return value

    def _poison(self, value, operation):
        """NaNs, but for the padding of tiled fp16, which is never written and must stay zero."""
        if operation not in ("attend", "gate_up", "delta_net", "gate_embedding"):
            return np.full(value.buffer.nbytes, 0xFF, np.uint8)
        stored = np.zeros(value.buffer.nbytes // 2, np.float16)
        stored[self._tiled(value.columns)] = np.nan
        return stored

    def _check_residual(self, x, expected, what):
        buffer = self._storage.activations("residual", x.columns, 4)
        found = self._read(buffer, np.float32, round_up(x.columns, TILE))[:, : x.columns]
        assert_close(found, expected.values, what)
        return x, Residual(found, expected.norm)

    def _read(self, buffer, dtype, columns, rows=None):
        array = np.empty((rows or self._rows, columns), dtype)
        self._gpu.read(buffer.address, array)
        return array

    def _tiled(self, columns):
        row, column = np.ogrid[: self._rows, :columns]
        within = row // 8 * 1024 + (column & 64) * 8 + row % 8 * 64 + (column % 64 ^ row % 8 * 8)
        return column // 128 * self._storage.rows * 128 + within

    def _read_tiled(self, value):
        (stored,) = self._read(value.buffer, np.float16, value.buffer.nbytes // 2, 1)
        return stored[self._tiled(value.columns)].astype(np.float32) * value.scale

    def _read_cache(self, attention):
        """A layer's cache, as the reference keeps one."""
        buffer, size = self._storage.cache(attention), min(attention.head_size, 256)
        (_,) = self._layout.groups  # so that a block is one page
        each = page_bytes(attention, self._storage.capacity.kv_type)
        stride = self._storage.cache_shape.page_stride(attention)
        raw = self._read(buffer, np.uint8, stride, self._layout.blocks)[:, :each].ravel()
        each_page = -1, attention.kv_heads, 2, attention.head_size // size
        if self._storage.capacity.kv_type == "f16":
            blocks = raw.view(np.float16).reshape(*each_page, PAGE_TOKENS // 8, size // 8, 8, 8)
            pages = blocks.swapaxes(-2, -3).reshape(*each_page, PAGE_TOKENS, size)
        else:
            runs = PAGE_TOKENS, size // 32
            stored = raw.view([("codes", "u1", (*runs, 32)), ("scales", "f2", runs)]).reshape(
                each_page
            )
            pages = np.empty(stored["scales"].shape, Q8_0)
            pages["scale"], pages["codes"] = stored["scales"], (stored["codes"] ^ 128).view("i1")
        by_slot = pages.transpose(0, 4, 2, 1, 3, 5)
        return by_slot.reshape(len(pages) * PAGE_TOKENS, 2, attention.kv_heads, -1)
