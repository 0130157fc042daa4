"""Whole models on the GPU, as the engine runs them."""

import gc
from contextlib import closing

import numpy as np
import psutil
import pytest
from gguf import GGMLQuantizationType

from ggufleet.errors import DeviceError
from ggufleet.sampling import NO_TOKEN
from ggufleet_kernels.devices import examine_gpus, open_backend
from tests.driver import drive, make_step, read
from tests.families import LENGTH, VARIANTS, write_variant
from tests.kernels.cuda.layers import SHAPES, Layer
from tests.kernels.cuda.oracle import exact_logits
from tests.tiny import TOKENS


@pytest.mark.parametrize("cuda", ["auto", "ada"], indirect=True)
@pytest.mark.parametrize("name", VARIANTS)
def test_every_family_agrees_with_the_reference(cuda, name, tmp_path):
    model = read(write_variant(tmp_path / "model.gguf", name, type=GGMLQuantizationType.F16))
    tokens = np.random.default_rng(0).integers(0, len(TOKENS), LENGTH)
    with drive(open_backend(cuda), model, batch_tokens=8) as driver:
        (found,) = driver.logits([tokens], [[8, 1]])
    np.testing.assert_allclose(found, exact_logits(model, tokens), rtol=0, atol=0.05)


def test_a_step_can_be_fed_guesses_that_the_host_has_not_seen(cuda):
    layer, prompts = Layer(SHAPES["odd"]), [[5, 6, 7], [8], [9, 10]]
    with drive(open_backend(cuda), layer, batch_tokens=8) as driver:
        expected, _ = driver.generate(prompts, 30)
        backend, tables, found = driver.backend, driver.page_tables([40] * 3), []
        backend.submit(make_step(list(zip(prompts, [0] * 3, tables, strict=True)), [2, 3, 5]))
        for done in range(30):
            runs = [([~i], len(prompts[i]) + done, tables[i]) for i in range(3)]
            backend.submit(make_step(runs))
            found.append(backend.collect()["guess"])
        backend.collect()
    np.testing.assert_array_equal(np.transpose(found), expected)


def test_a_sequence_that_is_not_finite_harms_no_other(cuda):
    layer = Layer(SHAPES["odd"])
    layer.table.data[13] = 0xFF  # NaNs
    sound, broken = list(range(20, 50)), [1, 2, 13, *range(50, 77)]
    with drive(open_backend(cuda), layer, batch_tokens=64, kv_tokens=64) as driver:
        (alone,) = driver.logits([sound])
        runs = zip([broken, sound], [0, 0], driver.page_tables([30, 30]), strict=True)
        proposals, logits = driver.run(make_step(list(runs)))
        assert proposals["guess"][29] == NO_TOKEN
        np.testing.assert_array_equal(logits[30:], alone)
        driver.logits([broken, broken])  # now every page holds NaNs
        np.testing.assert_array_equal(driver.logits([sound], [[1, 4]])[0], alone)


def test_a_prompt_shows_its_progress_by_the_layer(cuda):
    with drive(open_backend(cuda), Layer(SHAPES["odd"]), batch_tokens=8) as driver:
        driver.logits([[1, 2, 3]], every_row=False)  # or it would pass for a run of drafts
        (cache,) = driver.backend.plan.storage.buffers("kv_cache")
        assert driver.backend.progress() == cache.address


def test_values_beyond_fp16_are_carried(cuda):
    layer = Layer(SHAPES["smollm2"])
    layer.norms[1].gain[:] *= 300  # the hidden layer, and then the residual stream, pass 65,504
    tokens = np.arange(8)
    with drive(open_backend(cuda), layer, batch_tokens=8) as driver:
        (found,) = driver.logits([tokens])
    expected = exact_logits(layer, tokens)[:, layer.usable]
    np.testing.assert_allclose(found[:, layer.usable], expected, rtol=0, atol=0.01 * expected.std())


@pytest.mark.parametrize("cuda", ["auto"], indirect=True)
def test_loading_and_closing_gives_all_memory_back(cuda):
    """Device memory is the whole GPU's, so nothing else may be using it."""
    layer, watcher = Layer(SHAPES["smollm2"]), open_backend(cuda)

    def cycle():
        with drive(open_backend(cuda), layer, batch_tokens=8) as driver:
            driver.generate([[1, 2]], 2)
        del driver
        gc.collect()
        return watcher.gpu.free_and_total()[0], psutil.Process().memory_info().rss

    (free, resident), *_, (free_after, resident_after) = [cycle() for _ in range(22)][1:]
    watcher.close()
    assert free_after == free
    assert resident_after < resident + 16 * 2**20  # a single load takes over 32 MiB


@pytest.mark.parametrize("cuda", ["auto"], indirect=True)
def test_a_gpu_that_shares_the_hosts_memory_may_use_the_page_cache(cuda, monkeypatch):
    monkeypatch.setattr("pycuda.driver.Device.integrated", 1, raising=False)
    monkeypatch.setattr("ggufleet_kernels.cuda.gpu.available_memory", lambda: 12345)
    with closing(open_backend(cuda)) as backend:
        assert backend.gpu.free_and_total()[0] == 12345


def test_a_failed_allocation_names_its_purpose_and_size(cuda):
    backend = open_backend(cuda)
    with pytest.raises(DeviceError, match="no room for 1,048,576 MiB of test"):
        backend.gpu.allocate(2**40, "test")
    backend.close()


def test_the_doctor_runs_a_kernel(cuda):
    assert "a test kernel ran" in dict(examine_gpus())["kernels"]
