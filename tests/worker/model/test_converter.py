"""llama.cpp's own converter writes what tests/families writes, from the same weights.

Set GGUFLEET_LLAMA_CPP_SOURCE to a checkout of llama.cpp to run these tests.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

from ggufleet.modelfile import read_model
from ggufleet_worker.model import load_model
from tests.driver import drive
from tests.families import VARIANTS, random_weights, write_variant
from tests.families.tensors import FUSED
from tests.ggufleet.convert.folders import edit_json
from tests.kernels.cpu.oracle import ReferenceBackend
from tests.tiny import TOKENS
from tests.worker.model.checkpoints import transformers_model

SOURCE = os.environ.get("GGUFLEET_LLAMA_CPP_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="set GGUFLEET_LLAMA_CPP_SOURCE")


def changes(name):
    if name == "mistral-window":  # the converter leaves Mistral's window out
        return {"sliding_window": None}
    # It insists on an MTP block in Qwen3.5.
    return {"mtp_num_hidden_layers": 1} if name.startswith("qwen3.5") else {}


def write_checkpoint(folder, config):
    transformers_model(config).save_pretrained(folder)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    for name, _, values in random_weights(config):
        if name.startswith("mtp."):  # which transformers has no module for
            weights[name] = values.astype(np.float32)
        elif ".experts." in name and config["model_type"] == "qwen3_vl_moe_text":
            # Qwen publishes these transposed, and transformers does not turn them back on saving.
            name = name.replace("model.", "model.language_model.")
            weights[name] = weights[name].mT.copy()
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    if "attn_factor" in (rope := config["rope_parameters"]):  # as published, not as it was run
        edit_json(folder / "config.json", rope_parameters=rope)
    # The converter cuts Gemma's embeddings to the tokenizer's length.
    tokenizer = {"model": {"vocab": TOKENS}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("checkpoint") for name in VARIANTS}
    for name, folder in folders.items():
        write_checkpoint(folder, VARIANTS[name] | changes(name))
    program = Path(__file__).with_name("convert_checkpoints.py")
    subprocess.run([sys.executable, "-B", program, SOURCE, *folders.values()], check=True)
    return folders


def decoded(tensor):
    return gguf.dequantize(tensor.data, tensor.type).reshape(tensor.shape)


def logits(file):
    model = load_model(file, np.ones(len(TOKENS), bool))
    with drive(ReferenceBackend(), model, state_slots=1) as driver:
        return driver.logits([range(50)])[0]


@pytest.mark.parametrize("layout", ["plain", "fused"])
@pytest.mark.parametrize("name", VARIANTS)
def test_the_converters_file_equals_ours(checkpoints, name, layout, tmp_path):
    theirs = read_model(checkpoints[name] / f"{layout}.gguf")
    fuse = [whole for whole in FUSED if any(f".{whole}." in each for each in theirs.tensors)]
    if layout == "plain" and "attn_qkv" in fuse:  # that is DeltaNet's own tensor of the name
        fuse.remove("attn_qkv")
    ours = read_model(write_variant(tmp_path / "ours.gguf", name, fuse=fuse, **changes(name)))

    assert set(ours.tensors) == set(theirs.tensors)
    for tensor in theirs.tensors.values():
        found = decoded(ours.tensors[tensor.name])
        np.testing.assert_allclose(found, decoded(tensor), 1e-6, strict=True, err_msg=tensor.name)
    # The converter also spells out defaults, so the metadata is compared by its effect.
    np.testing.assert_allclose(logits(ours), logits(theirs), rtol=0, atol=0.005)
