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
MIXES = {"MXFP4": "MXFP4_MOE", "IQ2_S": "IQ2_M"}  # where a type's mix has another name
ONE_BIT = {GGMLQuantizationType.IQ1_S, GGMLQuantizationType.IQ1_M}


def logits(backend, path, tokens):
    with drive(backend, read(path)) as driver:
        return driver.logits([tokens])[0]


def write_importance_matrix(path, source):
    """One that weighs all columns alike. The quantizer refuses its smallest types without any."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["uniform"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in read_model(source).tensors.values():
        writer.add_tensor(f"{tensor.name}.in_sum2", np.ones((1, tensor.shape[-1]), np.float32))
        writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def check_quantized(folder, variant, mix, *options, **shape):
    """Quantize a variant, check its logits, and return the types of its matrices."""
    path = folder / "quantized.gguf"
    source = write_variant(folder / "source.gguf", variant, **shape)
    importance = write_importance_matrix(folder / "imatrix.gguf", source)
    run_llama_cpp("llama-quantize", "--imatrix", importance, *options, source, path, mix, 1)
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


@pytest.mark.parametrize(
    "type", [type for type in WEIGHT_TYPES if type not in ONE_BIT], ids=lambda type: type.name
)
def test_each_type_runs_as_its_decoded_weights(type, tmp_path):
    # Phi-4's tensors are both sliced and reordered on loading.
    mix = MIXES.get(type.name, type.name)
    assert check_quantized(tmp_path, "phi-4", mix, "--pure", **SHAPE) == {type}


def test_the_one_bit_types_run_as_their_decoded_weights(tmp_path):
    """They share a file because the quantizer takes ten seconds to prepare their grid."""
    options = "--tensor-type", "attn=iq1_s", "--tensor-type", "ffn=iq1_m"
    assert check_quantized(tmp_path, "phi-4", "Q8_0", *options, **SHAPE) >= ONE_BIT


def test_types_mix_within_a_layer_and_fall_back_on_odd_rows(tmp_path):
    types = check_quantized(tmp_path, "qwen2", "Q4_K_M", hidden_size=256, intermediate_size=160)
    assert types >= {GGMLQuantizationType[name] for name in ("Q4_K", "Q6_K", "Q5_0", "Q8_0")}


@pytest.mark.parametrize(
    ("variant", "mix"), [("qwen3.5-moe", "Q4_K_M"), ("gemma-4-e", "Q5_0"), ("gpt-oss", "MXFP4_MOE")]
)
def test_the_quantizers_files_of_hybrids_and_experts_run(variant, mix, tmp_path):
    path = tmp_path / "quantized.gguf"
    keys = {"rope.scaling.yarn_truncate": True}  # which llama.cpp takes for granted
    source = write_variant(tmp_path / "source.gguf", variant, keys=keys, hidden_size=256)
    run_llama_cpp("llama-quantize", source, path, mix, 1)
    tokens, theirs = llama_cpp_logits(path, TEXT, 256, tmp_path)
    ours, theirs = log_softmax(logits(CpuBackend(), path, tokens)), log_softmax(theirs)
    assert (np.exp(ours) * (ours - theirs)).sum(axis=1).mean() < 0.005
