"""Help, variables, and the one line that a failure gets."""

import dataclasses
import re
import socket
import subprocess
import sys
from pathlib import Path

import click
import pytest

from ggufleet_cli import main
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_worker.settings import WorkerSettings
from tests.cli.command import COMMAND, environment, ggufleet
from tests.coordinator.processes import free_port


def parameters(name):
    return main.ggufleet.get_command(click.Context(main.ggufleet), name).params


def flags():
    everything = [each for name in main.COMMANDS for each in parameters(name)]
    return [each for each in everything if isinstance(each, click.Option)]


def test_help_lists_every_command_and_imports_none():
    out, imports = ggufleet("-m", "ggufleet_cli", "-h", command=sys.executable, PYTHONVERBOSE="1")
    assert re.findall(r"^  ([a-z]+)  ", out, re.MULTILINE) == list(main.COMMANDS)
    assert "import 'click'" in imports
    assert not re.search(r"import '(numpy|grpc|ggufleet_cli\.commands)", imports)


def test_every_flag_reads_the_variable_of_its_own_name():
    for flag in flags():
        assert flag.envvar == "GGUFLEET" + flag.opts[0][1:].replace("-", "_").upper()


def test_every_flag_and_command_is_documented():
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    assert [flag.opts[0] for flag in flags() if f"`{flag.opts[0]}`" not in page] == []
    assert [name for name in main.COMMANDS if f"ggufleet {name}" not in page] == []


@pytest.mark.parametrize(
    ("name", "settings"), [("worker", WorkerSettings), ("coordinator", CoordinatorSettings)]
)
def test_every_setting_has_a_flag_with_its_default(name, settings):
    infos = [each.to_info_dict() for each in parameters(name)]
    defaults = {info["name"]: info["default"] for info in infos}
    defaults["socket_prefix"] = None  # Only a command that starts both sides sets it.
    for field in dataclasses.fields(settings):
        assert field.name in defaults
        assert field.default in (dataclasses.MISSING, (), defaults[field.name])


NO_CHILDREN = """
from ggufleet_cli import main
from ggufleet_cli.supervisor import local_fleet as fleet
def start(name, settings, logs):
    if name == "coordinator":
        print(settings.silence_seconds)
        raise SystemExit
fleet.Child = start
main.main()
"""


@pytest.mark.parametrize(("given", "seconds"), [((), 20), (("--silence-seconds", 5), 5)])
def test_serve_puts_up_with_a_slow_step_unless_told_otherwise(tiny_model, given, seconds):
    arguments = "serve", tiny_model, "--device", "cpu", "--step-stall-seconds", 20, *given
    out, _ = ggufleet("-c", NO_CHILDREN, *arguments, command=sys.executable)
    assert float(out) == seconds


def refusal(*arguments, status=1, **more):
    out, err = ggufleet(*arguments, status=status, **more)
    assert out == ""
    [line] = err.splitlines()
    assert line.startswith("ggufleet: ")
    return line


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("frobnicate", 2, "No such command 'frobnicate'"),
        ("serve", 2, "Missing argument 'MODEL'; see `ggufleet serve --help`"),
        ("serve absent.gguf", 1, "absent.gguf"),
        ("worker TINY --max-sequences 0", 1, "--max-sequences is 0"),
        ("plan TINY --max-batch-tokens 65537", 1, "at most 65536"),
        ("coordinator --worker nowhere", 1, "must be HOST:PORT"),
        ("run TINY -p hi --temperature nan", 1, "temperature is nan"),
        ("run TINY --raw", 2, "--raw needs --prompt"),
        ("run TINY --prompt-file -", 2, "is empty"),
        ("run TINY -p hi --prompt-file -", 2, "both given; choose one"),
        ("run --address 127.0.0.1:1 --context 9", 2, "--context is for a model on this machine"),
        ("batch TINY -i - -o out", 1, "is empty; it must hold a request a line"),
        ("batch -i - -o out", 2, "give a MODEL, or a fleet's --url"),
        ("batch -i - -o out --url 127.0.0.1:1", 1, "--url must be as in http://HOST:8080"),
        ("run TINY --chat-template absent.jinja", 2, "cannot read absent.jinja"),
        ("serve TINY --step-stall-seconds 0", 1, "--step-stall-seconds is 0"),
        ("bench TINY --cases tg0", 1, "'tg0' is not a case"),
        ("convert absent out.gguf", 1, "absent is not a folder"),
        # These are found in a worker's own process.
        ("run TINY -p hi --device cuda:99", 1, "cuda:99"),
        ("serve TINY --port 0 --context 513", 1, "the 512 that the model was trained for"),
    ],
)
def test_a_mistake_gets_one_line(tiny_model, arguments, status, words):
    arguments = [tiny_model if word == "TINY" else word for word in arguments.split()]
    assert words in refusal(*arguments, status=status)


def test_a_bad_variable_is_named(tiny_model):
    assert "GGUFLEET_PORT" in refusal("worker", tiny_model, status=2, GGUFLEET_PORT="tcp://x")


@pytest.mark.parametrize(("name", "flag"), [("serve", "--port"), ("worker", "--http-port")])
def test_a_busy_port(tiny_model, name, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(name, tiny_model, flag, port, "--log-level", "warning", GGUFLEET_PORT="0")
    assert f"127.0.0.1:{port}: Address already in use" in line


def test_an_unreachable_worker():
    address = f"127.0.0.1:{free_port()}"
    line = refusal("coordinator", "--worker", address, "--port", 0, "--startup-seconds", 0.1)
    assert f"{address} does not answer" in line


def test_a_full_disk_behind_stdout(tiny_model):
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [COMMAND, "inspect", tiny_model], stdout=full, stderr=subprocess.PIPE, env=environment()
        )
    assert (done.returncode, done.stderr) == (1, b"ggufleet: [Errno 28] No space left on device\n")
