"""Other people's implementations, which our logits are compared with."""

import shutil
import subprocess

import numpy as np
import pytest

from ggufleet.modelfile import read_model


def run_llama_cpp(program, *arguments):
    """The output of one of llama.cpp's programs. Skips the test if it is not installed."""
    if not shutil.which(program):
        pytest.skip(f"llama.cpp's {program} is not on PATH")
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def llama_cpp_logits(path, text, context, folder):
    """The tokens that llama.cpp makes of `text`, and its [position, token] logits for them.

    The program aborts unless the number of tokens is a multiple of 4.
    """
    output = folder / "results.gguf"
    settings = ["--ctx-size", context, "--threads", 1, "--flash-attn", "off"]
    run_llama_cpp("llama-results", "--model", path, "--prompt", text, "-o", output, *settings)
    results = read_model(output).tensors
    tokens = results["tokens"].data.view(np.int32).ravel()
    return tokens, results["logits"].data.view(np.float32).reshape(len(tokens), -1)


def transformers_logits(model, tokens):
    """[position, token]"""
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.array([tokens], np.int64))).logits[0].numpy()


def transformers_encoder(tiny):
    """The model, less any rank head, that holds a tests.encoders.TinyEncoder's weights."""
    import torch
    from transformers import AutoConfig, AutoModel

    model = AutoModel.from_config(AutoConfig.for_model(**tiny.config)).eval()
    own = {name: torch.tensor(values) for name, values in tiny.weights.items()}
    missing, _ = model.load_state_dict(own, strict=False)
    assert all(name.startswith("pooler.") for name in missing)
    return model
