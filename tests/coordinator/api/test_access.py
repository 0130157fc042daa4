"""API keys, TLS, request ids, probes, and what is logged and counted of calls."""

import asyncio
import json
import signal
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ggufleet import (
    AsyncClient,
    Client,
    GgufleetError,
    RequestError,
    UnauthenticatedError,
    UnavailableError,
    UnknownSessionError,
)
from ggufleet.rpc.credentials import bearer, channel_credentials
from ggufleet.v1 import inference_pb2, session_pb2
from ggufleet_coordinator.api.auth import Gate
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.settings import CoordinatorSettings
from tests.certificates import write_identity
from tests.coordinator.conftest import Launcher
from tests.coordinator.processes import eventually
from tests.tiny import IM_END

KEYS = {"search": "sesame-one", "support": "sesame-two"}
LOG_ALL = "from ggufleet_cli.logs import LogStyle; LogStyle('debug', format='json').apply('test')"


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
    return path


class Guarded:
    """A coordinator with keys and TLS, which logs all that it can."""

    def __init__(self, launcher, keys_file):
        self.ca, cert, key = write_identity(keys_file.parent)
        self.mock = launcher.mock()
        self.mock.say(b"ok", IM_END)
        settings = {"api_keys_file": keys_file, "tls_cert": cert, "tls_key": key}
        settings["sessions"] = str(keys_file.with_name("sessions.db"))
        self.server = launcher.coordinator(self.mock, prelude=LOG_ALL, **settings)

    def client(self, key=KEYS["search"]):
        return Client(self.server.address, api_key=key, tls_ca=self.ca)

    def channel(self):
        return grpc.secure_channel(self.server.address, channel_credentials(self.ca))

    def fetch(self, path, body=None, **headers):
        context = ssl.create_default_context(cafile=self.ca)
        return fetch(
            HTTPSConnection(self.server.addresses[1], context=context), path, body, headers
        )


def fetch(connection, path, body=None, headers=()):
    headers = {name.replace("_", "-"): value for name, value in dict(headers).items()}
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


@pytest.fixture(scope="module")
def guarded(keys_file):
    with Launcher() as launcher:
        yield Guarded(launcher, keys_file)


@pytest.mark.parametrize("header", [None, "Bearer sesame-on", "Bearer search", "sesame-one"])
def test_only_health_and_metrics_are_open(guarded, header):
    services = [*inference_pb2.DESCRIPTOR.services_by_name.values()]
    services += session_pb2.DESCRIPTOR.services_by_name.values()
    methods = [f"/{each.full_name}/{name}" for each in services for name in each.methods_by_name]
    methods.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    headers = {"authorization": header} if header else {}
    with guarded.channel() as channel:
        for method in methods:
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(method)(b"", metadata=tuple(headers.items()))
            assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
    for path, body in [("/v1/models", None), ("/v1/completions", {"prompt": "x"}), ("/no", None)]:
        response = guarded.fetch(path, body, **headers)
        assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer")
        assert json.loads(response.text)["error"]["code"] == "invalid_api_key"
    for path in ("/healthz", "/readyz", "/metrics"):
        assert guarded.fetch(path, **headers).status == 200


@pytest.mark.skipif(sys.platform != "linux", reason="only there does it have one")
@pytest.mark.parametrize("key", [KEYS["search"], "wrong"])
def test_the_probes_socket_serves_nothing_else(guarded, key):
    assert guarded.server.address
    coordinator = psutil.Process(guarded.server.process.pid)
    own = [
        one
        for each in (coordinator, *coordinator.children())
        for one in each.net_connections("unix")
    ]
    name = next(each.laddr[1:] for each in own if each.laddr.startswith("@ggufleet-probe-"))
    methods = [
        "/ggufleet.v1.InferenceService/ListModels",
        "/ggufleet.v1.InferenceService/StreamGenerate",
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        "/ggufleet.Probe/guess",
    ]
    with grpc.insecure_channel(f"unix-abstract:{name}") as channel:
        for method in methods:
            with pytest.raises(grpc.RpcError) as caught:
                next(channel.unary_stream(method)(b"", metadata=bearer(key)))
            assert caught.value.code() is grpc.StatusCode.PERMISSION_DENIED


def test_a_client_needs_its_key_and_tls(guarded, monkeypatch):
    monkeypatch.setenv("GGUFLEET_API_KEY", KEYS["support"])
    with guarded.client(None) as client:
        assert client.stream_generate("x").result().text == "ok"

    async def ask():
        async with AsyncClient(guarded.server.address, tls_ca=guarded.ca) as client:
            return await client.chat("x")

    assert asyncio.run(ask()).text == "ok"
    with guarded.client("wrong") as client, pytest.raises(UnauthenticatedError, match="not one of"):
        client.stream_generate("x").result()
    for options in ({}, {"tls": True}):  # no TLS, and an authority that it does not know
        with Client(guarded.server.address, **options) as client, pytest.raises(UnavailableError):
            client.models()
    with pytest.raises(RequestError, match=r"^the API key must be one word of [\w ]+$"):
        guarded.client("two\nlines")


def test_a_session_belongs_to_its_key(guarded):
    with guarded.client() as owner, guarded.client(KEYS["support"]) as other:
        session = owner.sessions.create("Hello")
        with pytest.raises(UnknownSessionError):
            other.sessions.get(session.id)
        assert owner.sessions.chat(session.id, "Again").text == "ok"
    assert guarded.mock.sequences[-1].start.cache_salt == b"search"


def test_keys_share_cached_prefixes_only_when_told_to(guarded, launch, keys_file):
    sharing = launch.coordinator(guarded.mock, api_keys_file=keys_file, share_prefixes=True)
    for name, key in KEYS.items():
        guarded.fetch("/v1/completions", {"prompt": "x"}, authorization=f"Bearer {key}")
        with guarded.client(key) as salted, Client(sharing.address, api_key=key) as shared:
            salted.generate("x")
            shared.generate("x")
        salts = [sequence.start.cache_salt for sequence in guarded.mock.sequences[-3:]]
        assert salts == [name.encode(), name.encode(), b""]


def test_a_request_id_reaches_the_worker_the_log_and_the_caller(guarded):
    bearer = f"Bearer {KEYS['search']}"
    with guarded.client() as client:
        ids = [client.generate("x", request_id=each).finish.request_id for each in ("mine", None)]
    for headers in ({"x_request_id": "theirs"}, {}):
        response = guarded.fetch(
            "/v1/completions", {"prompt": "x"}, authorization=bearer, **headers
        )
        ids.append(response.headers["x-request-id"])
    with guarded.channel() as channel:
        request = inference_pb2.GenerateRequest(text="x").SerializeToString()
        generate = channel.unary_unary("/ggufleet.v1.InferenceService/Generate")
        _, call = generate.with_call(request, metadata=[("authorization", bearer)])
        ids.append(dict(call.trailing_metadata())["x-request-id"])
    assert (ids[0], ids[2], len(set(ids))) == ("mine", "theirs", 5)
    assert [sequence.start.request_id for sequence in guarded.mock.sequences[-5:]] == ids
    eventually(lambda: all(f'"request_id": "{each}"' in guarded.server.log() for each in ids))


@pytest.mark.parametrize("bad", ["a b", "x" * 129, "é"])
def test_a_bad_request_id_is_refused(guarded, bad):
    with guarded.client() as client, pytest.raises(RequestError, match="from 1 to 128"):
        client.generate("x", request_id=bad)
    response = guarded.fetch("/v1/models", authorization="Bearer sesame-one", x_request_id=bad)
    assert response.status == 400
    assert response.headers["x-request-id"] != bad


def test_keys_and_prompts_stay_out_of_logs_and_metrics(guarded):
    with guarded.client() as client, guarded.client("sesame-wrong") as stranger:
        client.chat("private words")
        for refused in (client, stranger):
            with pytest.raises(GgufleetError):
                refused.chat("private words", model="private name", request_id="refused")
    guarded.fetch("/private?sesame-one", authorization="Bearer sesame-one", x_request_id="last")
    eventually(lambda: '"last"' in guarded.server.log())
    for text in (guarded.server.log(), guarded.fetch("/metrics").text):
        assert "UNAUTHENTICATED" in text
        assert "private" not in text
        assert "sesame" not in text


def test_listening_beyond_loopback_takes_keys_or_a_flag(keys_file):
    def gate(**settings):
        return Gate(CoordinatorSettings(("127.0.0.1:1",), host="0.0.0.0", **settings), Metrics())

    with pytest.raises(GgufleetError, match="pass --api-keys-file, or --insecure"):
        gate()
    assert gate(insecure=True).identify(None) == ""
    assert gate(api_keys_file=keys_file).identify(None) is None


def test_readiness_follows_workers_and_signals(launch):
    mock = launch.mock()
    server = launch.coordinator(mock)

    def probes():
        return [
            fetch(HTTPConnection(server.addresses[1]), p).status for p in ("/healthz", "/readyz")
        ]

    assert probes() == [200, 200]
    mock.stop()
    eventually(lambda: probes() == [200, 503])
    launch.mock(port=mock.port)
    eventually(lambda: probes() == [200, 200])
    with server.client.stream_generate("x"):
        eventually(lambda: server.in_flight() == 1)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: probes() == [200, 503])


def test_metrics_equal_what_callers_saw(launch):
    mock = launch.mock()
    server = launch.coordinator(mock)
    mock.say(b"four", IM_END)
    server.client.generate([1, 2, 3], n=2)
    fetch(HTTPConnection(server.addresses[1]), "/v1/completions", {"prompt": [1], "stream": True})
    fetch(HTTPConnection(server.addresses[1]), "/v1/completions", {"prompt": [1], "top_p": 2})
    with pytest.raises(RequestError):
        server.client.generate("x", model="absent")
    mock.say()
    with server.client.stream_generate([1]):
        eventually(lambda: server.in_flight() == 1)
    eventually(lambda: server.metric("requests_total") == 5)
    statuses = {"OK": 2, "INVALID_ARGUMENT": 1, "NOT_FOUND": 1, "CANCELLED": 1}
    assert {each: server.metric("requests_total", status=each) for each in statuses} == statuses
    expected = {
        "refusals_total": 2,
        "request_queue_time_seconds_count": 3,
        "inter_token_latency_seconds_count": 3 * 4,
        "request_prompt_tokens_sum": 3 + 3 + 1 + 1,
        "request_generation_tokens_sum": 3 * 5,
    }
    assert {name: server.metric(name) for name in expected} == expected
