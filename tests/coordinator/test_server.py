"""The coordinator as a process: start, health, reflection, metrics and shutdown."""

import signal
import time
from contextlib import suppress

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client import CollectorRegistry

from ggufleet import Client, DeadlineError, GgufleetError, UnavailableError
from ggufleet.rpc.server import start_metrics
from ggufleet.v1.inference_pb2 import GenerateRequest
from ggufleet.v1.inference_pb2_grpc import InferenceServiceStub
from ggufleet_coordinator.settings import CoordinatorSettings
from tests.coordinator.mock_worker import MockWorker, vocabulary
from tests.coordinator.processes import eventually, free_port
from tests.tiny import IM_END

SERVICE = "ggufleet.v1.InferenceService"


def last_words(server):
    assert server.process.wait(30) == 1
    (line,) = server.log().splitlines()
    return line


def refuses(client):
    # gRPC can leave a call that arrives just as a server stops unanswered until the server exits.
    with suppress(UnavailableError, DeadlineError):
        client.models(timeout=2)
        return False
    return True


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workers": ()}, "at least one worker"),
        ({"workers": ("localhost",)}, "'localhost'; it must be HOST:PORT"),
        ({"run_ahead": -1}, "run_ahead is -1"),
        ({"stall_seconds": float("nan")}, "stall_seconds is nan"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(GgufleetError, match=message):
        CoordinatorSettings(**{"workers": ("127.0.0.1:1",)} | settings)


def test_with_no_usable_worker_it_fails_in_one_line(launch):
    absent = f"127.0.0.1:{free_port()}"
    strange = launch.mock(vocabulary=vocabulary(pre_tokenizer="invented"))
    port = free_port()
    itself = f"127.0.0.1:{port}"
    line = last_words(launch.coordinator(absent, itself, strange, port=port, startup_seconds=1))
    assert f"{absent} does not answer" in line
    assert f"{itself} is not a ggufleet worker" in line
    assert f"{strange.address} cannot be used" in line
    assert "invented" in line


def test_a_busy_port_fails_in_one_line(launch, coordinator, worker):
    grpc_port, http_port = (int(address.split(":")[1]) for address in coordinator.addresses)
    line = last_words(launch.coordinator(worker, port=grpc_port))
    assert line.startswith(f"cannot listen on 127.0.0.1:{grpc_port}: Address already in use")
    with pytest.raises(GgufleetError, match=f"{http_port}: Address already in use"):
        start_metrics(CollectorRegistry(), "127.0.0.1", http_port)
    with pytest.raises(GgufleetError, match="port is 65536"):
        MockWorker(port=65536)


def test_it_outwaits_a_load_and_health_follows_the_workers(launch):
    port, late_port = free_port(), free_port()
    loading = launch.mock(loading=True)
    coordinator = launch.coordinator(
        loading, f"127.0.0.1:{late_port}", port=port, startup_seconds=0.4
    )
    options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
    channel = launch.enter_context(grpc.insecure_channel(f"127.0.0.1:{port}", options))
    watch = HealthStub(channel).Watch(HealthCheckRequest(service=SERVICE), wait_for_ready=True)
    assert next(watch).status == HealthCheckResponse.NOT_SERVING
    with pytest.raises(UnavailableError, match="no worker is attached yet"):
        Client(f"127.0.0.1:{port}").generate("x")
    time.sleep(0.8)

    loading.set_loading(False)
    assert next(watch).status == HealthCheckResponse.SERVING
    assert coordinator.address == f"127.0.0.1:{port}"
    assert f"127.0.0.1:{late_port} does not answer" in coordinator.log()
    loading.stop()
    assert next(watch).status == HealthCheckResponse.NOT_SERVING
    launch.mock(port=late_port)
    assert next(watch).status == HealthCheckResponse.SERVING
    assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def test_reflection_describes_the_service(coordinator):
    with grpc.insecure_channel(coordinator.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
        (service,) = database.FindFileContainingSymbol(SERVICE).service
        for method in service.method:
            call = channel.unary_stream(f"/{SERVICE}/{method.name}")(b"\xff")
            assert call.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_pings_during_a_silent_call_are_allowed(coordinator, worker):
    # A client pings once a second at most, and by default a server hangs up at the fourth.
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(coordinator.address, options) as channel:
        request = GenerateRequest(text="x", options={"time_limit_seconds": 4.5})
        assert InferenceServiceStub(channel).Generate(request).reply.finish.total_seconds > 4


def test_counters_equal_what_clients_received(coordinator, worker, client):
    def read():
        return [
            coordinator.metric("prompt_tokens_total"),
            coordinator.metric("generation_tokens_total"),
            coordinator.metric("time_to_first_token_seconds_count"),
            coordinator.metric("e2e_request_latency_seconds_count"),
            coordinator.metric("request_success_total", finished_reason="end_of_turn"),
            coordinator.metric("request_success_total", finished_reason="stop"),
            coordinator.metric("request_success_total", finished_reason="length"),
        ]

    before = read()
    worker.say(b"abcdefgh", IM_END, wrong=[1])
    replies = [
        client.generate([1, 2, 3], **each) for each in ({}, {"stop": "c"}, {"max_tokens": 2})
    ]
    received = sum(len(reply.token_ids) for reply in replies)
    assert [b - a for a, b in zip(before, read(), strict=True)] == [9, received, 3, 3, 1, 1, 1]
    bounds = [float(each.labels["le"]) for each in coordinator.samples() if "le" in each.labels]
    assert min(bounds) == 0.00025


def test_sigterm_refuses_new_calls_and_lets_streams_finish(launch):
    worker = launch.mock()
    coordinator = launch.coordinator(worker, grace_seconds=200)
    channel = launch.enter_context(grpc.insecure_channel(coordinator.address))
    watch = HealthStub(channel).Watch(HealthCheckRequest())
    assert next(watch).status == HealthCheckResponse.SERVING
    worker.say(b"ab")
    stream = coordinator.client.stream_generate("x")
    eventually(lambda: coordinator.metric("generation_tokens_total") == 2)

    coordinator.process.terminate()
    assert next(watch).status == HealthCheckResponse.NOT_SERVING
    eventually(lambda: refuses(coordinator.client))
    worker.stop()
    worker = launch.mock(port=worker.port, loading=True)
    worker.say(b"cd", IM_END)
    worker.set_loading(False)
    assert stream.result().text == "abcd"
    assert coordinator.process.wait(20) == 0
    assert "Traceback" not in coordinator.log()


@pytest.mark.parametrize(("grace_seconds", "signals"), [(0.1, 1), (200, 2)])
def test_the_grace_period_ends_in_time_or_at_a_second_signal(launch, grace_seconds, signals):
    worker = launch.mock()
    coordinator = launch.coordinator(worker, grace_seconds=grace_seconds)
    stream = coordinator.client.stream_generate("x")
    eventually(lambda: worker.sequences)
    for _ in range(signals):
        coordinator.process.send_signal(signal.SIGINT)
        eventually(lambda: refuses(coordinator.client))
    with pytest.raises(UnavailableError):
        stream.result()
    assert coordinator.process.wait(20) == 0
    assert coordinator.log() == ""


def test_a_signal_during_the_wait_for_workers_exits_cleanly(launch):
    port = free_port()
    coordinator = launch.coordinator(launch.mock(loading=True), port=port)
    with Client(f"127.0.0.1:{port}") as client:
        eventually(lambda: not refuses(client))
    coordinator.process.terminate()
    assert coordinator.process.wait(20) == 0
    assert coordinator.process.stdout.read() == coordinator.log() == ""
