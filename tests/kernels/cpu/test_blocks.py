"""Recurrent layers, experts and the newer kinds of attention, against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest

from ggufleet_kernels.cpu.backend import CpuBackend
from ggufleet_kernels.cpu.native.instructions import usable_instruction_sets
from tests.driver import drive
from tests.kernels.cpu.models import MODELS, TOKENS, Mixtures
from tests.kernels.cpu.oracle import ReferenceBackend, RoundingOps, errors

SEQUENCE = np.random.default_rng(1).integers(0, TOKENS, 300)  # more than a pass


def logits(backend, model, sequences=(SEQUENCE,), chunks=None):
    with drive(backend, model, batch_tokens=512, sequences=512, state_slots=3) as driver:
        return driver.logits(sequences, chunks)


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_the_references(name):
    model = MODELS[name]()
    (found,), (expected,) = (
        logits(CpuBackend(2), model),
        logits(ReferenceBackend(RoundingOps), model),
    )
    # Now and then a last bit tips an fp16 or an int8 the other way.
    assert np.median(errors(found, expected)) < 2e-5
    assert errors(found, expected).max() < (5e-3 if "quantized" in name else 5e-4)


@pytest.mark.parametrize("name", MODELS)
def test_bits_depend_on_neither_batch_nor_chunking_nor_threads(name):
    model = MODELS[name]()
    (alone,) = logits(CpuBackend(1), model)
    for threads, chunks in [(2, [[40], [1, 1, 33, 255], [7]]), (5, [[40], [300], [1]])]:
        sequences = [SEQUENCE[::-1][:40], SEQUENCE, SEQUENCE[:20]]
        _, whole, start = logits(CpuBackend(threads), model, sequences, chunks)
        assert whole.tobytes() == alone.tobytes()
        assert start.tobytes() == alone[:20].tobytes()


@pytest.mark.parametrize("name", ["hybrid", "quantized-mixtures"])
def test_avx2_gives_the_bits_of_avx512(name):
    if "avx512" not in [each.name for each in usable_instruction_sets()]:
        pytest.skip("this processor has no AVX-512")
    model = MODELS[name]()
    wide, narrow = (logits(CpuBackend(2, each), model)[0] for each in (None, "avx2"))
    assert wide.tobytes() == narrow.tobytes()


def test_of_experts_with_equal_logits_the_lowest_are_taken():
    model = Mixtures(50, 77)
    router = model.many.router
    model.many = replace(model.many, router=replace(router, order=np.arange(router.rows) % 3))
    (found,), (expected,) = (
        logits(backend, model, [SEQUENCE[:20]]) for backend in (CpuBackend(2), ReferenceBackend())
    )
    assert errors(found, expected).max() < 2e-5


@pytest.mark.parametrize("name", ["hybrid", "mixtures", "parallel"])
def test_a_row_that_is_not_finite_harms_no_other_then_or_later(name):
    model, healthy = MODELS[name](), SEQUENCE[SEQUENCE != 7][:40]
    model.table.data[7].view(np.float16)[:] = np.inf
    with drive(CpuBackend(2), model, state_slots=3) as driver:
        (expected,) = driver.logits([healthy])
        before, spoiled, after = driver.logits([healthy, [7] * 20, healthy], [[9]] * 3)
        assert np.isnan(np.delete(spoiled, 99, axis=1)).all()
        later = driver.logits([healthy] * 3, [[5]] * 3)  # one of them gets the spoiled slot
    assert {each.tobytes() for each in (before, after, *later)} == {expected.tobytes()}
