"""The Unix socket between a coordinator and the workers that were started beside it."""

import secrets
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ggufleet.rpc.local import Frames, frame, socket_name
from tests.coordinator.processes import eventually, free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="others have no abstract sockets")

LOGGED = """
import logging
logging.basicConfig(level="INFO")
"""
PATIENT = f"""{LOGGED}
sys.path.insert(0, {str(Path(__file__).parents[3])!r})
from tests.fleet import mishaps
from ggufleet_worker.service import attach
attach._RETURN_SECONDS = 600
"""
CUT_ON_DRAIN = f"""{PATIENT}
from itertools import takewhile
write = attach.WorkerService._write
def write_until_drain(*arguments):
    attach.WorkerService._write = write
    return takewhile(lambda event: not event.status.finishing, write(*arguments))
attach.WorkerService._write = write_until_drain
"""
OTHER_USER = """
import os
os.geteuid = lambda: os.getuid() + 1
"""
LOCAL = "attached from a local socket"


@pytest.fixture
def prefix():
    return f"ggufleet-test-{secrets.token_hex(8)}"


def generate(coordinator):
    return coordinator.client.generate([1, 2], seed=1, max_tokens=24, ignore_eos=True).token_ids


@pytest.mark.parametrize("size", [1, 3, 5, 1000])
def test_messages_are_found_wherever_the_stream_is_cut(size):
    messages, frames = [b"ab", b"", bytes(range(256)) * 2, b"c"], Frames()
    stream = frame(messages[0]) + frame(*messages[1:])
    pieces = [stream[at : at + size] for at in range(0, len(stream), size)]
    assert [each for piece in pieces for each in frames.feed(piece)] == messages


def test_a_stream_outlives_its_worker_and_the_next_is_dismissed(launch, tiny_model, prefix):
    settings = {"port": free_port(), "socket_prefix": prefix, "grace_seconds": 600, "threads": 1}
    doomed = launch.worker(tiny_model, prelude=f"{PATIENT}mishaps.die_after(3)", **settings)
    coordinator = launch.coordinator(
        doomed, prelude=LOGGED, socket_prefix=prefix, worker_wait_seconds=60
    )
    with ThreadPoolExecutor() as background:
        interrupted = background.submit(generate, coordinator)
        doomed.process.wait(60)
        heir = launch.worker(tiny_model, prelude=PATIENT, **settings)
    assert interrupted.result() == generate(coordinator)
    assert coordinator.metric("failovers_total") == 1
    assert f"lost worker {doomed.address}: it does not answer" in coordinator.log()
    assert LOCAL in doomed.log()
    assert LOCAL in heir.log()

    heir.process.terminate()
    assert heir.process.wait(30) == 0
    eventually(lambda: f"lost worker {heir.address}: it is stopping" in coordinator.log())
    assert "Traceback" not in heir.log() + coordinator.log()


@pytest.mark.parametrize("has_socket", [True, False])
def test_a_draining_worker_is_attached_again(launch, tiny_model, prefix, tmp_path, has_socket):
    (hold := tmp_path / "hold").touch()
    worker = launch.worker(
        tiny_model,
        prelude=f"{CUT_ON_DRAIN}mishaps.hold_after(32, {str(hold)!r})",
        socket_prefix=prefix if has_socket else None,
        grace_seconds=600,
        speculate="off",
        threads=1,
    )
    coordinator = launch.coordinator(worker, socket_prefix=prefix, worker_wait_seconds=60)
    expected = generate(coordinator)
    with ThreadPoolExecutor() as background:
        interrupted = background.submit(generate, coordinator)
        eventually(lambda: coordinator.metric("generation_tokens_total") > len(expected))
        worker.process.terminate()
        eventually(lambda: coordinator.metric("failovers_total") == 1)
        hold.unlink()
    assert interrupted.result() == expected
    assert worker.process.wait(30) == 0
    assert worker.log().count(LOCAL if has_socket else "attached from ipv4") == 2


def test_a_worker_serves_no_other_user(launch, tiny_model, prefix):
    worker = launch.worker(tiny_model, prelude=OTHER_USER, socket_prefix=prefix, threads=1)
    with socket.socket(socket.AF_UNIX) as connected:
        connected.connect(socket_name(prefix, worker.address))
        assert connected.recv(1) == b""


def test_grpc_serves_if_another_user_has_taken_the_name(launch, tiny_model, prefix):
    port = free_port()
    with socket.socket(socket.AF_UNIX) as squatter:
        squatter.bind(socket_name(prefix, f"127.0.0.1:{port}"))
        squatter.listen()
        worker = launch.worker(tiny_model, prelude=LOGGED, port=port, socket_prefix=prefix)
        coordinator = launch.coordinator(worker, prelude=OTHER_USER, socket_prefix=prefix)
        assert len(generate(coordinator)) == 24
        with squatter.accept()[0] as dialled:
            assert dialled.recv(1) == b""
    assert "cannot open a local socket" in worker.log()
    assert "attached from ipv4:127.0.0.1" in worker.log()
