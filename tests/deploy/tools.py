"""The checkout's deployment files, and the outside programs that read them."""

import json
import os
import shutil
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import yaml

ROOT = Path(__file__).parents[2]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def run(name, *arguments, status=0, **more):
    """Its standard output, or its standard error if it is meant to fail."""
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT} | more)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def bare_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("GGUFLEET_")}


def render(*arguments, status=0, chart="helm", **values):
    """The chart's objects by kind and name, for the release `ggufleet` in the namespace `llm`."""
    command = "template", "ggufleet", chart, "--namespace", "llm", "--values", "-", *arguments
    text = run("helm", *command, input=json.dumps(values), status=status)
    if status:
        return text
    objects = filter(None, yaml.safe_load_all(text))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def compose(*files, **variables):
    """The services, as Compose understands them."""
    flags = [word for file in files for word in ("--file", file)]
    command = *flags, "--env-file", os.devnull, "config", "--format", "json"
    text = run("docker-compose", *command, env=bare_environment() | variables)
    return json.loads(text)["services"]


@contextmanager
def started(command, log, **more):
    """A server that lives as long as the block. Its log is shown if the test fails."""
    with (
        log.open("wb") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **more) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
            print(f"{log.name}:\n{log.read_text()[-4000:]}")


def http_status(url, **headers):
    """None if nothing answers. Like the kubelet, it checks no certificate."""
    try:
        context = ssl._create_unverified_context()
        with urlopen(Request(url, headers=headers), timeout=10, context=context) as response:
            return response.status
    except HTTPError as error:
        return error.code
    except OSError:
        return None
