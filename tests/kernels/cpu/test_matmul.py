"""Every weight type on every instruction set, against the gguf package's decoders."""

import mmap
from contextlib import closing

import gguf
import numpy as np
import psutil
import pytest
from gguf import GGMLQuantizationType as Type

from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.cpu.builder import Matmul, Rows
from ggufleet_kernels.cpu.native.formats import FORMATS
from ggufleet_kernels.cpu.native.instructions import choose_instruction_set
from ggufleet_kernels.cpu.native.rows import Form
from ggufleet_kernels.cpu.packing import pack
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.program import Program
from ggufleet_kernels.cpu.recorder import Recorder
from ggufleet_kernels.cpu.storage import Storage
from ggufleet_kernels.weights import Matrix, Norm
from ggufleet_worker.model.source import WEIGHT_TYPES
from tests.kernels.cpu.oracle import FLOAT_TYPES, rounded
from tests.kernels.cuda.layers import random_matrix, set_scale

ROWS, COLUMNS = 77, 768  # two panels and a part
NORM = Norm(np.ones(COLUMNS, np.float32), 1e-5)

each_type = pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)


def record(matrix, rounding=Form.BYTES):
    storage = Storage(rounding)
    storage.reserve_weights([matrix])
    pack(matrix, storage.weights[matrix])
    shape = CacheShape([], 0, Capacity(1, 1, 1))
    return Recorder(storage, shape, shape.least())


def run(recorder, instructions, rows):
    with closing(Pool(2, instructions)) as pool:
        pool.run(Program(recorder.layers.phases, instructions), rows)


def times(matrix, vectors, instructions, rounding=Form.BYTES):
    recorder, out = record(matrix, rounding), np.zeros((len(vectors), 96), np.float32)
    recorder.layers.matmul(Rows.plain(vectors), Matmul(matrix, out))
    run(recorder, instructions, len(vectors))
    return out[:, :ROWS]


def assert_is_matmul(found, matrix, vectors):
    """To within float32's rounding of the terms, however much of them cancels."""
    weights = gguf.dequantize(matrix.data, matrix.type).astype(np.float64)
    seen = vectors if matrix.type in FLOAT_TYPES else rounded(vectors)
    errors = np.abs(found - seen @ weights.T)
    assert (errors <= 2e-6 * np.abs(seen) @ np.abs(weights).T).all()


def test_the_kernels_take_every_type_that_loads():
    assert set(FORMATS) == set(WEIGHT_TYPES)


@each_type
def test_a_matmul_is_right_and_each_row_has_the_bits_it_has_alone(kind, instructions):
    random = np.random.default_rng(0)
    matrix = random_matrix(kind, ROWS, COLUMNS, random)
    sizes = np.geomspace(1e-8, 1e8, 65)[:, None]  # two tiles and one row
    vectors = (random.standard_t(3, (65, COLUMNS)) * sizes).astype(np.float32)
    vectors[3, 32:96] = vectors[4] = 0
    found = times(matrix, vectors, instructions)
    assert_is_matmul(found, matrix, vectors)
    for rows in (slice(0, 1), slice(30, 33), slice(63, 65)):
        assert times(matrix, vectors[rows], instructions).tobytes() == found[rows].tobytes()


@pytest.mark.parametrize(
    "kind", [kind for kind in WEIGHT_TYPES if kind not in FLOAT_TYPES], ids=lambda kind: kind.name
)
def test_the_largest_codes_and_inputs_overflow_nothing(kind, instructions):
    format = FORMATS[kind]
    blocks = np.empty((ROWS, COLUMNS // format.columns, format.size), np.uint8)
    blocks[:] = np.resize([0xFF, 0x80, 0x7F, 0x01], ROWS)[:, None, None]
    blocks[..., format.shorts] = 0x2C  # fp16 scales near 1/16
    if kind == Type.MXFP4:
        blocks[..., 0] = 124
    elif kind == Type.IQ1_M:
        set_scale(blocks.reshape(-1, format.size), kind, np.array([[1 / 16]]))
    matrix = Matrix("extreme", kind, COLUMNS, blocks.reshape(ROWS, -1))
    vectors = np.float32([[1], [-1]]).repeat(COLUMNS, axis=1)
    assert_is_matmul(times(matrix, vectors, instructions), matrix, vectors)


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0, Type.Q4_K], ids=lambda kind: kind.name)
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(kind, instructions):
    matrix = random_matrix(kind, ROWS, COLUMNS, np.random.default_rng(0))
    vectors = np.ones((5, COLUMNS), np.float32)
    vectors[1:4, 700] = np.nan, np.inf, -np.inf
    finite = np.isfinite(times(matrix, vectors, instructions))
    assert finite[[0, 4]].all()
    assert not finite[1:4].any()


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_K, Type.Q6_K], ids=lambda kind: kind.name)
def test_two_bytes_keep_fifteen_bits_of_each_input(kind):
    random, instructions = np.random.default_rng(0), choose_instruction_set(None)
    matrix = random_matrix(kind, ROWS, COLUMNS, random)
    vectors = random.standard_t(3, (34, COLUMNS)).astype(np.float32)
    exact = vectors @ gguf.dequantize(matrix.data, kind).astype(np.float64).T
    found = times(matrix, vectors, instructions, Form.TWO_BYTES)
    in_bytes = rounded(vectors) @ gguf.dequantize(matrix.data, kind).astype(np.float64).T
    assert (found - exact).std() < (in_bytes - exact).std() / 100  # and 128 in theory
    assert times(matrix, vectors[:1], instructions, Form.TWO_BYTES).tobytes() == found[:1].tobytes()


@each_type
def test_an_embedding_is_the_decoded_row(kind, instructions):
    matrix = random_matrix(kind, ROWS, COLUMNS, np.random.default_rng(0))
    recorder = record(matrix)
    found = recorder.embed(matrix, NORM, 2.0).values[:ROWS]
    recorder.inputs.tokens[:ROWS] = np.arange(ROWS)[::-1]
    run(recorder, instructions, ROWS)
    np.testing.assert_array_equal(found[::-1], 2 * gguf.dequantize(matrix.data, kind))


def test_mxfp4_is_exact_from_the_smallest_scales_to_the_largest(instructions):
    matrix = random_matrix(Type.MXFP4, ROWS, 2880, np.random.default_rng(0))
    matrix.data[:, ::17] = np.resize(np.arange(1, 252), (ROWS, 90))
    recorder = record(matrix)
    found = recorder.embed(matrix, NORM, 1.0).values[:ROWS]
    recorder.inputs.tokens[:ROWS] = np.arange(ROWS)
    run(recorder, instructions, ROWS)
    np.testing.assert_array_equal(found, gguf.dequantize(matrix.data, Type.MXFP4))


def test_packing_leaves_one_copy_of_a_mapped_file_in_memory(tmp_path):
    path, size = tmp_path / "weights", 64 << 20
    path.write_bytes(b"\x01" * size)
    with path.open("rb") as file:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    before = psutil.Process().memory_info().rss
    recorder = record(Matrix("mapped", Type.F16, 2048, data.reshape(-1, 4096)))
    assert psutil.Process().memory_info().rss - before < 1.15 * size
    assert (data == 1).all()
    del recorder
