"""Every kind of call and connection is admitted within a bound, and counted."""

import asyncio
import json
import queue
import signal
import socket
import ssl
from contextlib import ExitStack
from http.client import HTTPConnection

import grpc
import pytest

from ggufleet import Client, OverloadedError
from ggufleet.rpc.credentials import bearer
from ggufleet.rpc.status import RETRY_AFTER
from ggufleet.v1.inference_pb2 import GenerateRequest
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from tests.certificates import write_identity
from tests.coordinator.conftest import Launcher
from tests.coordinator.processes import eventually
from tests.tiny import IM_END

FILES, MAX_CALLS = 256, 200
FEW_FILES = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}))"
# A burst can keep a slow machine busy for long enough to be refused for that instead.
NEVER_SATURATED = (
    "from ggufleet_coordinator.api import saturation; saturation._PATIENCE_SECONDS = float('inf')"
)
FLOOD = {"authorization": "Bearer flood"}
TOKENIZE = "/ggufleet.v1.InferenceService/Tokenize"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("flood flood\nmodest modest\n")
    with Launcher() as launcher:
        mock = launcher.mock()
        settings = {"api_keys_file": keys, "max_calls": MAX_CALLS, "max_waiting_mib": 2}
        prelude = f"{FEW_FILES}; {NEVER_SATURATED}"
        yield mock, launcher.coordinator(mock, prelude=prelude, **settings)


@pytest.fixture
def server(servers):
    mock, server = servers
    mock.say()
    yield server
    eventually(lambda: server.in_flight() == 0)
    assert server.log() == ""


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def client_of(server, stack, key):
    return stack.enter_context(Client(server.address, api_key=key))


def connect(server, stack):
    connection = HTTPConnection(server.addresses[1], timeout=30)
    stack.callback(connection.close)
    return connection


def refuses(call):
    try:
        call()
    except OverloadedError as error:
        return error.retry_seconds > 0
    return False


def test_a_burst_of_calls_waits_or_is_refused_and_all_are_counted(server):
    before = server.metric("requests_total")

    async def burst():
        async with grpc.aio.insecure_channel(server.address) as channel:
            await channel.channel_ready()
            generate, request = InferenceServiceStub(channel).Generate, GenerateRequest(text="x")
            server.process.send_signal(signal.SIGSTOP)
            try:
                calls = [generate(request, metadata=bearer("flood")) for _ in range(4000)]
                await asyncio.sleep(0.2)
            finally:
                server.process.send_signal(signal.SIGCONT)
            while len(ended := [call for call in calls if call.done()]) < 4000 - MAX_CALLS:
                await asyncio.sleep(0.1)
            assert {await call.code() for call in ended} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
            assert {(await call.trailing_metadata())[RETRY_AFTER] for call in ended} == {"1000"}
            eventually(lambda: server.in_flight() == MAX_CALLS)

    asyncio.run(burst())
    eventually(lambda: server.metric("requests_total") == before + 4000)


def test_calls_that_never_become_requests_are_counted(server):
    def count(status):
        return server.metric("requests_total", status=status)

    cancelled, silence = count("CANCELLED"), queue.SimpleQueue()
    with grpc.insecure_channel(server.address) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/no.Such/Method")(b"", metadata=bearer("flood"))
        assert (caught.value.code(), count("UNIMPLEMENTED")) == (grpc.StatusCode.UNIMPLEMENTED, 1)
        with pytest.raises(grpc.RpcError):
            channel.stream_unary(TOKENIZE)(iter(silence.get, None), 1, bearer("flood"))
        silence.put(None)
    eventually(lambda: count("CANCELLED") == cancelled + 1)


def test_large_requests_are_refused_but_not_those_of_another_caller(server, stack):
    flood, modest = client_of(server, stack, "flood"), client_of(server, stack, "modest")
    upload = connect(server, stack)
    upload.request("POST", "/tokenize", b"{", FLOOD | {"content-length": str(2**21 - 100)})
    eventually(lambda: refuses(lambda: flood.tokenize("x" * 1000)))
    assert refuses(lambda: flood.generate("x", n=128))
    for body in (json.dumps({"prompt": "x" * 500_000}), iter([b" " * 1000, b"{}"])):
        connection = connect(server, stack)
        connection.request("POST", "/tokenize", body, FLOOD)
        response = connection.getresponse()
        assert (response.status, response.headers["retry-after"]) == (429, "1")
    assert len(modest.tokenize("x" * 1000)) == 1000
    upload.close()
    eventually(lambda: not refuses(lambda: flood.tokenize("x" * 1000)))


def test_idle_connections_make_way_and_a_busy_one_stays(servers, server, stack):
    mock, busy = servers[0], connect(server, stack)
    mock.sequences.clear()
    busy.request("POST", "/v1/completions", json.dumps({"prompt": "x"}), FLOOD)
    eventually(lambda: mock.sequences)
    host, port = server.addresses[1].split(":")
    idle = [stack.enter_context(socket.create_connection((host, port), 30)) for _ in range(FILES)]
    idle[-1].sendall(b"POST /tokenize HT")
    assert idle[0].recv(1) == b""
    assert client_of(server, stack, "modest").models()
    assert server.in_flight() == 1
    mock.go_on(mock.sequences[0], IM_END)
    assert busy.getresponse().status == 200


def test_http_requests_leave_connections_free_for_refusals_and_probes(server, stack):
    before = server.metric("refusals_total", reason="overloaded")
    for _ in range(FILES // 2):
        connect(server, stack).request("POST", "/v1/completions", '{"prompt": "x"}', FLOOD)

    def refused():
        return server.metric("refusals_total", reason="overloaded") - before

    eventually(lambda: server.in_flight() + refused() == FILES // 2)
    assert server.in_flight() == FILES // 2 * 7 // 16


def test_connections_that_finish_no_request_time_out(launch, stack, tmp_path):
    identity = write_identity(tmp_path)
    prelude = (
        "from ggufleet_coordinator.api.http import connections, server\n"
        "connections._REQUEST_SECONDS = server._IDLE_SECONDS = 0.5"
    )
    settings = {"tls_cert": identity.cert, "tls_key": identity.key, "prelude": prelude}
    server = launch.coordinator(launch.mock(), **settings)
    host, port = server.addresses[1].split(":")
    silent, slow = (stack.enter_context(socket.create_connection((host, port), 30)) for _ in "12")
    context = ssl.create_default_context(cafile=identity.ca)
    slow = stack.enter_context(context.wrap_socket(slow, server_hostname=host))
    slow.sendall(b"POST /tokenize HT")
    assert (silent.recv(1), slow.recv(1)) == (b"", b"")
    assert server.log() == ""
