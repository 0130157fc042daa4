"""An MTP block against llama.cpp's. tests/kernels/test_drafting.py checks its logits."""

import re
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest
import requests

from ggufleet.modelfile import read_model
from ggufleet_kernels.devices import open_backend
from ggufleet_worker.model import load_mtp
from tests.coordinator.processes import eventually, free_port
from tests.driver import drive, read
from tests.families import write_variant
from tests.kernels.test_drafting import TEXT, Settled, step_of

PROMPTS = np.reshape(TEXT[:240], (12, 20)).tolist()
FIRST = ord("a")


def llama_cpp_drafts(path, folder):
    """[prompt, depth] Its greedy drafts after each prompt and FIRST. Only its log has them."""
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp's llama-server is not on PATH")
    port, log = str(free_port()), folder / "llama.log"
    command = ["llama-server", "--model", path, "--port", port, "--verbose", "--log-file", log]
    command += ["--ctx-size", "256", "--threads", "1", "--parallel", "1", "--flash-attn", "off"]
    command += ["--spec-type", "draft-mtp", "--spec-draft-n-max", "3", "--spec-draft-p-min", "0"]
    options = {"n_predict": 5, "temperature": 0, "logit_bias": [[FIRST, 100]]}
    url = f"http://127.0.0.1:{port}"

    def ready():
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health").ok

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(ready)
            for prompt in PROMPTS:
                assert requests.post(f"{url}/completion", json={"prompt": prompt, **options}).ok
        finally:
            server.terminate()
    replies = log.read_text(errors="replace").split("n_decoded = 1, ")[1:]
    return [[*map(int, re.findall(r"candidate +0, pos +\d: +(\d+)", r)[:3])] for r in replies]


def test_the_block_drafts_what_llama_cpps_does(tmp_path):
    # Some releases of llama.cpp take a hidden state from before the last norm. With even gains
    # there, that makes no difference.
    norms = "output_norm.weight", "blk.4.nextn.shared_head_norm.weight"
    even = dict.fromkeys(norms, np.ones(128))
    path = write_variant(tmp_path / "model.gguf", "qwen3.5", mtp_num_hidden_layers=1, tensors=even)
    theirs, ours, model = llama_cpp_drafts(path, tmp_path), [], read(path)
    with drive(open_backend("cpu"), model, load_mtp(read_model(path), model)) as driver:
        for prompt in PROMPTS:
            (tables,) = (Settled(**vars(each)) for each in driver.page_tables([32]))
            driver.run(step_of([(prompt, 0, tables)], [0]))
            driver.run(step_of([([FIRST], len(prompt), tables)], [3], temperature=0))
            ours.append(driver.backend.drafts().tolist())
    assert len(np.unique(ours)) > 12
    assert ours == theirs
