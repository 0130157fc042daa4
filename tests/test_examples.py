"""The examples, run as their first lines say against `ggufleet serve` and real models."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.command import running

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@pytest.fixture(scope="module")
def addresses(smollm2):
    models = f"chat={smollm2}", f"embedder={EMBEDDER}", f"reranker={RERANKER}"
    with running("serve", *models, "--port", 0, "--http-port", 0, "--context", 512) as serve:
        yield serve.ready()


@pytest.fixture
def address(addresses):
    return addresses[0]


def output(*command, cwd=None):
    return subprocess.check_output(command, text=True, timeout=120, cwd=cwd)


def test_python(address):
    streamed, typed = output(sys.executable, EXAMPLES / "chat.py", address).splitlines()
    assert "Paris" in streamed
    assert re.fullmatch(r"Ticket\(team='\w+', urgent=(True|False)\)", typed)


def test_asyncio(address):
    answers = output(sys.executable, EXAMPLES / "many.py", address)
    assert re.findall("Paris|Rome|Tokyo", answers)[:3] == ["Paris", "Rome", "Tokyo"]


def test_retrieval(addresses):
    printed = output(sys.executable, EXAMPLES / "retrieval.py", f"http://{addresses[1]}")
    source, answer = printed.split("\n", 1)
    assert source.startswith("The company's main office is in Helsinki.")
    assert "Helsinki" in answer


def test_the_charts_own_test_tries_every_kind_of_model(address, tmp_path):
    (keys := tmp_path / "keys").write_text("name key")
    lines = output(sys.executable, ROOT / "helm/files/try_fleet.py", address, keys).splitlines()
    assert [line.split()[0] for line in lines[:-1]] == ["chat", "embedder", "reranker"]
    assert lines[-1] == "the session store works"


@needs("grpcurl")
def test_grpcurl(address):
    methods, brace, rest = output(EXAMPLES / "grpcurl.sh", address).partition("{")
    assert "ggufleet.v1.InferenceService.StreamChat" in methods.split()
    assert "Paris" in json.loads(brace + rest)["reply"]["text"]


@needs("npm")
def test_node(address, tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(EXAMPLES / "node", tmp_path / "examples" / "node")
    output("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", cwd=folder)
    answer, finish = output("node", folder / "chat.mjs", address).splitlines()
    assert "Paris" in answer
    assert finish == "[FINISH_REASON_END_OF_TURN]"
