"""Files that hold the same model in different ways give the same bits."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from ggufleet_kernels.cpu.backend import CpuBackend
from tests.driver import drive, read
from tests.families import VARIANTS, write_variant
from tests.families.tensors import FUSED, convert_weights


def assert_same_logits(folder, variant, **changes):
    paths, results = [folder / "usual.gguf", folder / "other.gguf"], []
    for path, own in zip(paths, [{}, changes], strict=True):
        model = read(write_variant(path, variant, type=GGMLQuantizationType.Q8_0, **own))
        with drive(CpuBackend(), model, state_slots=1) as driver:
            results += driver.logits([range(45)])  # past every variant's window
    assert paths[0].read_bytes() != paths[1].read_bytes()
    assert np.isfinite(results).all()
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("variant", "fuse"),
    [
        ("llama-biased", ["attn_qkv"]),
        ("qwen2", ["attn_qkv"]),
        ("qwen3.5", ["attn_qkv"]),
        ("qwen3.5", ["attn_qkv_gate", "ssm_beta_alpha"]),
        ("qwen3.5-moe", FUSED),
        ("mixtral", FUSED),
        ("gemma-4", FUSED),
        ("gemma-4-e", FUSED),
        ("gpt-oss", ["attn_qkv"]),
    ],
)
def test_fused_tensors_mean_the_same_as_their_parts(variant, fuse, tmp_path):
    assert_same_logits(tmp_path, variant, fuse=fuse)


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("llama-2", {"expert_count": 0, "rope.scaling.factor": 0.0, "attention.causal": True}),
        (
            "llama-2",
            dict.fromkeys(["attention.head_count_kv", "rope.freq_base", "rope.dimension_count"]),
        ),
        ("llama-2", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
        (
            "llama-2-linear",
            {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 4.0},
        ),
        ("qwen2", {"attention.sliding_window": 4}),
        ("phi-3.5", {"rope.scaling.type": "longrope"}),
        ("llama-2", {"attention.head_count": [4, 4], "rope.freq_base": [1e4, 1e4]}),
        ("gemma-3", {"attention.sliding_window_pattern": [True] * 5 + [False, True]}),
        ("qwen3-moe", {"expert_feed_forward_length": [96, 96], "feed_forward_length": None}),
        ("qwen3-moe", {"expert_shared_feed_forward_length": 0}),
        ("qwen3.5", {"attention.recurrent_layers": None, "full_attention_interval": None}),
        ("qwen3.5", {"full_attention_interval": 2}),
        ("gpt-oss", {"rope.scaling.yarn_truncate": None}),
    ],
)
def test_other_converters_spellings_mean_the_same(variant, keys, tmp_path):
    assert_same_logits(tmp_path, variant, keys=keys)


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3.5-moe"])
def test_an_mtp_block_changes_nothing(variant, tmp_path):
    assert_same_logits(tmp_path, variant, mtp_num_hidden_layers=1)


def test_an_mtp_block_may_be_counted_but_absent(tmp_path):
    keys = {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": None}
    assert_same_logits(tmp_path, "qwen3.5", keys=keys)


def test_layers_that_share_a_kv_cache_may_keep_their_unused_tensors(tmp_path):
    shapes = {"attn_k": (128, 128), "attn_v": (128, 128), "attn_k_norm": 64}
    tensors = {f"blk.3.{name}.weight": np.ones(shape) for name, shape in shapes.items()}
    assert_same_logits(tmp_path, "gemma-4-e", tensors=tensors)


def test_a_shared_experts_router_may_be_a_vector(tmp_path):
    """llama-quantize drops the leading axis that the converter gives it."""
    name = "blk.0.ffn_gate_inp_shexp.weight"
    (row,) = convert_weights(VARIANTS["qwen3.5-moe"])[name]
    assert_same_logits(tmp_path, "qwen3.5-moe", tensors={name: row})
