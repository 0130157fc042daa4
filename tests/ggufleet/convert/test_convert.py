import json
import os
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ggufleet.convert import convert
from ggufleet.convert.writer import FORMAT_VERSION
from ggufleet.errors import ModelError
from ggufleet.modelfile import read_model
from tests.driver import read
from tests.ggufleet.convert.folders import CONFIG, SHAPES, edit_json, write_weights
from tests.ggufleet.modelfile.raw import string
from tests.worker.model.oracles import llama_cpp_logits, run_llama_cpp, transformers_logits

TEXT = "Keys and queries turn by position, so a long text tells right from wrong. " * 2
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.5,
    "logits_scaling": 0.8,
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.0.mlp.up_proj.weight"


def save_with_transformers(folder, dtype, shard_size="1GB"):
    """Gives the folder's config.json random weights, and leaves that file as it was."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
        if name.endswith("o_proj.bias"):
            parameter.data.zero_()
    config = (folder / "config.json").read_text()
    (folder / "model.safetensors").unlink()
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    (folder / "config.json").write_text(config)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("dtype", "shard_size", "changes"),
    [
        ("float32", "1GB", {}),
        ("bfloat16", "40KB", {"tie_word_embeddings": True, "num_hidden_layers": 2}),
        ("float16", "1GB", {"attention_bias": True, "head_dim": 32}),
        ("bfloat16", "1GB", {"rope_theta": 500, "rope_scaling": LLAMA3}),
        ("bfloat16", "1GB", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
        ("bfloat16", "1GB", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("bfloat16", "1GB", {"model_type": "mistral", "sliding_window": None, "rms_norm_eps": 0.1}),
        ("bfloat16", "1GB", {"model_type": "granite", **GRANITE}),
        ("bfloat16", "1GB", {"model_type": "granitemoe", "num_local_experts": 4, **GRANITE}),
    ],
    ids=[
        *("plain", "tied shards", "biases", "llama3", "llama3 in v5", "linear", "mistral"),
        *("granite", "granite with experts"),
    ],
)
def test_llama_cpp_gives_the_logits_of_transformers(folder, target, dtype, shard_size, changes):
    edit_json(folder / "config.json", **changes)
    model = save_with_transformers(folder, dtype, shard_size)
    assert (folder / "model.safetensors").exists() == (shard_size == "1GB")
    convert(folder, target, "F32")
    read(target)  # and a worker takes it
    tokens, logits = llama_cpp_logits(target, TEXT, 256, target.parent)
    assert len(tokens) > LLAMA3["original_max_position_embeddings"]
    # llama.cpp keeps keys and values in half precision.
    np.testing.assert_allclose(logits, transformers_logits(model, tokens), atol=0.02)


def test_smollm2_gives_the_greedy_text_of_transformers(smollm2, smollm2_source):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if not shutil.which("llama-completion"):
        pytest.skip("llama.cpp's llama-completion is not on PATH")
    tokenizer = AutoTokenizer.from_pretrained(smollm2_source)
    assert read_model(smollm2).text("tokenizer.chat_template") == tokenizer.chat_template
    chat = [{"role": "user", "content": "In 1969, who walked on the Moon?"}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompt, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(smollm2_source, dtype=torch.float32)
    reply = model.generate(**inputs, max_new_tokens=16, do_sample=False)[
        0, inputs.input_ids.numel() :
    ]

    command = ["llama-completion", "-m", smollm2, "-p", prompt, "-n", "16", "--temp", "0"]
    command += ["-c", "256", "-t", "1", "-no-cnv", "--no-display-prompt"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, input="")
    assert done.stdout.strip() == tokenizer.decode(reply)


@pytest.mark.parametrize("quant", ["F16", "BF16", "Q8_0"])
def test_weights_are_those_of_llama_quantize(folder, target, quant):
    tall = np.random.default_rng(1).standard_normal((2500, 64), np.float32)  # several chunks
    write_weights(folder, {EMBEDDING: tall, HEAD: -tall})
    edit_json(folder / "config.json", vocab_size=2500)
    convert(folder, target, "F32")
    run_llama_cpp("llama-quantize", "--pure", target, target.with_name("theirs.gguf"), quant, 1)
    convert(folder, target, quant.lower())
    ours, theirs = read_model(target), read_model(target.with_name("theirs.gguf"))
    assert ours.tensors["output.weight"].type == Type[quant]
    assert ours.fingerprint == theirs.fingerprint
    for name, tensor in theirs.tensors.items():
        assert np.array_equal(ours.tensors[name].data, tensor.data)


def test_rows_that_do_not_divide_into_blocks_stay_f16(folder, target):
    shapes = {name: [40 if n == 96 else n for n in shape] for name, shape in SHAPES.items()}
    write_weights(folder, {name: np.ones(shape, np.float32) for name, shape in shapes.items()})
    edit_json(folder / "config.json", intermediate_size=40)
    convert(folder, target, "Q8_0")
    tensors = read_model(target).tensors
    kinds = [tensors[f"blk.0.ffn_{name}.weight"].type for name in ("norm", "up", "down")]
    assert kinds == [Type.F32, Type.Q8_0, Type.F16]


ONES = np.ones(SHAPES[HEAD], np.float32)


@pytest.mark.parametrize(
    ("embedding", "head", "has_output"),
    [(ONES, None, False), (None, ONES, False), (ONES, ONES, False), (ONES, 2 * ONES, True)],
)
def test_tied_embeddings(folder, target, embedding, head, has_output):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    write_weights(folder, {EMBEDDING: embedding, HEAD: head})
    convert(folder, target)
    tensors = read_model(target).tensors
    assert np.array_equal(gguf.dequantize(tensors["token_embd.weight"].data, Type.F16), ONES)
    assert ("output.weight" in tensors) == has_output


def test_what_does_not_matter_changes_nothing(folder, target):
    convert(folder, target)
    expected = target.read_bytes()
    write_weights(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)})
    config = json.dumps(CONFIG | {"rope_scaling": None, "head_dim": None}, indent=2)
    (folder / "config.json").write_text(config, "utf-8-sig", newline="\r\n")
    convert(folder.rename(folder.with_name("renamed")), target)
    assert target.read_bytes() == expected


def test_other_output_needs_another_format_version(folder, target):
    """Or else users would keep the old conversions in their caches. Change both together."""
    convert(folder, target)
    assert (FORMAT_VERSION, read_model(target).fingerprint) == (1, "9f350d5c7bb187cc")


def test_needs_no_pytorch(folder, target):
    script = (
        "import sys, pathlib; sys.modules.update(torch=None, transformers=None, safetensors=None);"
        "from ggufleet.convert import convert; convert(*map(pathlib.Path, sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", script, folder, target], check=True)
    assert len(read_model(target).tensors) == len(SHAPES)


def assert_refused(folder, target, cause, quant="F16"):
    target.write_text("from before")
    with pytest.raises(ModelError, match=cause) as caught:
        convert(folder, target, quant)
    assert str(caught.value).isprintable()
    assert (os.listdir(target.parent), target.read_text()) == ([target.name], "from before")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "qwen2"}, "'model_type' is 'qwen2', and must be 'llama' or 'mistral'"),
        ({"model_type": "mistral", "sliding_window": 128}, "'sliding_window' is 128"),
        ({"model_type": "mistral", "max_position_embeddings": 8192}, "'sliding_window' is missing"),
        ({"hidden_act": "gelu"}, "'hidden_act' is 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "'quantization_config' is .*awq"),
        ({"auto_map": {"AutoModelForCausalLM": "a.B"}}, "code of its own"),
        ({"rope_interleaved": True}, "'rope_interleaved' is True"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "RoPE scaling is 'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE scaling is 'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "'partial_rotary_factor' is 0.5"),
        ({"rope_scaling": {"type": "linear"}}, "'factor' is missing"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 4}}, "above 'low_freq_factor'"),
        ({"rope_scaling": "linear"}, "must be an object"),
        ({"rope_theta": float("nan")}, "'rope_theta' is nan"),
        ({"hidden_size": "64"}, "'hidden_size' is '64'"),
        ({"num_attention_heads": 0}, "'num_attention_heads' is 0"),
        ({"num_key_value_heads": 3}, "a divisor of"),
        ({"head_dim": 15}, "odd size 15"),
        ({"vocab_size": 2**23}, "'vocab_size' is 8388608"),
        ({"mlp_bias": "false"}, "true or false"),
        ({"mlp_bias": True}, "'mlp_bias' is True, and must be false"),
        ({"attention_bias": True}, "q_proj.bias' is missing"),
        ({"num_hidden_layers": 10**7}, "layers.1.input_layernorm.weight' is missing"),
        ({"intermediate_size": 128}, r"is \(96, 64\), and config.json calls for \(128, 64\)"),
    ],
)
def test_refused_configurations(folder, target, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, target, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({HEAD: None}, "'lm_head.weight' is missing"),
        ({"model.layers.0.self_attn.o_proj.bias": ONES[0]}, "o_proj.bias' has no place"),
        ({"score.weight": ONES}, "'score.weight' has no place"),
        ({UP: np.ones((96, 64), np.int8)}, "up_proj.weight' is 'I8'"),
        ({UP: np.full((96, 64), np.nan, np.float16)}, "'blk.0.ffn_up.weight' holds nan"),
        ({UP: np.full((96, 64), -1e5, np.float32)}, "too large for F16; convert to BF16"),
    ],
)
def test_refused_tensors(folder, target, changes, cause):
    write_weights(folder, changes)
    assert_refused(folder, target, cause)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", b"[]", "not hold a JSON object"),
        ("config.json", "{}".encode("utf-16"), "not UTF-8"),
        ("tokenizer_config.json", rb'{"chat_template": "\ud800"}', "not valid JSON"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("tokenizer.json", b"{}", "is not a tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.safetensors", None, "has neither model.safetensors nor"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.safetensors", b"Entry not found", "does not start like"),
        ("model.safetensors", string('{"a":1}'), "does not describe its tensors"),
        ("model.safetensors", string('{"a":{"data_offsets":[4,8]}}'), "overlap or leave a gap"),
    ],
)
def test_bad_files(folder, target, name, contents, cause):
    (folder / name).unlink()
    if contents:
        (folder / name).write_bytes(contents)
    assert_refused(folder, target, cause)


@pytest.mark.parametrize("size", [0, 7, 100, 100_000])
def test_truncated_weights(folder, target, size):
    os.truncate(folder / "model.safetensors", size)
    assert_refused(folder, target, f"truncated: it has {size} bytes and needs at least")


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("absent.safetensors", "No such file.*absent.safetensors"),
        ("copy.safetensors", "in another shard too"),
        ("../a model/first.safetensors", "files in this folder"),
    ],
)
def test_bad_shards(folder, target, second, cause):
    first = (folder / "model.safetensors").rename(folder / "first.safetensors")
    shutil.copy(first, folder / "copy.safetensors")
    edit_json(folder / "model.safetensors.index.json", weight_map={HEAD: first.name, UP: second})
    assert_refused(folder, target, cause)


def test_bad_arguments(folder, target):
    assert_refused(folder, target, "'Q4_K_M'; choose one of F16, BF16, F32, Q8_0", "q4_k_m")
    assert_refused(folder / "model.safetensors", target, "is not a folder")
    os.mkfifo(folder / "pipe")
    for place in (target.parent, target.parent / "absent" / "m.gguf", folder / "pipe"):
        with pytest.raises(ModelError, match="cannot write"):
            convert(folder, place)
