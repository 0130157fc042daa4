"""Mixtures of experts against their reference, and their bits in any batch."""

import functools

import numpy as np
import pytest

from ggufleet.sampling import NO_TOKEN
from ggufleet_kernels.cuda.layout import TILE, round_up
from ggufleet_kernels.devices import open_backend
from tests.driver import drive, make_step
from tests.kernels.cuda.blocks import MIXTURE_SHAPES, TOKENS, MixtureModel
from tests.kernels.cuda.checked import CheckedOps, assert_close


@functools.lru_cache(1)
def model_of(name):
    return MixtureModel(MIXTURE_SHAPES[name])


class CheckedExperts(CheckedOps):
    def experts(self, x, experts, *arguments):
        new = self._run("experts", x[0], experts, *arguments)
        self._route_alike(experts, x[1].normed())
        expected = self._reference.experts(x[1], experts, *arguments)
        return self._check_residual(new, expected, "experts")

    def parallel_experts(self, x, hidden, down, block, *arguments):
        new = self._run("parallel_experts", x[0], hidden[0], down, block, *arguments)
        self._route_alike(block.experts, type(x[1])(x[1].values, block.router_norm).normed())
        expected = self._reference.parallel_experts(x[1], hidden[1], down, block, *arguments)
        return self._check_residual(new, expected, "parallel experts")

    def embed_layers(self, *arguments):
        out = self._run("embed_layers", *arguments)
        found = self._read(out.buffer, "f4", round_up(out.columns, TILE))[:, : out.columns]
        assert_close(found, self._reference.embed_layers(*arguments), "layers' embeddings")
        return out, found

    def gate_embedding(self, x, gate, embeddings, layer):
        out = self._run("gate_embedding", x[0], gate, embeddings[0], layer)
        found = self._read_tiled(out)
        assert_close(
            found, self._reference.gate_embedding(x[1], gate, embeddings[1], layer), "gate"
        )
        return out, found

    def _route_alike(self, experts, inputs):
        """Checks the router's logits, and has the reference use them in case of a near tie."""
        has_two = bool(experts.shared and experts.shared.router)
        columns = round_up(experts.count, TILE) + TILE * has_two
        stored = self._read(self._storage.activations("router logits", columns, 4), "f4", columns)
        found = stored[:, : experts.count]
        if experts.router_bias is not None:
            found = found - experts.router_bias
        times = self._reference._times
        assert_close(found.reshape(1, -1), times(experts.router, inputs).reshape(1, -1), "router")
        self._reference._times = lambda m, x: found if m is experts.router else times(m, x)


def random_tokens(*lengths):
    random = np.random.default_rng(1)
    return [random.integers(0, TOKENS, length) for length in lengths]


@pytest.mark.parametrize("name", MIXTURE_SHAPES)
def test_they_match_the_reference(cuda, name):
    model = model_of(name)
    with drive(open_backend(cuda), model, batch_tokens=16) as driver:
        step = make_step([(*random_tokens(11), 0, *driver.page_tables([11]))])
        model.forward(CheckedExperts(driver.backend, step))


@pytest.mark.parametrize("name", MIXTURE_SHAPES)
def test_logits_are_the_same_bits_in_any_batch(cuda, name):
    """With the test above, this checks the kernels of every batch size against the reference."""
    (tokens,) = random_tokens(2048)
    tokens[1000:1400] = tokens[0]  # so that some experts get many batches
    with drive(open_backend(cuda), model_of(name), batch_tokens=2048, sequences=2048) as driver:
        (alone,) = driver.logits([tokens])
        assert np.isfinite(alone).all()
        for chunks in [1, 7, 16, 31, 64], [65, 128, 129], [300, 500, 1000]:
            np.testing.assert_array_equal(driver.logits([tokens], [chunks])[0], alone, str(chunks))


@pytest.mark.parametrize("cpu_experts", [False, True])
def test_a_row_that_is_not_finite_harms_no_other(cuda, cpu_experts):
    model = MixtureModel(MIXTURE_SHAPES["odd"])
    model.table.data[TOKENS - 1] = 0xFF  # NaNs
    model.usable[TOKENS - 1] = False
    with drive(open_backend(cuda, 3, cpu_experts=cpu_experts), model, batch_tokens=16) as driver:
        (alone,) = driver.logits([range(10)])
        runs = zip([[TOKENS - 1], range(10)], [0, 0], driver.page_tables([1, 10]), strict=True)
        proposals, logits = driver.run(make_step(list(runs)))
        assert proposals["guess"][0] == NO_TOKEN
        np.testing.assert_array_equal(logits[1:], alone)
        np.testing.assert_array_equal(driver.logits([range(10)])[0], alone)
