"""What loading shares with the file, and what it refuses."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from benchmarks import synthetic
from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from ggufleet_kernels.inventory import Inventory
from ggufleet_worker.model import load_model
from ggufleet_worker.model.families import FAMILIES
from tests.driver import read
from tests.families import VARIANTS, write_variant
from tests.families.tensors import FUSED
from tests.tiny import TOKENS, write_tiny_model

USABLE = np.ones(len(TOKENS), bool)


def refusal(path, usable=USABLE, context=None):
    with pytest.raises(ModelError) as caught:
        load_model(read_model(path), usable, context)
    message = str(caught.value)
    assert str(path) in message
    assert "\n" not in message
    return message


def take_inventory(model):
    inventory = Inventory()
    model.forward(inventory)
    return inventory


def test_every_family_has_a_variant_to_prove_it(tmp_path):
    paths = [write_variant(tmp_path / name, name) for name in VARIANTS]
    assert {read_model(path).architecture for path in paths} == set(FAMILIES)


@pytest.mark.parametrize(
    "variant", ["llama-3.2", "phi-4-mini", "qwen3.5-moe", "gemma-4-moe", "gemma-4-e"]
)
def test_matrices_are_views_of_the_file(variant, tmp_path):
    file = read_model(write_variant(tmp_path / "model.gguf", variant, fuse=FUSED))
    inventory = take_inventory(load_model(file, USABLE))
    names = {matrix: matrix.name.split("[")[0] for matrix in inventory.tables + inventory.matrices}
    for matrix, name in names.items():
        assert np.may_share_memory(matrix.data, file.tensors[name].data)
    stored = {name for name, tensor in file.tensors.items() if len(tensor.shape) > 1}
    assert set(names.values()) == {name for name in stored if "conv1d" not in name}


def test_layers_share_what_a_back_end_prepares_once(tmp_path):
    model = read(write_variant(tmp_path / "model.gguf", "gemma-4-e"))
    attentions = [layer.mixer.attention for layer in model.layers]
    assert model.output is model.embedding
    assert len({attention.rope for attention in attentions}) == 2
    assert [attention.kv_source for attention in attentions] == [None] * 3 + attentions[1:3]
    assert take_inventory(model).attentions == attentions[:3]


def test_the_context_is_the_trained_one_or_less(tiny_model):
    assert [read(tiny_model, context).context for context in (None, 512, 1)] == [512, 512, 1]
    for context in (513, 0):
        message = refusal(tiny_model, context=context)
        assert f"context of {context} tokens" in message
        assert "512" in message


def test_a_vocabulary_may_not_outgrow_the_embeddings(tiny_model):
    message = refusal(tiny_model, np.ones(len(TOKENS) + 1, bool))
    assert f"{len(TOKENS) + 1} tokens, but token_embd.weight has {len(TOKENS)} rows" in message


def test_an_unknown_family_is_refused_with_the_known_ones(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", metadata={"general.architecture": "mamba\n"})
    assert all(word in refusal(path) for word in ("mamba", *FAMILIES))


def test_an_unknown_weight_type_is_refused_with_the_known_ones(tmp_path):
    path = write_tiny_model(
        tmp_path / "m.gguf", type=GGMLQuantizationType.TQ2_0, width=256, ffn=256
    )
    assert all(word in refusal(path) for word in ("token_embd", "TQ2_0", "Q8_0", "IQ4_XS"))


@pytest.mark.parametrize(
    ("variant", "name", "values", "words"),
    [
        ("llama-2", "token_embd.weight", None, "is missing"),
        ("llama-2", "blk.1.ffn_down.weight", None, "is missing"),
        ("qwen2", "blk.0.attn_k.bias", None, "is missing"),
        ("qwen3", "blk.1.attn_q_norm.weight", None, "is missing"),
        ("phi-3.5", "rope_factors_short.weight", None, "is missing"),
        ("llama-2", "blk.0.ffn_up.weight", np.ones((128, 192)), "calls for (192, 128)"),
        ("llama-2", "output.weight", np.ones((5, 128)), "has shape (5, 128)"),
        ("llama-2", "output_norm.weight", np.ones(1), "calls for (128,)"),
        ("phi-4", "blk.0.attn_qkv.weight", np.ones((128, 128)), "calls for (256, 128)"),
        ("llama-3.1", "rope_freqs.weight", np.zeros(16), "positive"),
        ("llama-2", "blk.0.ffn_down.bias", np.ones(128), "no use for"),
        ("llama-biased", "blk.1.attn_v.bias", None, "is missing"),
        ("llama-2", "blk.2.attn_norm.weight", np.ones(128), "no use for"),
        ("qwen3", "blk.1.attn_q.bias", np.ones(256), "no use for"),
        ("mixtral", "blk.1.ffn_up_exps.weight", np.ones((96, 8, 128)), "calls for (8, 96, 128)"),
        ("qwen3-moe", "blk.0.ffn_down_exps.scale", np.ones(8), "no use for"),
        ("qwen3.5", "blk.2.ssm_a", None, "is missing"),
        ("qwen3.5", "blk.4.nextn.enorm.weight", np.ones(128), "no use for"),
        ("gemma-4", "blk.0.attn_v.weight", None, "is missing"),
        ("gpt-oss", "blk.0.attn_output.bias", None, "is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_does_not_fit_is_named(variant, name, values, words, tmp_path):
    message = refusal(write_variant(tmp_path / "m.gguf", variant, tensors={name: values}))
    assert name in message
    assert words in message


@pytest.mark.parametrize(
    ("variant", "key", "value", "words"),
    [
        ("llama-2", "expert_count", 8, "expert_used_count should be an integer, but is missing"),
        ("mixtral", "expert_used_count", 9, "to 9 experts, but has only 8"),
        ("qwen3-moe", "expert_gating_func", 2, "another function than softmax"),
        ("qwen3.5", "ssm.conv_kernel", 3, "convolution that is not 4 wide"),
        ("qwen3.5", "ssm.inner_size", 384, "values of another size than keys"),
        ("qwen3.5", "ssm.group_count", 4, "6 DeltaNet heads cannot share 4"),
        ("qwen3.5", "nextn_predict_layers", 4, "(MTP) block"),
        ("gemma-4", "attention.shared_kv_layers", 1, "no earlier layer of its kind"),
        ("llama-2", "attention.rope_pattern", [True, False], "without RoPE"),
        ("qwen3", "pooling_type", 3, "embedding model"),
        ("qwen2", "attention.causal", False, "later tokens"),
        ("gemma-3", "attn_logit_softcapping", 30.0, "soft-capping"),
        ("granite-3", "rope.scaling.finetuned", False, "without RoPE"),
        ("granite-3", "logit_scale", None, "missing"),
        ("llama-2", "rope.scaling.type", "dynamic", "'dynamic' is not supported; these are: none"),
        ("llama-2", "rope.scaling.type", "longrope", "rope_factors_long.weight is missing"),
        ("qwen2.5-yarn", "rope.scaling.yarn_log_multiplier", 0.1, "variant of YaRN"),
        ("qwen2.5-yarn", "rope.freq_base", 1.0, "above 1"),
        ("llama-2", "rope.dimension_count", 34, "at most the head size, 32"),
        ("llama-2", "rope.dimension_count", 7, "must be even"),
        ("llama-2", "attention.value_length", 16, "another size than keys"),
        ("llama-2", "attention.key_length", 33, "head size is 33"),
        ("llama-2", "attention.head_count", 256, "head size is 0"),
        ("llama-2", "attention.head_count", 0, "head_count is 0"),
        ("llama-2", "attention.head_count_kv", 3, "4 heads cannot share 3"),
        ("llama-2", "attention.head_count_kv", [4, 4, 4], "3 entries for 2 layers"),
        ("llama-2", "attention.head_count_kv", "4", "should be an integer"),
        ("llama-2", "rope.freq_base", [1e4, 1e6], "a different value for each layer"),
        ("llama-2", "attention.layer_norm_rms_epsilon", -1.0, "must be positive"),
        ("llama-2", "attention.layer_norm_rms_epsilon", float("nan"), "finite"),
        ("mistral-window", "attention.sliding_window", -1, "sliding_window is -1"),
        ("llama-2", "block_count", 1 << 24, "blk.2.attn_norm.weight is missing"),
        ("llama-2", "context_length", 1 << 31, "must be from 1 to"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(variant, key, value, words, tmp_path):
    assert words in refusal(write_variant(tmp_path / "m.gguf", variant, keys={key: value}))


def test_rotated_weights_are_refused(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", metadata={"prism.hadamard.version": 1})
    assert "Hadamard" in refusal(path)


def test_a_file_with_only_the_mtp_block_is_refused(tmp_path):
    whole = read_model(write_variant(tmp_path / "whole.gguf", "qwen3.5"))
    layers = dict.fromkeys(name for name in whole.tensors if name.startswith("blk."))
    path = write_variant(tmp_path / "m.gguf", "qwen3.5", tensors=layers, mtp_num_hidden_layers=1)
    assert "only a model's multi-token prediction (MTP) block" in refusal(path)


def test_experts_in_tensors_of_their_own_are_refused(tmp_path):
    tensors = {"blk.0.ffn_gate_exps.weight": None, "blk.0.ffn_gate.0.weight": np.ones((96, 128))}
    path = write_variant(tmp_path / "m.gguf", "mixtral", tensors=tensors)
    assert "a tensor for each expert" in refusal(path)


def test_an_e_model_without_its_table_is_refused(tmp_path):
    tensors = {"per_layer_token_embd.weight": None}
    path = write_variant(tmp_path / "m.gguf", "gemma-4-e", tensors=tensors)
    assert "without --no-ple" in refusal(path)


def test_the_benchmarks_synthetic_files_load(tmp_path):
    path = tmp_path / "synthetic.gguf"
    synthetic.write(synthetic.SHAPES["1b"]._replace(layers=1), "Q4_K_M", path)
    model = read(path)
    path.unlink()
    attention = model.layers[0].mixer.attention
    assert (attention.heads, attention.kv_heads, attention.head_size) == (32, 8, 64)
    assert (attention.k.type.name, attention.v.type.name) == ("Q4_K", "Q6_K")
    assert (model.context, model.output.rows) == (131072, 128256)


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "gemma-4-moe", "gemma-4-e", "gpt-oss"])
def test_any_wrong_setting_or_missing_tensor_loads_or_is_a_model_error(variant, tmp_path):
    file = read_model(write_variant(tmp_path / "m.gguf", variant))
    blocks = file.metadata[f"{file.architecture}.block_count"]
    values = [0, 1, 3, -1, 1 << 24, 0.5, float("nan"), "x", True, [], [0] * blocks, ["x"] * blocks]
    damaged = [replace(file, tensors=without(file.tensors, name)) for name in file.tensors]
    for key in (key for key in file.metadata if key.startswith(file.architecture)):
        damaged.append(replace(file, metadata=without(file.metadata, key)))
        damaged += [replace(file, metadata=file.metadata | {key: value}) for value in values]
    messages = []
    for each in damaged:
        try:
            load_model(each, USABLE)
        except ModelError as error:
            messages.append(str(error))
    assert len(messages) > len(damaged) / 2
    assert not any("\n" in message for message in messages)


def without(entries, name):
    return {key: value for key, value in entries.items() if key != name}
