"""Every family gives the logits of transformers and of llama.cpp."""

import numpy as np
import pytest

from ggufleet_kernels.cpu.backend import CpuBackend
from tests.driver import drive, read
from tests.families import LENGTH, VARIANTS, write_variant
from tests.kernels.cpu.oracle import ReferenceBackend
from tests.worker.model.checkpoints import transformers_model
from tests.worker.model.oracles import llama_cpp_logits, transformers_logits

# Logits have a standard deviation of 2, and rounding K and V to fp16 moves them by up to 0.006.
TOLERANCE = 0.02

# Characters that no merge joins, so each is a token whose id is its code.
TOKENS = np.random.default_rng(0).integers(ord("0"), ord("Z"), LENGTH)

CASES = [
    *((name, 1024) for name in VARIANTS if name != "gemma-3-27b"),
    ("gemma-3-27b", 48),  # just past its window, since its many layers are slow
    ("phi-3.5", 256),  # within the original context, LongRoPE takes its short factors
    ("phi-4-mini", 256),
]


def our_logits(path, context):
    capacity = {"batch_tokens": LENGTH, "sequences": LENGTH, "state_slots": 1}
    with drive(CpuBackend(), read(path, context), **capacity) as driver:
        (logits,) = driver.logits([TOKENS[:context]])
    assert 1.5 < logits.std() < 3
    return logits


@pytest.mark.parametrize(("name", "context"), CASES)
def test_logits_equal_transformers(name, context, tmp_path):
    ours = our_logits(write_variant(tmp_path / "model.gguf", name), context)
    theirs = transformers_logits(transformers_model(VARIANTS[name]), TOKENS[:context])
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(("name", "context"), CASES)
def test_logits_equal_llama_cpp(name, context, tmp_path):
    config = VARIANTS[name]
    path = their_path = write_variant(tmp_path / "model.gguf", name)
    if factor := config["rope_parameters"].get("attn_factor"):
        # llama.cpp reads it only under its general name.
        keys = {"rope.scaling.yarn_attn_factor": None, "rope.scaling.attn_factor": factor}
        their_path = write_variant(tmp_path / "renamed.gguf", name, keys=keys)
    text = bytes(TOKENS[:context].tolist()).decode()
    tokens, theirs = llama_cpp_logits(their_path, text, context, tmp_path)
    assert tokens.tolist() == TOKENS[:context].tolist()

    if name in ("mistral-window", "phi-3-window"):
        # llama.cpp ignores these windows: it agrees within them, and with a file that has none.
        within = slice(config["sliding_window"])
        ours = our_logits(path, context)
        np.testing.assert_allclose(ours[within], theirs[within], rtol=0, atol=TOLERANCE)
        path = write_variant(tmp_path / "no-window.gguf", name, sliding_window=0)
    elif name == "gpt-oss":
        # llama.cpp always rounds the ends of YaRN's ramp, so it agrees with a file that says to.
        keys = {"rope.scaling.yarn_truncate": True}
        path = write_variant(tmp_path / "truncated.gguf", name, keys=keys)
    np.testing.assert_allclose(our_logits(path, context), theirs, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma-4-moe", "gemma-4-e", "gpt-oss"])
def test_a_sequence_has_the_same_bits_alone_and_in_pieces_in_a_crowd(name, backend, tmp_path):
    model = read(write_variant(tmp_path / "model.gguf", name))
    with drive(backend(), model, state_slots=3) as driver:
        (alone,) = driver.logits([TOKENS[:70]])
        crowd = [TOKENS[100:130], TOKENS[:70], TOKENS[200:209]]
        _, crowded, _ = driver.logits(crowd, [[7], [1, 1, 18, 2], [1]])
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(crowded, alone)
