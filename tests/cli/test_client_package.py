"""The client's own distribution, installed away from the checkout with only what it needs."""

import json
import subprocess
import sys
import tomllib
from importlib.metadata import distributions, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ggufleet import Client

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]
REQUIREMENTS = list(map(Requirement, PROJECT["dependencies"]))

CALLS = """
import asyncio, json, sys
sys.path.insert(0, sys.argv[1])
import ggufleet
from ggufleet.client import AsyncClient, Client
from ggufleet.status import UnknownModelError

options = {"seed": 1, "max_tokens": 8, "logit_bias": {101: 2}, "top_logprobs": 1, "regex": "[a-z]+"}
chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
async def streamed():
    async with AsyncClient(sys.argv[2]) as client:
        return (await client.stream_chat(chat, **options).result()).token_ids
with Client(sys.argv[2]) as client:
    session = client.sessions.create()
    replies = [
        client.chat(chat, **options).token_ids,
        client.sessions.stream_chat(session.id, chat, **options).result().token_ids,
        asyncio.run(streamed()),
    ]
    client.sessions.delete(session.id)
    assert client.models()[0].sampling_defaults["top_k"] == 2
    try:
        client.generate("x", model="other")
    except UnknownModelError as error:
        print(json.dumps([error.code, *replies]))
"""


def test_it_has_the_projects_version_and_allows_its_dependencies():
    assert PROJECT["version"] == version("ggufleet")
    assert [each.name for each in REQUIREMENTS] == ["grpcio", "protobuf"]
    assert all(version(each.name) in each.specifier for each in REQUIREMENTS)


@pytest.mark.timeout(600)  # It downloads the old versions.
def test_it_calls_a_fleet_with_the_oldest_dependencies(served, tmp_path):
    oldest = {
        each.name: next(bound.version for bound in each.specifier if bound.operator == ">=")
        for each in REQUIREMENTS
    }
    pins = [f"{name}=={number}" for name, number in oldest.items()]
    install = "install", "--quiet", "--no-build-isolation", "--no-compile", "--target", tmp_path
    subprocess.run([sys.executable, "-m", "pip", *install, ROOT / "client", *pins], check=True)
    installed = {each.name: each.version for each in distributions(path=[str(tmp_path)])}
    assert installed == oldest | {"ggufleet-client": PROJECT["version"]}

    # Without its site packages, this Python has only the standard library.
    output = subprocess.check_output(
        [sys.executable, "-I", "-S", "-c", CALLS, tmp_path, served.grpc]
    )
    with Client(served.grpc) as client:
        reply = client.chat("Hi", seed=1, max_tokens=8, logit_bias={101: 2}, regex="[a-z]+")
    assert json.loads(output) == ["model_not_found", *[reply.token_ids] * 3]
