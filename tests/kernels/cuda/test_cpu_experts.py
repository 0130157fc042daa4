"""A GPU with its routed experts on the CPU. Run with -s for the divergence from float32."""

import numpy as np
import pytest

from ggufleet_kernels.devices import open_backend
from tests.driver import drive, make_step, read
from tests.kernels.cuda.blocks import MIXTURE_SHAPES
from tests.kernels.cuda.oracle import exact_logits
from tests.kernels.cuda.test_accuracy import TEXT, check_divergence, four_layers, tokenizer_of
from tests.kernels.cuda.test_experts import model_of, random_tokens

pytestmark = pytest.mark.parametrize("cuda", ["auto", "portable"], indirect=True)


def split(cuda):
    return open_backend(cuda, threads=3, cpu_experts=True)


@pytest.mark.parametrize("name", MIXTURE_SHAPES)
def test_logits_are_near_the_gpu_s_own_and_the_same_bits_in_any_batch(cuda, name):
    model, (tokens,) = model_of(name), random_tokens(200)
    with drive(open_backend(cuda), model) as driver:
        (on_gpu,) = driver.logits([tokens])
    with drive(split(cuda), model) as driver:
        (whole,) = driver.logits([tokens])
        for chunks in [1, 7, 16, 31, 64], [65, 129]:
            np.testing.assert_array_equal(driver.logits([tokens], [chunks])[0], whole, str(chunks))
        uploaded = {buffer.name for buffer in driver.backend.plan.storage.buffers("weights")}
    assert uploaded.isdisjoint(matrix.name for matrix in model.experts.routed)
    assert model.experts.router.name in uploaded
    assert np.linalg.norm(whole - on_gpu) < 0.003 * np.linalg.norm(on_gpu)


def test_two_steps_may_be_in_flight_even_at_the_close(cuda):
    with drive(split(cuda), model_of("odd"), batch_tokens=16) as driver:
        steps = [make_step([(range(n, 2 * n), 0, *driver.page_tables([n]))]) for n in (3, 12)]
        expected = [driver.run(step)[0].tobytes() for step in steps]
        for _ in range(20):
            for step in steps:
                driver.backend.submit(step)
            assert [driver.backend.collect().tobytes() for _ in steps] == expected
        for step in steps:
            driver.backend.submit(step)


@pytest.mark.timeout(900)  # the oracle decodes every expert in NumPy
def test_four_layers_of_a_large_model_are_close_to_float32(cuda, tmp_path):
    path = four_layers("qwen35moe-35b", tmp_path)
    model = read(path, context=2048)
    tokens = tokenizer_of(path).encode(TEXT, add_bos=True, parse_control=False)[:128]
    with drive(split(cuda), model, batch_tokens=128, sequences=128, state_slots=32) as driver:
        (prompt,) = driver.logits([tokens])
        np.testing.assert_array_equal(driver.logits([tokens], [[1]])[0], prompt)
        crowd = [tokens[i : i + 8] for i in range(32)]
        np.testing.assert_array_equal(driver.logits(crowd, [[1]] * 32)[0], prompt[:8])
    check_divergence(path.name, exact_logits(model, tokens), prompt)
