"""Logs, readable and JSON."""

import json

import pytest

from tests.cli.command import ggufleet, running
from tests.worker.faults import POISON
from tests.worker.peer import Peer

FORGERY = 'r1\n2030-01-01 ERROR worker: "forged" \x1b[2J\u2028%s'
PROMPT = [241, 242, 243, 244]


@pytest.mark.parametrize("format", ["text", "json"])
def test_lines_carry_the_request_id_escaped_and_no_prompt(faulty_model, format):
    flags = "--port", 0, "--log-level", "debug", "--name", "a\nb"
    with running("worker", faulty_model, *flags, GGUFLEET_LOG_FORMAT=format) as worker:
        peer = Peer(worker.logged(r"ready: listens on ([\d.:]+)"))
        peer.failure(peer.start([*PROMPT, POISON], 1, request_id=FORGERY))
        peer.failure(peer.start([], 1, request_id="x" * 500))
        peer.close()
        lines = worker.log().splitlines()
    assert all(line.isprintable() and "241, 242" not in line for line in lines)
    if format == "json":
        entries = [json.loads(line) for line in lines]
        ids = [entry["request_id"] for entry in entries if "request_id" in entry]
        assert {entry["process"] for entry in entries} == {"worker"}
    else:
        assert all(line[:4].isdigit() and not line.startswith("2030") for line in lines)
        ids = [json.loads(line.split(" request_id=")[1]) for line in lines if "request_id=" in line]
    assert ids == [FORGERY] * 3 + ["x" * 128]


def test_a_failure_is_json_too():
    _, err = ggufleet("inspect", "absent.gguf", "--log-format", "json", status=1)
    entry = json.loads(err)
    assert (entry["level"], "absent.gguf" in entry["message"]) == ("error", True)
