"""Each way in which a blocking caller leaves a call, and what importing a client loads."""

import subprocess
import sys
import threading

import pytest

from ggufleet import Client, DeadlineError, UnavailableError
from tests.coordinator.mock_worker import CACHED_TOKENS
from tests.coordinator.processes import eventually, free_port
from tests.coordinator.requests.test_readers import ENDLESS, cancelling


def test_leaving_a_loop_cancels(coordinator, worker, client):
    worker.say(ENDLESS)
    with cancelling(coordinator, worker):
        stream = client.stream_generate([1, 2], seed=3)
        for piece in stream:  # noqa: B007
            break
    reply = stream.result()
    assert (reply.text, reply.token_ids) == (piece.text, piece.token_ids)
    finish = reply.finish
    assert (finish.reason, finish.seed, finish.prompt_tokens) == ("cancelled", 3, 2)
    assert (finish.cached_tokens, finish.completion_tokens) == (CACHED_TOKENS, len(piece.token_ids))
    assert 0 < finish.first_token_seconds < finish.total_seconds


def test_leaving_a_block_cancels_before_the_first_token(coordinator, worker, client):
    with cancelling(coordinator, worker), client.stream_chat("x") as stream:
        eventually(lambda: worker.sequences)
        assert coordinator.metric("num_requests_waiting") == 1
    assert (stream.result().finish.reason, stream.result().finish.seed) == ("cancelled", None)


def test_another_thread_can_cancel(coordinator, worker, client):
    worker.say(b"a")
    with cancelling(coordinator, worker):
        stream = client.stream_generate("x")
        for _ in stream:
            assert coordinator.metric("num_requests_running") == 1
            threading.Timer(0.05, stream.cancel).start()
    assert stream.result().text == "a"


def test_a_timeout_fails_the_call_and_frees_its_work(coordinator, worker, client):
    with cancelling(coordinator, worker), pytest.raises(DeadlineError):
        client.generate("x", timeout=0.5)


def test_an_absent_coordinator_is_named():
    address = f"127.0.0.1:{free_port()}"
    with Client(address) as client, pytest.raises(UnavailableError, match=address):
        client.models()


def test_the_client_loads_no_server_code():
    program = """
import sys, ggufleet
assert "grpc" not in sys.modules
from ggufleet import *
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "ggufleet.client.clients" in loaded
    heavy = ("numpy", "numba", "cuda", "pycuda", "prometheus", "tokenizers", "ggufleet_")
    heavy += ("llvmlite", "pydantic", "starlette", "uvicorn")
    assert [name for name in loaded if name.startswith(heavy)] == []
