"""Usage in the metrics, the access log and traces, and keys and certificates that change."""

import json
import shutil
import ssl
import threading
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from ggufleet import Client, GgufleetError
from ggufleet.rpc.credentials import bearer, channel_credentials
from ggufleet.v1.inference_pb2 import GenerateRequest
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet_coordinator.settings import CoordinatorSettings
from tests.certificates import write_identity
from tests.coordinator.api.test_access import fetch
from tests.coordinator.conftest import Launcher
from tests.coordinator.mock_worker import CACHED_TOKENS
from tests.coordinator.processes import eventually
from tests.tiny import IM_END

PRELUDE = """
import os; os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "20"
import ggufleet.rpc.reloading as reloading; reloading._CHECK_SECONDS = 0.05
from ggufleet_cli.logs import LogStyle; LogStyle(format="json").apply("test")
"""
KEYS = "search sesame-1\nsupport sesame-2\n"
PROMPT = "XYZZY"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A coordinator with keys, TLS, an access log and a collector of traces."""
    folder, spans = tmp_path_factory.mktemp("site"), []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector, Launcher() as launcher:
        threading.Thread(target=collector.serve_forever, args=[0.05]).start()
        launcher.callback(collector.shutdown)
        (keys := folder / "keys").write_text(KEYS)
        identity, mock = write_identity(folder), launcher.mock()
        mock.say(b"ok", IM_END)
        server = launcher.coordinator(
            mock,
            prelude=PRELUDE,
            api_keys_file=keys,
            tls_cert=identity.cert,
            tls_key=identity.key,
            access_log=True,
            otlp_traces_endpoint=f"http://127.0.0.1:{collector.server_port}/v1/traces",
        )
        yield SimpleNamespace(server=server, keys=keys, identity=identity, spans=spans)


def https(site, path, body=None, key="sesame-1", ca=None, **headers):
    context = ssl.create_default_context(cafile=ca or site.identity.ca)
    connection = HTTPSConnection(site.server.addresses[1], context=context)
    try:
        return fetch(connection, path, body, headers | {"authorization": f"Bearer {key}"})
    finally:
        connection.close()


def generate(site, ca=None, **metadata):
    credentials = channel_credentials(ca or site.identity.ca)
    with grpc.secure_channel(site.server.address, credentials) as channel:
        metadata = (*bearer("sesame-1"), *metadata.items())
        return InferenceServiceStub(channel).Generate(
            GenerateRequest(text=PROMPT), metadata=metadata
        )


def access_line(site, request_id):
    eventually(lambda: request_id in site.server.log())
    [line] = [line for line in site.server.log().splitlines() if request_id in line]
    return json.loads(line)


def test_usage_is_counted_by_caller_and_model(site):
    with Client(site.server.address, api_key="sesame-2", tls_ca=site.identity.ca) as client:
        client.generate([1] * 40, n=2)
    https(site, "/v1/completions", {"prompt": [1] * 10, "stream": True}, "sesame-2")
    samples = {
        sample.labels.get("kind") or sample.labels["status"]: sample.value
        for family in text_string_to_metric_families(https(site, "/metrics").text)
        for sample in family.samples
        if sample.labels.get("caller") == "support" and sample.name.endswith("_total")
    }
    assert samples == {"OK": 2, "prompt": 50, "cached": 2 * CACHED_TOKENS, "generation": 9}


def test_the_access_log_has_every_call_and_no_prompt_or_key(site):
    https(site, "/v1/completions", {"prompt": PROMPT}, x_request_id="served")
    https(site, "/v1/completions", {"prompt": "x", PROMPT: 1}, x_request_id="faulty")
    https(site, "/v1/completions", {"prompt": PROMPT}, "sesame-9", x_request_id="stranger")
    line = access_line(site, "served")
    expected = {"method": "POST /v1/completions", "caller": "search", "status": "OK"}
    expected |= {"model": "mock", "prompt_tokens": len(PROMPT), "completion_tokens": 3}
    assert expected.items() <= line.items()
    assert line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]
    assert access_line(site, "faulty")["status"] == "INVALID_ARGUMENT"
    assert access_line(site, "stranger")["status"] == "UNAUTHENTICATED"
    assert PROMPT not in site.server.log()
    assert "sesame" not in site.server.log()


@pytest.mark.parametrize("method", ["Generate", "POST /v1/completions"])
def test_a_trace_joins_the_callers_and_covers_each_phase(site, method):
    trace, parent = bytes([len(method)]) * 16, b"\x07" * 8
    traceparent = f"00-{trace.hex()}-{parent.hex()}-01"
    if method == "Generate":
        generate(site, traceparent=traceparent)
    else:
        https(site, "/v1/completions", {"prompt": PROMPT}, traceparent=traceparent)
    eventually(lambda: sum(span.trace_id == trace for span in site.spans) == 4)
    *phases, call = [span for span in site.spans if span.trace_id == trace]
    assert (call.name, call.parent_span_id) == (method, parent)
    assert [span.name for span in phases] == ["queue", "prompt", "decode"]
    assert {span.parent_span_id for span in phases} == {call.span_id}
    times = [at for span in phases for at in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [call.start_time_unix_nano, *times, call.end_time_unix_nano]
    assert times == sorted(times)
    assert PROMPT not in str(call)


def test_a_malformed_traceparent_harms_no_call(site):
    assert generate(site, traceparent="00-nonsense").reply.text == "ok"


def test_an_endpoint_needs_its_whole_url():
    with pytest.raises(GgufleetError, match="such as http://localhost:4318/v1/traces"):
        CoordinatorSettings(("localhost:1",), otlp_traces_endpoint="localhost:4317")


def test_keys_are_replaced_while_it_runs_and_a_bad_file_changes_nothing(site):
    def status(key):
        return https(site, "/v1/models", key=key).status

    site.keys.write_text(KEYS + "support sesame-3\n")
    eventually(lambda: status("sesame-3") == 200)
    site.keys.write_text("support sesame-4 weight=heavy\n")
    eventually(lambda: status("sesame-2") and "has a bad weight" in site.server.log())
    assert [status(f"sesame-{number}") for number in (2, 3, 4)] == [200, 200, 401]
    site.keys.write_text(KEYS)
    eventually(lambda: status("sesame-3") == 401)


def test_a_certificate_is_renewed_while_it_runs_once_its_key_matches(site, tmp_path):
    def complaints():
        generate(site)
        https(site, "/healthz")
        return site.server.log().count("must hold the private key")

    def trusted():
        try:
            return https(site, "/healthz", ca=renewed.ca) and generate(site, renewed.ca)
        except (ssl.SSLError, grpc.RpcError):
            return False

    renewed = write_identity(tmp_path)
    shutil.copy(renewed.cert, site.identity.cert)
    eventually(lambda: complaints() == 2)  # One is from each port.
    shutil.copy(renewed.key, site.identity.key)
    shutil.copy(renewed.ca, site.identity.ca)
    eventually(trusted)
