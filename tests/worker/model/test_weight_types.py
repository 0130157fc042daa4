"""Every weight type, as llama.cpp's quantizer writes it."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType

from ggufleet.modelfile import read_model
from ggufleet_kernels.cpu.backend import CpuBackend
from ggufleet_worker.model.source import WEIGHT_TYPES
from tests.driver import drive, log_softmax, read
from tests.families import write_variant
from tests.kernels.cpu.oracle import ReferenceBackend
from tests.worker.model.oracles import llama_cpp_logits, run_llama_cpp

TEXT = "THE QUICK BROWN FOX JUMPS OVER 13 LAZY DOGS."
SHAPE = {"hidden_size": 256, "intermediate_size": 256}  # the K types need rows this long


def logits(backend, path, tokens):
    with drive(backend, read(path)) as driver:
        return driver.logits([tokens])[0]


def check_quantized(folder, variant, mix, *options, **shape):
    """Quantize a variant, check its logits, and return the types of its matrices."""
    path = folder / "quantized.gguf"
    source = write_variant(folder / "source.gguf", variant, **shape)
    run_llama_cpp("llama-quantize", *options, source, path, mix, 1)
    tokens, theirs = llama_cpp_logits(path, TEXT, 256, folder)
    ours = logits(CpuBackend(), path, tokens)

    matrices = [tensor for tensor in read_model(path).tensors.values() if len(tensor.shape) == 2]
    decoded = {tensor.name: gguf.dequantize(tensor.data, tensor.type) for tensor in matrices}
    twin = write_variant(folder / "decoded.gguf", variant, tensors=decoded, **shape)
    # The kernels round the inputs of quantized weights, so only the reference gives equal bits.
    exact = [logits(ReferenceBackend(), each, tokens) for each in (path, twin)]
    np.testing.assert_array_equal(*exact)

    # Some builds of llama.cpp round activations to 8 bits, so it need only be close.
    ours, theirs = log_softmax(ours), log_softmax(theirs)
    assert (np.exp(ours) * (ours - theirs)).sum(axis=1).mean() < 0.005
    return {tensor.type for tensor in matrices}


@pytest.mark.parametrize("type", WEIGHT_TYPES, ids=lambda type: type.name)
def test_each_type_runs_as_its_decoded_weights(type, tmp_path):
    # Phi-4's tensors are both sliced and reordered on loading.
    assert check_quantized(tmp_path, "phi-4", type.name, "--pure", **SHAPE) == {type}


def test_types_mix_within_a_layer_and_fall_back_on_odd_rows(tmp_path):
    types = check_quantized(tmp_path, "qwen2", "Q4_K_M", hidden_size=256, intermediate_size=160)
    assert types >= {GGMLQuantizationType[name] for name in ("Q4_K", "Q6_K", "Q5_0", "Q8_0")}
