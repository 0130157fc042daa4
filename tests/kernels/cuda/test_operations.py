"""Each operation against its CPU reference, and every batch size against every other."""

import functools

import gguf
import numpy as np
import pytest

from ggufleet_kernels.cuda.layout import TYPES
from ggufleet_kernels.devices import open_backend
from tests.driver import drive, make_step
from tests.kernels.cuda.checked import CheckedOps
from tests.kernels.cuda.layers import SHAPES, Layer, Shape


@functools.lru_cache(1)
def layer_of(name):
    return Layer(SHAPES[name])


def random_tokens(layer, *lengths):
    random = np.random.default_rng(1)
    return [random.integers(0, layer.shape.tokens, length) for length in lengths]


def running(cuda, layer):
    limits = {"batch_tokens": 2048, "sequences": 2048, "kv_type": layer.shape.kv_type}
    return drive(open_backend(cuda), layer, **limits)


def fill_cache_with_nan(backend):
    backend.gpu.write(backend.kv_cache, np.full(backend.memory()["kv_cache"], 0xFF, np.uint8))


@pytest.mark.parametrize("name", SHAPES)
def test_operations_match_the_reference(cuda, name):
    layer = layer_of(name)
    # (tokens already cached, new tokens): on and around the edges of pages, tiles and segments.
    spans = [(0, 1), (0, 37), (255, 1), (256, 1), (240, 21), (701, 1), (575, 3), (509, 7)]
    sequences = random_tokens(layer, *map(sum, spans))
    with running(cuda, layer) as driver:
        fill_cache_with_nan(driver.backend)
        tables = driver.page_tables(map(sum, spans))
        runs = []
        for (cached, _), tokens, table in zip(spans, sequences, tables, strict=True):
            if cached:
                driver.run(make_step([(tokens[:cached], 0, table)], []))
            runs.append((tokens[cached:], cached, table))
        layer.forward(CheckedOps(driver.backend, make_step(runs, [0, 5, 37, 38, 39, 60, 61, 64])))


@pytest.mark.parametrize("name", SHAPES)
def test_logits_are_the_same_bits_in_any_batch_and_chunking(cuda, name):
    """With the test above, this checks the kernels of every batch size against the reference."""
    layer = layer_of(name)
    tokens, *others = random_tokens(layer, 600, 1448, *range(1, 41))
    with running(cuda, layer) as driver:
        (alone,) = driver.logits([tokens])
        assert np.isfinite(alone[:, layer.usable]).all()
        for chunks in [1, 1, 1, 5], [16], [7, 16, 31, 64, 1], [65, 128, 129], [300], [500]:
            np.testing.assert_array_equal(driver.logits([tokens], [chunks])[0], alone, str(chunks))
        np.testing.assert_array_equal(driver.logits([others[0], tokens])[1], alone)
        # So many rows that wide tiles change hands, and the last one is only partly full.
        np.testing.assert_array_equal(driver.logits([others[0][:801], tokens])[1], alone)
        short_runs = [254, 5, 1, 250, 8, 1, 81]  # with split-KV, in steps that have a prompt
        beside = driver.logits([others[0], tokens], [[200], short_runs])
        np.testing.assert_array_equal(beside[1], alone)
        crowd = driver.logits([*others[1:], tokens], [[1]] * 40 + [[1, 1, 50]])
        np.testing.assert_array_equal(crowd[-1], alone)

    # With few sequences, the model's tail runs on the sampled rows alone.
    limits = {"batch_tokens": 384, "sequences": 8, "kv_type": layer.shape.kv_type}
    with drive(open_backend(cuda), layer, **limits) as driver:
        batch, chunks = [others[0], tokens[:507], tokens], [[150], [169], [60]]
        _, *ends = driver.logits(batch, chunks, every_row=False)
    np.testing.assert_array_equal(ends, alone[[506, 599]])


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_weights_decode_as_the_gguf_package_decodes_them(cuda, kind):
    layer = Layer(Shape(512, 256, 4, 4, 64, (kind,), tokens=200))
    with drive(open_backend(cuda), layer, batch_tokens=16) as driver:
        tokens = np.arange(16) * 13  # every row of a strip, and every strip of a tile
        step = make_step([(tokens, 0, driver.page_tables([16])[0])])
        checked = CheckedOps(driver.backend, step)
        _, found = checked.embed(layer.table, layer.norms[0], 30.0)
        layer.forward(checked)
    expected = gguf.dequantize(layer.table.data[tokens], kind)
    # A scale, a minimum and the weight are each rounded to a half, and nothing else differs.
    limit = 3 * 2.0**-11 * np.abs(expected).max()
    np.testing.assert_allclose(found.values / 30, expected, rtol=0, atol=limit)
