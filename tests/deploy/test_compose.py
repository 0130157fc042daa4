"""The Compose files, as Compose reads them, and their services as local processes."""

import subprocess
from pathlib import Path

import pytest
import yaml

from ggufleet import Client
from ggufleet.hub import DEFAULT_MODEL
from tests.coordinator.processes import eventually
from tests.deploy.containers import Containers
from tests.deploy.dockerfiles import image
from tests.deploy.tools import ROOT, compose, run


@pytest.fixture(scope="module")
def services():
    return compose("docker-compose.yml")


def test_with_no_variables_it_needs_no_gpu_and_is_published_on_loopback(services):
    assert services.keys() == {"coordinator", "worker", "valkey", "prometheus", "grafana"}
    assert services["worker"]["command"][0] == DEFAULT_MODEL
    assert services["worker"]["environment"]["GGUFLEET_DEVICE"] == "cpu"
    assert "nvidia" not in str(services)
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    # Either would stop --scale.
    assert not services["worker"].keys() & {"ports", "container_name"}


def test_one_more_file_puts_the_workers_on_gpus():
    worker = compose("docker-compose.yml", "docker-compose.gpu.yml")["worker"]
    [device] = worker["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], worker["environment"]["GGUFLEET_DEVICE"]) == ("nvidia", "cuda")


def test_one_more_file_adds_an_embedder_and_a_reranker_under_the_workers_name():
    files = "docker-compose.yml", "docker-compose.retrieval.yml"
    services = compose(*files, GGUFLEET_CONTEXT="8192", GGUFLEET_RERANKER="mine.gguf")
    assert services["reranker"]["command"][0] == "mine.gguf"
    assert services["worker"]["environment"]["GGUFLEET_CONTEXT"] == "8192"
    for service in (services["embedder"], services["reranker"]):
        assert service["networks"]["default"]["aliases"] == ["worker"]
        assert service["environment"]["GGUFLEET_CONTEXT"] == ""
        for key in ("build", "volumes", "healthcheck", "read_only"):
            assert service[key] == services["worker"][key]


def test_prometheus_and_grafana_find_their_files_and_targets(services, tmp_path):
    files = {
        volume["target"]: Path(volume["source"])
        for name in ("prometheus", "grafana")
        for volume in services[name]["volumes"]
        if volume["type"] == "bind"
    }
    for target, source in files.items():
        (tmp_path / target[1:]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / target[1:]).write_bytes(source.read_bytes())
    config = tmp_path / "etc/prometheus/prometheus.yml"
    assert "rules found" in run("promtool", "check", "config", config)
    for job in yaml.safe_load(config.read_text())["scrape_configs"]:
        [search] = job["dns_sd_configs"]
        [name] = search["names"]
        assert name in services
        assert job["job_name"] == f"ggufleet-{name}"
        assert search["port"] == int(image(name).variables["GGUFLEET_HTTP_PORT"])

    provisioned = files["/etc/grafana/provisioning/dashboards/ggufleet.yml"]
    [provider] = yaml.safe_load(provisioned.read_text())["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert Path(home).parent == Path(provider["options"]["path"])
    assert files[home] == ROOT / "helm/files/dashboard.json"


def test_its_services_answer(tiny_model, tmp_path):
    services = compose("docker-compose.yml", GGUFLEET_MODEL="/cache/models/tiny.gguf")
    with Containers(tmp_path) as containers:
        containers.volume("models", {"tiny.gguf": tiny_model.read_bytes()})
        containers.names = {name: containers.addresses[name] for name in services}
        processes = {}
        # Compose waits for nothing, so the worst order must do.
        for name in ("coordinator", "worker", "valkey"):
            service = services[name]
            role = Path(service["build"]["dockerfile"]).parent.name if "build" in service else None
            command, arguments = (None, service["command"]) if role else (service["command"], [])
            assert not role or "--insecure" in arguments  # which loopback does not call for
            variables = {k: v for k, v in service.get("environment", {}).items() if v is not None}
            mounts = {
                v["target"]: containers.volume(v["source"]) for v in service.get("volumes", [])
            }
            processes[name] = containers.start(name, role, command, arguments, variables, mounts)

        def healthy(name):
            assert [process.poll() for process in processes.values()] == [None] * 3
            _, *check = services[name]["healthcheck"]["test"]
            check = [word.replace("127.0.0.1", containers.addresses[name]) for word in check]
            command, _ = containers.translate("coordinator", check, [], {}, {})
            return subprocess.run(command, capture_output=True).returncode == 0

        eventually(lambda: healthy("worker") and healthy("coordinator"), 120)
        port = services["coordinator"]["ports"][0]["target"]
        with Client(f"{containers.addresses['coordinator']}:{port}") as client:
            session = client.sessions.create()
            reply = client.sessions.chat(session.id, "Hi", max_tokens=4)
        assert reply.finish.completion_tokens > 0
        stored = b"".join(path.read_bytes() for path in tmp_path.glob("sessions/**/*.aof"))
        assert session.id.encode() in stored
        assert list(tmp_path.glob("kernels/*.bin"))
