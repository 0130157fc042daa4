"""A worker as a process: its start, its ports, its metrics and its end."""

import re
import signal
import time
from importlib.metadata import version

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from ggufleet.modelfile import read_model
from ggufleet.modelfile.vocabulary import read_vocabulary
from tests.coordinator.processes import free_port
from tests.worker.faults import BUG, DEVICE_FAULT, HOLD, HOLD_GIL, RESUME
from tests.worker.peer import Peer, prompt

SERVICE = "ggufleet.v1.WorkerService"
Health = health_pb2.HealthCheckResponse


def watch_health(channel, service=""):
    request = health_pb2.HealthCheckRequest(service=service)
    replies = health_pb2_grpc.HealthStub(channel).Watch(request, timeout=60)
    return (reply.status for reply in replies)


def test_hello(peer, faulty_model):
    hello, file = peer.hello, read_model(faulty_model)
    assert (hello.model, hello.fingerprint) == (file.name, file.fingerprint)
    assert (hello.architecture, hello.context_length, hello.max_sequences) == ("llama", 512, 8)
    assert hello.version == version("ggufleet")
    assert hello.device.startswith("cpu")
    assert hello.vocabulary == read_vocabulary(file)


def test_reflection(peer):
    database = ProtoReflectionDescriptorDatabase(peer.channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    assert database.FindFileContainingSymbol(SERVICE).name == "ggufleet/v1/worker.proto"


def test_the_load_is_logged_and_exported(worker):
    for stage in ("read", "compile", "upload", "warm_up"):
        assert worker.metric("load_seconds", stage=stage) > 0
    for purpose in ("weights", "kv_cache"):
        assert worker.metric("device_memory_bytes", purpose=purpose) > 0
    assert re.search(r"on cpu.* compile \S+ s, upload \S+ s, warm-up \S+ s\n", worker.log())


def test_the_counters_follow_the_work(worker, peer):
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "time_to_first_token_seconds_count": 2,
    }
    before = {name: worker.metric(name) for name in expected}
    for overrule in ({}, {40: 256, 42: 256}):
        peer.generate([prompt(40, seed=500)], 5, overrule)
    peer.sync()
    model = peer.hello.model
    grown = {name: worker.metric(name, model_name=model) - before[name] for name in expected}
    assert grown == expected


def test_a_worker_that_waits_for_a_commit_does_not_spin(worker, peer):
    peer.start([70], 5, run_ahead=0)
    peer.row()
    process = psutil.Process(worker.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    assert sum(process.cpu_times()[:2]) - before < 0.05


def test_it_listens_while_it_loads_and_serves_only_afterwards(launch):
    port = free_port()
    worker = launch.worker(hold_upload=True, port=port, http_port=None, name="other")
    assert worker.process.stdout.readline() == "held\n"
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        watches = [watch_health(channel, service) for service in ("", SERVICE)]
        assert [next(watch) for watch in watches] == [Health.NOT_SERVING] * 2
        with pytest.raises(grpc.RpcError, match=r"(?s)UNAVAILABLE.*still loading"):
            Peer(f"127.0.0.1:{port}")
        worker.process.send_signal(RESUME)
        assert [next(watch) for watch in watches] == [Health.SERVING] * 2
    assert worker.addresses == [f"127.0.0.1:{port}", "None"]
    assert launch.peer(worker).hello.model == "other"


@pytest.mark.parametrize(("setting", "index"), [("port", 0), ("http_port", 1)])
def test_a_second_server_on_a_port_fails_before_it_loads(launch, worker, setting, index):
    busy = worker.addresses[index]
    second = launch.worker(hold_upload=True, **{setting: int(busy.rpartition(":")[2])})
    assert second.process.wait(60) == 1
    (line,) = second.log().splitlines()
    assert f"cannot listen on {busy}" in line


@pytest.mark.parametrize(
    ("moment", "number"),
    [("load", signal.SIGTERM), ("step", signal.SIGINT), ("idle", signal.SIGTERM)],
)
def test_a_signal_ends_it_cleanly(launch, moment, number):
    worker = launch.worker(hold_upload=moment == "load")
    if moment != "load":
        peer = launch.peer(worker)
    if moment == "step":
        peer.start([HOLD], 1)
    if moment != "idle":
        assert worker.process.stdout.readline() == "held\n"
    worker.process.send_signal(number)
    assert worker.process.wait(60) == 0
    assert worker.process.stdout.read() == "closed\n"
    assert "Traceback" not in worker.log()


@pytest.mark.parametrize(
    ("token", "last_words"),
    [(DEVICE_FAULT, "the device fell off the bus"), (BUG, "the engine failed with IndexError")],
)
def test_an_engine_error_turns_health_bad_and_ends_the_worker(launch, token, last_words):
    worker = launch.worker()
    peer = launch.peer(worker)
    watch = watch_health(peer.channel)
    assert next(watch) == Health.SERVING
    peer.start([token], 1)
    assert next(watch) == Health.NOT_SERVING
    # The stream breaks with no Failure, so that its sequences may go on elsewhere.
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        peer.hear_out()
    assert worker.process.wait(60) == 1
    assert worker.process.stdout.read() == "closed\n"
    assert worker.log().splitlines()[-1].startswith(last_words)
    assert ("Traceback" in worker.log()) == (token == BUG)


def test_a_step_that_hangs_ends_the_worker_and_waiting_for_commands_does_not(launch):
    worker = launch.worker(step_stall_seconds=1)
    peer = launch.peer(worker)
    watch = watch_health(peer.channel)
    assert next(watch) == Health.SERVING
    peer.start([70], 5, masked=True)
    time.sleep(1.5)
    peer.sync()
    peer.start([HOLD], 1)
    assert next(watch) == Health.NOT_SERVING
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        peer.hear_out()
    assert worker.process.wait(60) == 1
    assert "no progress for 1 s" in worker.log()
    assert max(status.stalled_seconds for status in peer.statuses) > 0
    assert not any(status.draining for status in peer.statuses)


def test_a_step_that_hangs_with_the_gil_ends_the_worker_and_being_stopped_does_not(launch):
    worker = launch.worker(step_stall_seconds=0.5, closing_seconds=0.5)
    peer = launch.peer(worker)
    worker.process.send_signal(signal.SIGSTOP)
    time.sleep(1.6)
    worker.process.send_signal(signal.SIGCONT)
    peer.sync()
    launch.peer(worker).start([HOLD_GIL], 1)
    assert worker.process.wait(60) == 1
    assert "faulty_submit" in worker.log()
