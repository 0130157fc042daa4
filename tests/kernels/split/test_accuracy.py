"""Splits on a GPU, with real weights and at large models' shapes. Run with -s for figures."""

import numpy as np
import pytest

from ggufleet_kernels.devices import open_backend
from tests.driver import drive, read
from tests.kernels.cuda.oracle import exact_logits
from tests.kernels.cuda.test_accuracy import TEXT, check_divergence, four_layers, tokenizer_of
from tests.splits import first_gpu

LENGTH = 384


@pytest.fixture(scope="module", params=["smollm2", "8b", "qwen35-27b", "qwen35moe-35b"])
def path(request, tmp_path_factory):
    first_gpu()
    if request.param == "smollm2":
        yield request.getfixturevalue("smollm2")
    else:
        yield (path := four_layers(request.param, tmp_path_factory.mktemp("models")))
        path.unlink()


def text_logits(backend, model, tokens):
    """Those of a prompt, once they are seen to be those of decoding, alone and in a crowd."""
    with drive(backend, model, batch_tokens=LENGTH, sequences=LENGTH, state_slots=64) as driver:
        (prompt,) = driver.logits([tokens])
        np.testing.assert_array_equal(driver.logits([tokens[:32]], [[1]])[0], prompt[:32])
        crowd = [tokens[i : i + 4] for i in range(64)]
        np.testing.assert_array_equal(driver.logits(crowd, [[1]] * 64)[0], prompt[:4])
    return prompt


def model_and_text(path):
    tokens = tokenizer_of(path).encode(TEXT, add_bos=True, parse_control=False)
    return read(path, context=2048), tokens[:LENGTH]


def test_a_gpu_named_twice_gives_the_bits_of_one(path):
    gpu, (model, tokens) = first_gpu(), model_and_text(path)
    whole = text_logits(open_backend(gpu), model, tokens)
    np.testing.assert_array_equal(text_logits(open_backend(f"{gpu},{gpu}"), model, tokens), whole)


@pytest.mark.timeout(900)  # the oracle decodes every expert in NumPy
def test_half_of_the_layers_on_the_cpu_are_close_to_float32(path):
    model, tokens = model_and_text(path)
    found = text_logits(open_backend(first_gpu(), None, len(model.layers) // 2), model, tokens)
    check_divergence(f"{path.name}, half on the CPU", exact_logits(model, tokens), found)
