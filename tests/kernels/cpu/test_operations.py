"""A whole layer against the NumPy reference, and the same bits however it is run."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ggufleet.errors import DeviceError
from ggufleet_kernels.cpu.backend import CpuBackend
from ggufleet_kernels.cpu.native import instructions as sets
from ggufleet_kernels.cpu.native.instructions import InstructionSet, usable_instruction_sets
from tests.driver import drive, read
from tests.kernels.cpu.oracle import ReferenceBackend, RoundingOps, errors
from tests.kernels.cuda.layers import Layer, Shape
from tests.tiny import write_tiny_model

LENGTH = 300  # more than a pass, and than a chunk of scores
F16 = (Type.F16,)
SHAPES = {
    "grouped": Shape(96, 160, 8, 2, 64, F16, tokens=101),
    "window": Shape(64, 96, 2, 2, 80, F16, tokens=101, extras=True, window=37),
    "long-window": Shape(64, 96, 8, 1, 32, F16, tokens=101, extras=True, window=270),
    "q8_0-cache": Shape(64, 96, 6, 2, 96, F16, tokens=101, window=100, kv_type="q8_0"),
    "mixed": Shape(256, 256, 8, 2, 64, (Type.Q4_K, Type.F16, Type.Q8_0, Type.Q6_K), tokens=101),
}
TOKENS = np.random.default_rng(1).integers(0, 101, LENGTH)


def logits(backend, layer, sequences=(TOKENS,), chunks=None):
    limits = {"batch_tokens": 512, "sequences": 512, "kv_type": layer.shape.kv_type}
    with drive(backend, layer, **limits) as driver:
        return driver.logits(sequences, chunks)


@pytest.mark.parametrize("name", SHAPES)
def test_logits_equal_the_references(name, instructions):
    layer = Layer(SHAPES[name])
    (found,) = logits(CpuBackend(2, instructions.name), layer)
    (expected,) = logits(ReferenceBackend(RoundingOps), layer)
    # Now and then a last bit tips an fp16 or an int8 the other way.
    assert np.median(errors(found, expected)) < 2e-5
    assert errors(found, expected).max() < (5e-3 if name == "mixed" else 5e-4)


def test_sizes_that_fill_no_vector_equal_the_reference(tmp_path, instructions):
    sizes = {"width": 50, "ffn": 77, "heads": 3, "kv_heads": 1, "head_size": 10}
    model, results = read(write_tiny_model(tmp_path / "odd.gguf", **sizes)), []
    for backend in (CpuBackend(1, instructions.name), ReferenceBackend()):
        with drive(backend, model) as driver:
            results += driver.logits([TOKENS[:50]])
    assert errors(*results).max() < 5e-4


@pytest.mark.parametrize("name", SHAPES)
def test_bits_depend_on_neither_batch_nor_chunking_nor_threads(name, instructions):
    layer = Layer(SHAPES[name])
    (alone,) = logits(CpuBackend(1, instructions.name), layer)
    for threads, chunks in [(2, [[40], [1, 1, 33, 255], [7]]), (5, [[40], [LENGTH], [1]])]:
        sequences = [TOKENS[::-1][:40], TOKENS, TOKENS[:20]]
        _, whole, start = logits(CpuBackend(threads, instructions.name), layer, sequences, chunks)
        assert whole.tobytes() == alone.tobytes()
        assert start.tobytes() == alone[:20].tobytes()


@pytest.mark.parametrize("name", SHAPES)
def test_instruction_sets_with_fused_multiply_add_give_the_same_bits(name, monkeypatch):
    fused = [
        each
        for each in usable_instruction_sets()
        if "fma" in each.features or each.architecture == "aarch64"
    ]
    if any(each.name == "avx2" for each in fused):  # the portable operations, at AVX-512's width
        fused.append(InstructionSet("wide", "x86_64", 16, ("fma", "f16c")))
    if len(fused) < 2:
        pytest.skip("this processor has no two sets with a fused multiply-add")
    monkeypatch.setattr(sets, "INSTRUCTION_SETS", fused)
    layer = Layer(SHAPES[name])
    assert len({logits(CpuBackend(2, each.name), layer)[0].tobytes() for each in fused}) == 1


def test_a_q8_0_cache_takes_17_bytes_for_every_32_elements():
    layer, sizes = Layer(SHAPES["grouped"]), []
    for kv_type in ("q8_0", "f16"):
        with drive(CpuBackend(), layer, kv_type=kv_type) as driver:
            sizes.append(driver.backend.memory()["kv_cache"])
    assert sizes == [4096 * 2 * 2 * 68, 4096 * 2 * 2 * 128]


def test_a_q8_0_cache_is_refused_for_heads_that_blocks_do_not_divide():
    with (
        pytest.raises(DeviceError, match=r"multiple of 32 wide.* are 80; use --kv-type f16"),
        drive(CpuBackend(), Layer(SHAPES["window"]), kv_type="q8_0"),
    ):
        pass
