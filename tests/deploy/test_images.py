"""The images' pins, and their Dockerfiles followed step by step in a bare root file system."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path
from urllib.request import urlopen

import pytest
from packaging.requirements import Requirement

from tests.coordinator.processes import eventually, free_port
from tests.deploy.dockerfiles import build, chrooted, image
from tests.deploy.tools import ROOT, http_status, run, started

ROLES = "coordinator", "worker"


def pins(role, name="requirements.txt"):
    lines = (ROOT / role / name).read_text().splitlines()
    return dict(re.fullmatch(r"([\w-]+)==([\w.]+)", n).groups() for n in lines if n[0] != "#")


@pytest.mark.parametrize(
    ("extra", "file"), [("cuda", "requirements.txt"), ("cuda12", "requirements-cuda12.txt")]
)
def test_the_pins_are_what_the_project_asks_for(extra, file):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    cuda = list(map(Requirement, project["optional-dependencies"][extra]))
    common = list(map(Requirement, project["dependencies"]))
    worker, coordinator = pins("worker", file), pins("coordinator")
    for wanted in common + cuda:
        assert worker.get(wanted.name, "0") in wanted.specifier, f"{wanted}: run `make pins`"
    assert coordinator.items() <= worker.items()
    assert {wanted.name for wanted in common} - coordinator.keys() == {"llvmlite"}
    assert not [name for name in coordinator if re.search("cuda|nvidia", name)]


def test_the_worker_looks_for_the_driver_where_gke_mounts_it():
    assert "/usr/local/nvidia/lib64" in image("worker").variables["LD_LIBRARY_PATH"].split(":")


def test_the_workflow_is_valid():
    run("actionlint", "-shellcheck=", ".github/workflows/ci.yml")


@pytest.fixture
def roots(tmp_path):
    if not (base := os.environ.get("GGUFLEET_TEST_ROOTFS")):
        pytest.skip("GGUFLEET_TEST_ROOTFS names no Debian root file system with Python 3.11")
    yield {role: build(role, Path(base), tmp_path / "images" / role) for role in ROLES}
    shutil.rmtree(tmp_path / "images")


@pytest.mark.timeout(3600)  # PyCUDA is compiled.
def test_the_images_answer_with_no_root_no_compiler_and_no_driver(roots, tiny_model, tmp_path):
    def inside(role, *command):
        return chrooted(roots[role], image(role), command)

    def output(role, *command):
        return subprocess.check_output(inside(role, *command), text=True).strip()

    for role in ROLES:
        assert output(role, "id", "-u") != "0"
        assert not output(role, "sh", "-c", "command -v cc g++ || true")
    nvrtc = "from ggufleet_kernels.cuda import compiler as c, program as p;"
    nvrtc += "print(c.compile_all([p.PROBE], 'sm_90a')[p.PROBE][1:4].decode())"
    assert output("worker", "python", "-c", nvrtc) == "ELF"

    shutil.copy(tiny_model, roots["worker"] / "tiny.gguf")
    port, http, local = free_port(), free_port(), ("--host", "127.0.0.1")
    flags = {
        "worker": ("/tiny.gguf", *local, "--port", port, "--http-port", 0),
        "coordinator": (
            "--worker-dns",
            f"127.0.0.1:{port}",
            *local,
            "--port",
            0,
            "--http-port",
            http,
        ),
    }
    commands = {role: inside(role, *image(role).entrypoint, *flags[role]) for role in ROLES}
    with (
        started(commands["worker"], tmp_path / "worker.log"),
        started(commands["coordinator"], tmp_path / "coordinator.log"),
    ):
        eventually(lambda: http_status(f"http://127.0.0.1:{http}/readyz") == 200, 300)
        chat = {
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 4,
            "response_format": {"type": "json_object"},
        }
        url = f"http://127.0.0.1:{http}/v1/chat/completions"
        with urlopen(url, json.dumps(chat).encode()) as response:
            assert json.load(response)["usage"]["completion_tokens"] > 0
    # PyCUDA is linked to the driver, and lacks nothing else.
    assert "libcuda.so.1: cannot open" in (tmp_path / "worker.log").read_text()
    assert list((roots["worker"] / "cache/kernels").glob("*.bin"))
