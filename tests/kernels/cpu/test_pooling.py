"""Pooling models on the CPU, against the NumPy reference."""

import ctypes
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ggufleet_kernels.cpu.native.instructions import usable_instruction_sets
from ggufleet_kernels.cpu.native.ir import VOID
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.pooling_backend import CpuPoolingBackend
from ggufleet_kernels.cpu.program import Call, Job, Program
from tests.kernels import pooling


@pytest.mark.parametrize("name", pooling.MODELS)
def test_each_model_matches_the_reference_with_the_same_bits_in_any_batch(tmp_path, name):
    model = pooling.with_a_nan_token(pooling.tiny(tmp_path, name))
    with closing(pooling.start(CpuPoolingBackend(2), model)) as backend:
        pooling.check_against_reference(backend, model, 5e-5)
        pooling.check_same_bits_in_any_batch(backend, model)
        pooling.check_nans_stay_in_their_input(backend, model)


def test_quantized_weights_stay_close_to_the_reference(tmp_path):
    model = pooling.tiny(tmp_path, "bert", Type.Q8_0)
    with closing(pooling.start(CpuPoolingBackend(2), model)) as backend:
        pooling.check_against_reference(backend, model, 0.08)  # activations are rounded to bytes
        pooling.check_same_bits_in_any_batch(backend, model)


def test_narrower_vectors_and_fewer_threads_change_no_bit(tmp_path):
    names = [instructions.name for instructions in usable_instruction_sets()]
    if "avx2" not in names[1:]:
        pytest.skip("this processor has no AVX-512 to compare with AVX2")
    model, results = pooling.tiny(tmp_path, "qwen3"), []
    for backend in (CpuPoolingBackend(2), CpuPoolingBackend(1, "avx2")):
        with closing(pooling.start(backend, model)):
            results.append(pooling.run(backend, pooling.random_inputs(model, pooling.LENGTHS)))
    np.testing.assert_array_equal(*results)


def call_back(task, *, callback):
    task.code.call(callback, VOID)


def test_a_long_input_shows_the_watchdog_progress_within_one_job():
    instructions, seen = usable_instruction_sets()[0], Counter()
    note = ctypes.CFUNCTYPE(None)(lambda: seen.update([pool.progress()]))
    job = Job(Call(call_back, callback=ctypes.cast(note, ctypes.c_void_p)))
    with closing(Pool(1, instructions)) as pool:
        pool.run(Program([[job]], instructions), 8192)
    assert (seen.total(), max(seen.values())) == (8192, 1024)
