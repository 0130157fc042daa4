"""A real model, against transformers in float32."""

import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType

from ggufleet.modelfile import read_model
from ggufleet_kernels.cpu.backend import CpuBackend
from tests.driver import drive, log_softmax, read
from tests.kernels.cpu.oracle import ReferenceBackend
from tests.worker.model.oracles import llama_cpp_logits, run_llama_cpp, transformers_logits

REPLY_TOKENS = 20
CHATS = [
    [("user", "Why is the sky blue?")],
    [("system", "Answer in Python."), ("user", "Reverse a string.")],
    [
        ("system", "Be kind."),
        ("user", "I'm Zoë."),
        ("assistant", "Hi!"),
        ("user", "What is 2 + 17?"),
    ],
]


@pytest.fixture(scope="module")
def prompts(smollm2_source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_source)
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def driver(smollm2):
    with drive(CpuBackend(), read(smollm2)) as driver:
        yield driver


@pytest.fixture(scope="module")
def replies(driver, prompts):
    """Greedy tokens and their logits, for all prompts in one batch."""
    return driver.generate(prompts, REPLY_TOKENS)


def load_transformers(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def test_greedy_replies_equal_transformers(smollm2_source, prompts, replies):
    model = load_transformers(smollm2_source)
    for prompt, tokens, logits in zip(prompts, *replies, strict=True):
        # If each of our tokens is transformers' choice after those before it, so is the reply.
        theirs = transformers_logits(model, [*prompt, *tokens[:-1]])[-REPLY_TOKENS:]
        assert tokens.tolist() == theirs.argmax(axis=1).tolist()
        np.testing.assert_allclose(log_softmax(logits), log_softmax(theirs), rtol=0, atol=0.05)


def test_a_reply_decoded_in_a_batch_has_the_bits_of_a_prompt_read_alone(driver, prompts, replies):
    tokens, logits = replies
    (alone,) = driver.logits([[*prompts[1], *tokens[1, :-1]]], [[17]])
    np.testing.assert_array_equal(alone[-REPLY_TOKENS:], logits[1])


def quantize(smollm2, folder, mix):
    path = folder / f"{mix}.gguf"
    run_llama_cpp("llama-quantize", smollm2, path, mix, 1)
    assert read_model(path).tensors["blk.0.attn_q.weight"].type.name != "F16"
    return path


def test_llama_cpps_f32_file_gives_the_same_bits(smollm2, prompts, replies, tmp_path):
    path = quantize(smollm2, tmp_path, "F32")
    with drive(CpuBackend(), read(path)) as driver:
        (logits,) = driver.logits([prompts[1]], every_row=False)
    path.unlink()  # half a gigabyte
    np.testing.assert_array_equal(logits, replies[1][1, 0])


def test_llama_cpps_q8_0_file_equals_transformers_on_the_same_rounded_weights(
    smollm2, smollm2_source, prompts, tmp_path
):
    path = quantize(smollm2, tmp_path, "Q8_0")
    with drive(ReferenceBackend(), read(path)) as driver:  # which does not round activations
        (ours,) = driver.logits([prompts[1]])
    path.unlink()
    model = load_transformers(smollm2_source)
    for weight in model.parameters():
        if weight.ndim == 2:
            blocks = gguf.quantize(weight.data.half().float().numpy(), GGMLQuantizationType.Q8_0)
            weight.data = torch.from_numpy(gguf.dequantize(blocks, GGMLQuantizationType.Q8_0))
    theirs = transformers_logits(model, prompts[1])
    np.testing.assert_allclose(log_softmax(ours), log_softmax(theirs), rtol=0, atol=0.05)


@pytest.mark.skipif(not os.environ.get("GGUFLEET_SLOW_TESTS"), reason="set GGUFLEET_SLOW_TESTS=1")
@pytest.mark.parametrize("mix", ["Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q2_K"])
def test_perplexity_is_within_a_hundredth_of_llama_cpps(smollm2, smollm2_source, mix, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_source)
    words = (Path(__file__).parents[3] / "LICENSE").read_text().split()
    text = tokenizer.decode(tokenizer.encode(" ".join(words))[:512])
    path = quantize(smollm2, tmp_path, mix)
    tokens, theirs = llama_cpp_logits(path, text, 512, tmp_path)
    with drive(CpuBackend(), read(path), batch_tokens=512, sequences=512) as driver:
        (ours,) = driver.logits([tokens])
    path.unlink()

    def perplexity(logits):
        return np.exp(-log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]].mean())

    assert perplexity(ours) == pytest.approx(perplexity(theirs), rel=0.01)
