"""Gated DeltaNet against its reference, and its bits under any chunking, replay or snapshot."""

import functools

import numpy as np
import pytest

from ggufleet.step import MAX_SNAPSHOTS, NO_SLOT, STATE
from ggufleet_kernels.cuda.layout import TILE, round_up
from ggufleet_kernels.devices import open_backend
from ggufleet_kernels.reference.delta_net import new_state_cache
from ggufleet_kernels.reference.ops import ReferenceOps
from tests.driver import drive, make_step
from tests.kernels.cuda.blocks import DELTA_SHAPES, TOKENS, DeltaModel
from tests.kernels.cuda.checked import CheckedOps, assert_close

pytestmark = pytest.mark.parametrize("name", DELTA_SHAPES)
SLOTS = 48


@functools.lru_cache(1)
def model_of(name):
    return DeltaModel(DELTA_SHAPES[name])


def running(cuda, model):
    return drive(open_backend(cuda), model, batch_tokens=1024, sequences=1024, state_slots=SLOTS)


def random_tokens(*lengths):
    random = np.random.default_rng(1)
    return [random.integers(0, TOKENS, length) for length in lengths]


def step_of(*runs):
    """Each run is (all tokens, start, end, source, position, slot, settle, snapshots...)."""
    unused = [(NO_SLOT, NO_SLOT)] * MAX_SNAPSHOTS
    states = [(*run[3:7], [*run[7:], *unused][:MAX_SNAPSHOTS]) for run in runs]
    pages = np.arange(64)  # which the model never reads
    rows = [(tokens[start:end], start, pages) for tokens, start, end, *_ in runs]
    return make_step(rows, states=np.array(states, STATE))


class CheckedDeltaNet(CheckedOps):
    """For a step whose runs all start from nothing, and so can be repeated."""

    def delta_net(self, x, layer):
        out = self._run("delta_net", x[0], layer)
        matrices = layer.qkv, layer.beta, layer.alpha, layer.gate
        ends = np.cumsum([round_up(matrix.rows, TILE) for matrix in matrices])
        stored = self._read(self._storage.activations("projections", ends[-1], 2), "f2", ends[-1])
        parts = np.split(stored.astype("f4"), ends[:-1], axis=1)
        own = {matrix: part[:, : matrix.rows] for matrix, part in zip(matrices, parts, strict=True)}
        exact = [self._reference._times(matrix, x[1].normed()) for matrix in matrices]
        for index in (0, 3), (1, 2):
            found = np.hstack([own[matrices[i]] for i in index])
            assert_close(found, np.hstack([exact[i] for i in index]), "projections")

        reference = ReferenceOps(self._step, {}, states=new_state_cache([layer], 4))
        reference._times = lambda matrix, _: own[matrix]
        found = self._read_tiled(out)
        assert_close(found, reference.delta_net(x[1], layer), "DeltaNet")
        return out, found


def test_it_matches_the_reference(cuda, name):
    model, lengths = model_of(name), [1, 75, 13, 14]
    runs = [(t, 0, len(t), NO_SLOT, 0, i, len(t)) for i, t in enumerate(random_tokens(*lengths))]
    with running(cuda, model) as driver:
        model.forward(CheckedDeltaNet(driver.backend, step_of(*runs)))


def test_logits_are_the_same_bits_in_any_batch_and_chunking(cuda, name):
    tokens, *others = random_tokens(300, 700, *range(1, 41))
    with running(cuda, model_of(name)) as driver:
        (alone,) = driver.logits([tokens])
        assert np.isfinite(alone).all()
        for chunks in [1], [1, 1, 1, 5], [16], [7, 16, 31, 64, 1], [65, 128, 2]:
            np.testing.assert_array_equal(driver.logits([tokens], [chunks])[0], alone, str(chunks))
        np.testing.assert_array_equal(driver.logits([others[0], tokens])[1], alone)
        crowd = driver.logits([*others[1:], tokens], [[1]] * 40 + [[1, 1, 1, 50]])
        np.testing.assert_array_equal(crowd[-1], alone)


def test_snapshots_and_rewinds_give_the_same_bits(cuda, name):
    tokens, guesses = random_tokens(120, 120)
    with running(cuda, model_of(name)) as driver:
        (alone,) = driver.logits([tokens])
        for buffer in driver.backend.plan.storage.buffers("recurrent_state"):
            driver.backend.gpu.write(buffer.address, np.full(buffer.nbytes, 0xFF, np.uint8))

        def check(*runs):
            expected = np.concatenate([alone[start:end] for _, start, end, *_ in runs])
            np.testing.assert_array_equal(driver.run(step_of(*runs))[1], expected)

        check((tokens, 0, 47, NO_SLOT, 0, 0, 40, (16, 1), (32, 2)))
        check((tokens, 47, 90, 0, 40, 0, 90, (48, 3), (64, 4), (90, 5)))  # reads the old ring
        check(
            (tokens, 16, 17, 1, 16, 6, 16),
            (tokens, 32, 80, 2, 32, 7, 79),
            (tokens, 48, 52, 3, 48, 8, 50, (49, 9)),
            (tokens, 64, 65, 4, 64, 10, 65),
            (tokens, 64, 66, 4, 64, 11, 66),
            (tokens, 90, 91, 5, 90, 12, 90),
        )
        driver.run(step_of((guesses, 17, 25, 6, 16, 6, 17), (guesses, 80, 81, 7, 79, 7, 79)))
        check((tokens, 17, 18, 6, 17, 6, 17), (tokens, 80, 120, 7, 79, 7, 120))
        check((tokens, 49, 50, 9, 49, 9, 50), (tokens, 52, 53, 8, 50, 8, 51))
