"""A coordinator of several processes acts as one. GGUFLEET_TEST_PROCESSES tries the rest so too."""

import os
import signal
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest

from ggufleet import Client, GgufleetError, OverloadedError, ServerError
from ggufleet.rpc.server import listen, reserve
from ggufleet.rpc.status import UnauthenticatedError
from ggufleet.v1.worker_pb2 import AttachResponse, Failure, Proposals
from ggufleet_coordinator import server
from ggufleet_coordinator.settings import CoordinatorSettings
from tests.coordinator.api.wire import RESPONSES, call
from tests.coordinator.mock_pooling_worker import MockPoolingWorker
from tests.coordinator.mock_worker import DIE, LOGPROB, _record
from tests.coordinator.processes import eventually
from tests.tiny import IM_END

KEYS = """main main
calls calls requests_per_minute=2
tokens tokens tokens_per_minute=4
single single concurrency=1
"""
MAX_CALLS = 6
JSON_LOGS = "from ggufleet_cli.logs import LogStyle; LogStyle(format='json').apply('test')"
FILE_GOES_ONCE = """
from ggufleet_coordinator.workers.pools import Pools
def file(pools, name, fingerprint, file=Pools.file, flag=PosixPath({flag!r})):
    if flag.exists():
        flag.unlink()
        fingerprint = "one that has gone"
    return file(pools, name, fingerprint)
Pools.file = file
"""
"""With the flag, the dispatcher answers as if a rollout had just ended the file that is named."""

MUTE_FRONT_END = """
import subprocess
from ggufleet_coordinator.processes import channel
channel._START_SECONDS, channel._SILENCE_SECONDS = 0, 1
def hang(_, Popen=subprocess.Popen, **options):
    return Popen(["sleep", "100"], **options)
subprocess.Popen = hang
"""


@pytest.fixture(scope="module")
def site(module_launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (keys := folder / "keys").write_text(KEYS)
    mock, embedder = module_launch.mock(), MockPoolingWorker()
    module_launch.callback(embedder.stop)
    coordinator = module_launch.coordinator(
        mock,
        embedder,
        processes=3,
        api_keys_file=keys,
        max_calls=MAX_CALLS,
        access_log=True,
        sessions=str(folder / "sessions.db"),
        prelude=JSON_LOGS + FILE_GOES_ONCE.format(flag=str(folder / "gone")),
    )
    yield SimpleNamespace(mock=mock, coordinator=coordinator, keys=keys, gone=folder / "gone")
    assert mock.breaches == []


@pytest.fixture
def clients(site):
    """Makes a client with a given key for each front end. They are in the order of `front_ends`."""
    site.mock.sequences.clear()
    site.mock.say(b"ok", IM_END)

    def client_of(front_end, key):
        """The kernel picks a connection's front end, so this dials until it picks that one."""
        while True:
            before = peers(front_end)
            client = stack.enter_context(
                Client(site.coordinator.address, api_key=key, reconnect_seconds=60)
            )
            grpc.channel_ready_future(client._coordinators.channels[0]).result(60)
            if peers(front_end) - before:
                return client

    with ExitStack() as stack:
        yield lambda key="main": [client_of(each, key) for each in front_ends(site)]
    eventually(lambda: site.coordinator.in_flight() == 0)


def front_ends(site):
    assert site.coordinator.address
    return psutil.Process(site.coordinator.process.pid).children()


def peers(process):
    return {each.raddr for each in process.net_connections() if each.raddr}


def listens(process):
    return sum(each.status == psutil.CONN_LISTEN for each in process.net_connections()) == 2


@pytest.mark.parametrize(
    ("cores", "workers", "processes"), [(1, 16, 1), (16, 4, 1), (2, 16, 2), (16, 6, 4), (64, 32, 8)]
)
def test_processes_go_by_the_cores_and_the_workers(monkeypatch, cores, workers, processes):
    monkeypatch.setattr(server, "usable_cores", lambda: cores)
    addresses = tuple(f"127.0.0.1:{port}" for port in range(1, workers + 1))
    assert server.count_processes(CoordinatorSettings(addresses)) == processes
    assert server.count_processes(CoordinatorSettings((), worker_dns=addresses)) == processes
    assert server.count_processes(CoordinatorSettings(addresses, processes=3)) == 3
    with pytest.raises(GgufleetError, match="processes is 0; it must be from 1 to 64"):
        CoordinatorSettings(addresses, processes=0)


def test_a_reserved_port_is_busy_for_other_servers():
    with reserve("127.0.0.1", 0) as port:
        with pytest.raises(GgufleetError, match="already in use"), reserve("127.0.0.1", port):
            pass
        with listen("127.0.0.1", port, shared=True)[0], listen("127.0.0.1", port, shared=True)[0]:
            socket.create_connection(("127.0.0.1", port)).close()
            with pytest.raises(GgufleetError, match="already in use"):
                listen("127.0.0.1", port)


def test_a_front_end_that_hangs_as_it_starts_is_killed(launch):
    coordinator = launch.coordinator(launch.mock(), processes=2, prelude=MUTE_FRONT_END)
    assert coordinator.process.wait(60) == 1
    assert "stopped answering, and was killed" in coordinator.log()


def test_rewinds_masks_stops_and_choices_cross_over(site, clients):
    first, second = clients()
    site.mock.say(b"abcdefghijklmnop", IM_END, wrong={0, 9, 10})
    reply = first.generate("x", logprobs=True, stop=["op"])
    assert (reply.text, reply.logprobs) == ("abcdefghijklmn", [LOGPROB] * 16)
    assert site.mock.sequences[0].rewinds == [0, 9, 10]
    site.mock.say(b"yes")
    replies = second.generate("x" * 40, regex="yes|no", n=3)
    assert [each.text for each in (replies, *replies.other_choices)] == ["yes"] * 3
    assert site.mock.sequences[-1].masks[-1] >> ord("s") & 1
    eventually(lambda: all(each.released for each in site.mock.sequences))


def test_a_stream_moves_with_all_its_tokens(site, clients):
    site.mock.scripts = [[*b"abc", DIE], [*b"de", IM_END]]
    assert clients()[0].generate([1]).text == "abcde"
    assert site.mock.sequences[-1].start.tokens == [1, *b"abc"]


def test_a_request_for_a_file_that_has_just_gone_begins_again(site):
    site.mock.say(b"ok", IM_END)
    site.gone.touch()
    status, _ = call(site.coordinator, RESPONSES, {"input": "Hello"}, authorization="Bearer main")
    assert (status, site.gone.exists()) == (200, False)


def test_a_failure_reaches_its_caller_and_a_lying_worker_is_dropped(site, clients):
    client = clients()[1]
    site.mock.say(b"a", Failure(message="out of luck"))
    with pytest.raises(ServerError, match="out of luck"):
        client.generate([1])
    site.mock.say(b"a")
    with client.stream_generate([1]):
        eventually(lambda: len(site.mock.sequences) == 2)
        id = site.mock.sequences[-1].start.id
        lie = Proposals(ids=[id], epochs=[0], positions=[99], records=_record(1, 1))
        site.mock.tell(AttachResponse(proposals=lie))
        eventually(lambda: "position 99 out of order" in site.coordinator.log())
    eventually(lambda: site.coordinator.metric("workers", state="attached") == 2)


def test_embeddings_cross_over(clients):
    first, second = (np.array(each.embed(["a b", "c"]).vectors) for each in clients())
    assert len(first) == 2
    assert np.array_equal(first, second)


def test_metrics_and_logs_are_those_of_all(site, clients):
    def counts():
        names = "generation_tokens_total", "time_to_first_token_seconds_count"
        return [site.coordinator.metric(name, model_name="mock") for name in names]

    tokens, first_tokens = counts()
    for index, client in enumerate(clients()):
        client.generate("x", request_id=f"counted-{index}")
        eventually(lambda: f'"request_id": "counted-{index}"' in site.coordinator.log())  # noqa: B023
    assert counts() == [tokens + 6, first_tokens + 2]
    loops = {each.labels.get("process") for each in site.coordinator.samples()}
    assert loops == {None, "dispatcher", "front end 0", "front end 1"}


def test_a_rate_is_one_for_all_front_ends(clients):
    first, second = clients("calls")
    assert first.models() == second.models()
    for client in (first, second):
        with pytest.raises(OverloadedError, match="2 requests a minute"):
            client.models()
    first, second = clients("tokens")
    first.generate([1] * 8)
    with pytest.raises(OverloadedError, match="4 tokens a minute") as refusal:
        second.generate([1])
    assert refusal.value.retry_seconds > 30


def test_so_are_a_concurrency_and_the_bound_on_calls(site, clients):
    site.mock.say(b"a")
    pair = clients("single")
    with ExitStack() as stack:
        for client in pair * (MAX_CALLS // 2):
            stack.enter_context(client.stream_generate([1]))
        eventually(lambda: site.coordinator.in_flight() == MAX_CALLS and site.mock.sequences)
        assert len(site.mock.sequences) == 1
        for client in pair:
            with pytest.raises(OverloadedError, match="too many calls"):
                client.models()


def test_sessions_and_stored_responses_are_shared(site, clients):
    first, second = clients()
    session = first.sessions.create()
    for client in (second, first):
        client.sessions.chat(session.id, "Hello")
    assert len(second.sessions.get(session.id).messages) == 4
    key = {"authorization": "Bearer main"}
    _, stored = call(site.coordinator, RESPONSES, {"input": "Hello"}, **key)
    for _ in range(12):  # Each has a connection of its own.
        found = call(site.coordinator, f"{RESPONSES}/{stored['id']}", None, "GET", **key)
        assert found == (200, stored)


def test_a_front_end_dies_and_nothing_is_lost(site, clients):
    coordinator, mock = site.coordinator, site.mock

    def replace_keys(text):
        """A busy disk can leave a file empty for long enough to be read and complained of."""
        (draft := site.keys.with_suffix(".new")).write_text(text)
        draft.replace(site.keys)

    replace_keys("main main\nnew new\n")
    time.sleep(1)
    assert all(client.models() for client in clients("new"))
    replace_keys("broken")
    eventually(lambda: "What was read before stays in use" in coordinator.log())

    mock.say(b"abc")
    streams = [client.stream_generate([1]) for client in clients()]
    pieces = [iter(stream) for stream in streams]
    for each in pieces:
        text = ""
        while text != "abc":
            text += next(each).text
    counted = [coordinator.metric(name) for name in ("generation_tokens_total", "requests_total")]
    mock.say(b"de", IM_END)
    victim, survivor = front_ends(site)
    victim.kill()
    eventually(lambda: sum(each.released for each in mock.sequences) == 1)
    assert "".join(piece.text for piece in pieces[0]) == "de"
    assert mock.sequences[-1].start.tokens == [1, *b"abc"]
    [untouched] = [
        each for each in mock.sequences[:2] if len(each.script) == 4 and not each.released
    ]
    mock.go_on(untouched, IM_END)
    assert streams[1].result().text == "abc"

    eventually(lambda: sum(map(listens, front_ends(site))) == 2, seconds=60)
    assert survivor in front_ends(site)
    assert coordinator.metric("front_end_restarts_total") == 1
    assert coordinator.metric("generation_tokens_total") == counted[0] + 4
    assert coordinator.metric("requests_total") == counted[1] + 3
    assert all(client.generate("x").text == "de" for client in clients("new"))
    for client in clients("calls"):
        with pytest.raises(UnauthenticatedError):
            client.models()
    assert coordinator.log().count("What was read before") == 1


def test_sigterm_to_every_process_lets_streams_finish(site):
    """This comes last, since it ends the coordinator."""
    site.mock.say(b"a")
    with Client(site.coordinator.address, api_key="main") as client:
        stream = client.stream_generate([1])
        pieces = iter(stream)
        assert next(pieces).text == "a"
        children = front_ends(site)
        for pid in (site.coordinator.process.pid, *(each.pid for each in children)):
            os.kill(pid, signal.SIGTERM)
        eventually(lambda: sum(each.is_running() for each in children) == 1)
        site.mock.go_on(site.mock.sequences[-1], ord("b"), IM_END)
        assert "".join(piece.text for piece in pieces) == "b"
    assert site.coordinator.process.wait(20) == 0
    assert not any(each.is_running() for each in children)
    assert "Traceback" not in site.coordinator.log()
