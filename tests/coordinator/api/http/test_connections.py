"""Clients that leave, and the server's start, faults and end."""

import socket

import pytest

from ggufleet.rpc.status import INTERNAL_ERROR
from tests.coordinator.api.wire import COMPLETIONS, call, send
from tests.coordinator.processes import eventually
from tests.coordinator.requests.test_validation import FAULTY_TOKENIZER
from tests.tiny import IM_END


@pytest.mark.parametrize(
    ("fields", "script", "sequences"),
    [
        ({}, b"", 1),
        ({}, b"abc", 1),
        ({"stream": True}, b"", 1),
        ({"stream": True}, b"abc", 1),
        ({"prompt": ["x", "y"], "n": 2}, b"abc", 4),
    ],
)
def test_a_dropped_connection_cancels_the_work(coordinator, worker, fields, script, sequences):
    def cancelled():
        return coordinator.metric("request_success_total", finished_reason="cancelled")

    before = cancelled()
    worker.say(script)
    with send(coordinator, COMPLETIONS, {"prompt": "x"} | fields) as connection:
        eventually(lambda: len(worker.sequences) == sequences)
        if script and fields.get("stream"):
            assert connection.getresponse().readline().startswith(b"data: ")
    eventually(lambda: all(each.released for each in worker.sequences))
    assert cancelled() == before + sequences


def test_one_bad_prompt_cancels_the_rest_of_its_batch(coordinator, worker):
    assert call(coordinator, COMPLETIONS, {"prompt": [[1], [-1]]})[0] == 400
    eventually(lambda: coordinator.in_flight() == 0)


def test_half_a_body_and_an_offer_to_upgrade_do_no_harm(coordinator, worker):
    with send(coordinator, COMPLETIONS, b"{", **{"Content-Length": 100}):
        pass
    worker.say(b"a", IM_END)
    upgrade = {"Connection": "Upgrade", "Upgrade": "h2c"}  # as Java's client sends by default
    assert (
        call(coordinator, COMPLETIONS, {"prompt": "x"}, **upgrade)[1]["choices"][0]["text"] == "a"
    )


def test_a_busy_port_fails_in_one_line(launch, worker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        coordinator = launch.coordinator(worker, http_port=port)
        assert coordinator.process.wait(30) == 1
    expected = f"cannot listen on 127.0.0.1:{port}: Address already in use; choose another port"
    assert coordinator.log() == f"{expected} or host\n"


def test_with_no_port_none_of_it_is_loaded(launch):
    barred = "sys.modules.update(uvicorn=None, starlette=None, msgspec=None)"
    assert launch.coordinator(launch.mock(), http_port=None, prelude=barred).client.models()


def test_faults_of_the_fleet_are_5xx_without_our_own_text(launch):
    worker = launch.mock()
    coordinator = launch.coordinator(worker, prelude=FAULTY_TOKENIZER, worker_wait_seconds=0)
    for fault in ("raise", "cancel"):
        status, answer = call(coordinator, COMPLETIONS, {"prompt": fault})
        assert (status, answer["error"]["message"]) == (500, INTERNAL_ERROR)
    assert "a secret" in coordinator.log()
    worker.stop()
    assert call(coordinator, COMPLETIONS, {"prompt": [1], "stream": True})[0] == 503


def test_sigterm_refuses_new_requests_and_lets_others_finish(launch):
    worker = launch.mock()
    coordinator = launch.coordinator(worker, grace_seconds=200)
    worker.say(b"ab")
    with send(coordinator, COMPLETIONS, {"prompt": "x"}) as connection:
        eventually(lambda: coordinator.metric("generation_tokens_total") == 2)
        coordinator.process.terminate()
        eventually(lambda: call(coordinator, COMPLETIONS, {})[0] == 503)
        assert coordinator.in_flight() == 1
        worker.stop()
        worker = launch.mock(port=worker.port, loading=True)
        worker.say(b"cd", IM_END)
        worker.set_loading(False)
        assert b'"text":"abcd"' in connection.getresponse().read()
    assert coordinator.process.wait(20) == 0
    assert "Traceback" not in coordinator.log()


def test_the_grace_period_ends(launch):
    worker = launch.mock()
    coordinator = launch.coordinator(worker, grace_seconds=0.1)
    with send(coordinator, COMPLETIONS, {"prompt": "x"}) as connection:
        eventually(lambda: worker.sequences)
        coordinator.process.terminate()
        with pytest.raises(ConnectionError):
            connection.getresponse()
    assert coordinator.process.wait(20) == 0
    assert coordinator.log() == ""
