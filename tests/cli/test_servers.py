"""serve, worker and coordinator."""

import shutil
import signal
import sys
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from ggufleet import Client, UnavailableError
from ggufleet.v1.worker_pb2_grpc import WorkerServiceStub
from ggufleet_cli.supervisor.local_fleet import memory_share
from ggufleet_kernels.cpu.threads import count_threads
from tests.cli.command import gone, metric, running
from tests.coordinator.processes import eventually, free_port


def check_standard_services(address, service):
    with grpc.insecure_channel(address) as channel:
        assert service in ProtoReflectionDescriptorDatabase(channel).get_services()
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_servers_started_apart_and_set_by_variables(tiny_model):
    ports = {"GGUFLEET_PORT": "0", "GGUFLEET_HTTP_PORT": "0"}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(running("worker", tiny_model, GGUFLEET_NAME=name, **ports))
            for name in ("a", "b")
        ]
        addresses = ",".join(worker.ready()[0] for worker in workers)
        coordinator = stack.enter_context(
            running("coordinator", GGUFLEET_WORKER=addresses, **ports)
        )
        address, http = coordinator.ready()
        assert address.startswith("127.0.0.1:")
        check_standard_services(address, "ggufleet.v1.InferenceService")
        check_standard_services(workers[0].ready()[0], "ggufleet.v1.WorkerService")
        with Client(address) as client:
            assert [model.name for model in client.models()] == ["a", "b"]
            client.generate([1, 2, 3], model="b", max_tokens=5, ignore_eos=True)

        assert metric(http, "generation_tokens_total") == 5
        assert metric(http, "time_to_first_token_seconds_count") == 1
        assert [metric(worker.ready()[1], "prompt_tokens_total") for worker in workers] == [0, 3]
        for server in (coordinator, *workers):
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait() == 0
            assert "Traceback" not in server.log()


def test_under_api_keys_the_workers_of_serve_take_only_its_coordinator(tiny_model, tmp_path):
    keys, key = tmp_path / "keys", "a-long-enough-key-for-a-test"
    keys.write_text(f"billing {key}\n")
    with running("serve", tiny_model, "--port", 0, "--api-keys-file", keys) as serve:
        with Client(serve.ready()[0], api_key=key) as client:
            assert len(client.generate([1], max_tokens=2, ignore_eos=True).token_ids) == 2
        with grpc.insecure_channel(serve.worker(0)[1]) as channel:
            call = WorkerServiceStub(channel).Attach(iter([]))
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED


def test_serve_offers_each_process_and_leaves_none_behind_when_killed(tiny_model):
    port = free_port()
    with running("serve", tiny_model, "--workers", 2, "--port", port, "--http-port", 0) as serve:
        address, http = serve.ready()
        assert address == f"127.0.0.1:{port}"
        check_standard_services(address, "ggufleet.v1.InferenceService")
        with Client(address) as client:
            [model] = client.models()
        share = max(count_threads(None) // 2, 1)
        assert [f", {share} thread" in device for device in model.devices] == [True, True]
        assert metric(http, "workers") == 2
        if sys.platform == "linux":
            serve.logged("attached from a local socket", times=2)
        for index in range(2):
            _, worker_address, worker_http = serve.worker(index)
            check_standard_services(worker_address, "ggufleet.v1.WorkerService")
            assert metric(worker_http, "device_memory_bytes") > 0

        children = serve.children()
        assert len(children) == 5  # the coordinator, and each worker with its watchdog
        serve.process.kill()
        eventually(lambda: gone(children))


def test_serve_starts_a_dead_worker_again_on_its_ports_and_backs_off(tiny_model, tmp_path):
    model = shutil.copy(tiny_model, tmp_path)
    with (
        running("serve", model, "--port", 0) as serve,
        Client(serve.ready()[0]) as client,
    ):
        before = client.generate("hello", seed=1, max_tokens=8).token_ids
        worker, *addresses = serve.worker(0)
        shutil.move(model, tmp_path / "away")
        worker.kill()
        assert serve.logged(r"worker 0 again in (\S+) s: .* signal 9") == "0.25"
        assert serve.logged(r"worker 0 again in (\S+) s: .*tiny\.gguf") == "0.5"
        shutil.move(tmp_path / "away", model)
        assert client.generate("hello", seed=1, max_tokens=8).token_ids == before
        assert list(serve.worker(0, life=2)[1:]) == addresses

        children = serve.children()
        [coordinator] = [child for child in children if child.cmdline()[-1] == "coordinator"]
        coordinator.kill()
        assert serve.process.wait() == 1
        assert serve.log().splitlines()[-1].startswith("ggufleet: coordinator died of signal 9")
        assert gone(children)


def test_serve_lets_calls_finish_after_one_signal_but_not_after_two(endless_model):
    with (
        running("serve", endless_model, "--port", 0, "--grace-seconds", 600) as serve,
        Client(serve.ready()[0]) as client,
    ):
        short = iter(client.stream_generate("a", max_tokens=200))
        endless = iter(client.stream_generate("b"))
        first, _ = next(short), next(endless)
        children = serve.children()
        serve.process.terminate()
        assert sum(len(piece.token_ids) for piece in (first, *short)) == 200
        assert serve.process.poll() is None
        serve.process.terminate()
        with pytest.raises(UnavailableError):
            list(endless)
        assert serve.process.wait() == 0
        assert gone(children)


def test_workers_on_one_device_divide_its_memory(tiny_model):
    def allowed_mib(workers):
        arguments = "--workers", workers, "--port", 0, "--kv-tokens", 10**12
        with running("serve", tiny_model, *arguments) as serve:
            return int(serve.logged(r"but (\d+) MiB may be used"))

    # Free memory moves between the two runs, but not by this much.
    assert 1.4 < allowed_mib(1) / allowed_mib(2) < 2.8


@pytest.mark.parametrize(("fraction", "workers"), [(0.9, 1), (0.9, 2), (1.0, 3), (1.0, 10)])
def test_workers_that_load_in_turn_get_equal_shares(fraction, workers):
    free = 1.0
    for loaded in range(workers):
        share = memory_share(fraction, workers, loaded)
        assert share <= 1
        assert free * share == pytest.approx(fraction / workers)
        free -= free * share
