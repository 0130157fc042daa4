"""A real mixture of experts, against transformers in float32. It needs about 10 GB of memory."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from ggufleet.errors import DeviceError
from ggufleet.hub import resolve_model
from ggufleet_kernels.devices import open_backend
from tests.driver import drive, log_softmax, read
from tests.worker.model.oracles import transformers_logits

pytestmark = pytest.mark.skipif(
    not os.environ.get("GGUFLEET_SLOW_TESTS"), reason="set GGUFLEET_SLOW_TESTS=1"
)

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
REPLY_TOKENS = 24
QUESTIONS = ["Why is the sky blue?", "Reverse a string in Python."]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REPOSITORY)


@pytest.fixture(scope="module")
def original():
    return transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def driver(request):
    """Runs the F16 file that GGUFLEET_TEST_GRANITE names, or else our own conversion."""
    try:
        backend = open_backend(request.param)
    except DeviceError as error:
        pytest.skip(str(error))
    path = resolve_model(os.environ.get("GGUFLEET_TEST_GRANITE") or f"hf:{REPOSITORY}")
    with drive(backend, read(path, 1024), kv_tokens=1024) as driver:
        yield driver


def test_greedy_replies_equal_transformers(driver, tokenizer, original):
    # The template's own system message has today's date.
    system = {"role": "system", "content": "You are a helpful assistant."}
    chats = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    replies, _ = driver.generate(prompts, REPLY_TOKENS)
    for prompt, tokens in zip(prompts, replies, strict=True):
        # If each of our tokens is transformers' choice after those before it, so is the reply.
        theirs = transformers_logits(original, [*prompt, *tokens[:-1]])[-REPLY_TOKENS:]
        assert tokens.tolist() == theirs.argmax(axis=1).tolist()


def test_the_distribution_is_that_of_transformers(driver, tokenizer, original):
    """Rounding K and V now and then sends a token to another expert, and that sets the mean."""
    words = (Path(__file__).parents[3] / "LICENSE").read_text().split()
    tokens = tokenizer.encode(" ".join(words))[:256]
    ours = log_softmax(driver.logits([tokens])[0])
    theirs = log_softmax(transformers_logits(original, tokens))
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
    assert np.median(divergence) < 1e-5
    assert divergence.mean() < 0.002
