"""What the chart renders, and what it refuses to."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
import yaml

from ggufleet_cli.commands.worker import worker as worker_command
from tests.deploy.tools import ROOT, render, run

EVERYTHING = "--values", "tests/deploy/everything.yaml"


@pytest.fixture(scope="module")
def plain():
    return render()


@pytest.fixture(scope="module")
def full():
    return render(*EVERYTHING)


def of_kind(objects, kind):
    return {name: each for (its_kind, name), each in objects.items() if its_kind == kind}


def pods(objects):
    templates = {name: d["spec"]["template"] for name, d in of_kind(objects, "Deployment").items()}
    return templates | of_kind(objects, "Pod")


def selected(objects, labels):
    """Pods, by their workloads' names without the release's."""
    return {
        name.removeprefix("ggufleet-")
        for name, pod in pods(objects).items()
        if labels.items() <= pod["metadata"]["labels"].items()
    }


def container(objects, name):
    [only] = pods(objects)[f"ggufleet-{name}"]["spec"]["containers"]
    return only | {"variables": {each["name"]: each.get("value") for each in only["env"]}}


@pytest.mark.parametrize("arguments", [(), EVERYTHING])
def test_it_lints(arguments):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", "helm", *arguments)


def test_it_has_the_version_of_the_project():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((ROOT / "helm/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version


def test_with_no_values_it_has_gpu_workers_and_secrets_of_its_own(plain):
    worker = container(plain, "worker-default")
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert worker["variables"]["GGUFLEET_DEVICE"] == "cuda"  # never the CPU by accident
    assert plain["Deployment", "ggufleet-coordinator"]["spec"]["replicas"] == 2
    assert plain["Service", "ggufleet-workers"]["spec"]["clusterIP"] == "None"
    secrets = [objects["Secret", "ggufleet"]["data"] for objects in (plain, render())]
    assert len({value for each in secrets for value in each.values()}) == 6


def test_a_worker_is_told_to_use_all_the_gpus_that_it_takes():
    worker = container(render("--set", "worker.gpusPerWorker=3"), "worker-default")
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": 3}
    assert worker["variables"]["GGUFLEET_DEVICE"] == "cuda:0,1,2"


def test_any_setting_is_turned_off_by_a_word_that_yaml_takes_for_false(tmp_path, monkeypatch):
    settings = "speculate: off, peer-copies: off, prefix-cache: false, cpu-experts: no"
    (values := tmp_path / "values.yaml").write_text(f"worker: {{settings: {{{settings}}}}}")
    variables = container(render("--values", values), "worker-default")["variables"]
    assert variables["GGUFLEET_PEER_COPIES"] == "off"
    for name in ("GGUFLEET_SPECULATE", "GGUFLEET_PREFIX_CACHE", "GGUFLEET_CPU_EXPERTS"):
        monkeypatch.setenv(name, variables[name])
    read = worker_command.make_context("worker", ["model.gguf"]).params
    assert (read["speculate"], read["prefix_cache"], read["cpu_experts"]) == ("off", False, False)


@pytest.mark.parametrize(("cpu", "processes"), [("500m", "1"), ("4500m", "4"), (32, "8")])
def test_a_coordinator_has_a_process_for_each_core_that_it_requests(cpu, processes):
    objects = render("--set", f"coordinator.resources.requests.cpu={cpu}")
    assert container(objects, "coordinator")["variables"]["GGUFLEET_PROCESSES"] == processes


def test_a_pool_changes_only_what_it_names(full):
    qwen, small = container(full, "worker-qwen"), container(full, "worker-small")
    assert (qwen["args"], small["args"]) == (
        ["hf:Qwen/Qwen3-8B-GGUF:Q4_K_M"],
        ["/models/small.gguf"],
    )
    assert qwen["variables"]["GGUFLEET_KV_TYPE"] == small["variables"]["GGUFLEET_KV_TYPE"] == "q8_0"
    assert "GGUFLEET_NAME" in qwen["variables"].keys() - small["variables"].keys()
    assert "limits" in qwen["resources"].keys() - small["resources"].keys()
    specs = [pods(full)[f"ggufleet-worker-{name}"]["spec"] for name in ("qwen", "small")]
    assert specs[0].keys() - specs[1].keys() == {"runtimeClassName", "tolerations"}
    assert specs[0]["nodeSelector"] == specs[1]["nodeSelector"] == {"tier": "gpu"}


def test_an_upgrade_leaves_the_size_of_an_autoscaled_pool_alone(full):
    scalers = [each["spec"] for each in of_kind(full, "HorizontalPodAutoscaler").values()]
    sizes = {s["scaleTargetRef"]["name"]: (s["minReplicas"], s["maxReplicas"]) for s in scalers}
    assert sizes == {"ggufleet-coordinator": (2, 5), "ggufleet-worker-qwen": (1, 16)}
    assert not any("replicas" in full["Deployment", name]["spec"] for name in sizes)
    assert full["Deployment", "ggufleet-worker-small"]["spec"]["replicas"] == 2


def test_the_autoscaler_sees_its_models_queue_and_a_worker_gets_its_grace(full):
    *_, queue = full["HorizontalPodAutoscaler", "ggufleet-worker-qwen"]["spec"]["metrics"]
    assert ("Service", queue["object"]["describedObject"]["name"]) in full
    variables = container(full, "worker-qwen")["variables"]
    assert queue["object"]["metric"] == {
        "name": "ggufleet_num_requests_waiting",
        "selector": {"matchLabels": {"model_name": variables["GGUFLEET_NAME"]}},
    }
    pod = pods(full)["ggufleet-worker-qwen"]["spec"]
    assert pod["terminationGracePeriodSeconds"] >= int(variables["GGUFLEET_GRACE_SECONDS"]) + 5


def test_settings_and_images_are_spelled_as_their_readers_expect(full):
    coordinator = container(full, "coordinator")
    assert coordinator["variables"]["GGUFLEET_MAX_WAITING"] == "1000000"
    assert coordinator["variables"]["GGUFLEET_SHARE_PREFIXES"] == "true"
    assert coordinator["variables"]["GGUFLEET_CORS_ORIGIN"] == "http://a,http://b"
    assert re.fullmatch(r"registry.example:5000/ggufleet-coordinator:[\d.]+", coordinator["image"])
    assert container(full, "worker-qwen")["image"].endswith("/ggufleet-worker:nightly")


def test_settings_are_checked_against_the_flags_of_today():
    subprocess.run(
        [sys.executable, ROOT / "scripts/generate_chart_schema.py", "--check"], check=True
    )


@pytest.mark.parametrize(("role", "name"), [("coordinator",) * 2, ("worker", "worker-qwen")])
def test_what_a_site_adds_reaches_the_pod(full, role, name):
    given = yaml.safe_load((ROOT / EVERYTHING[1]).read_text())[role]
    pod = pods(full)[f"ggufleet-{name}"]
    assert given["podLabels"].items() < pod["metadata"]["labels"].items()
    assert "team" not in full["Deployment", f"ggufleet-{name}"]["spec"]["selector"]["matchLabels"]
    for key in ("serviceAccountName", "priorityClassName", "initContainers"):
        assert pod["spec"].get(key) == given.get(key)
    assert pod["spec"]["volumes"][-1:] == given["extraVolumes"]
    assert container(full, name)["volumeMounts"][-1:] == given["extraVolumeMounts"]
    assert container(full, name).get("envFrom") == given.get("envFrom")


def test_a_slice_of_a_gpu_replaces_the_whole(full):
    assert container(full, "worker-qwen")["resources"]["limits"] == {"nvidia.com/mig-3g.40gb": 1}


def test_routes_lead_to_the_api_and_not_to_the_metrics(plain, full):
    assert not {"Ingress", "HTTPRoute", "GRPCRoute"} & {kind for kind, _ in plain}
    ports = {port["name"]: port["port"] for port in full["Service", "ggufleet"]["spec"]["ports"]}
    [ingress], [http], [grpc] = (
        full[kind, "ggufleet"]["spec"]["rules"] for kind in ("Ingress", "HTTPRoute", "GRPCRoute")
    )
    assert ingress["host"] == "*.llm.example"
    for path in ingress["http"]["paths"]:
        assert path["backend"]["service"] == {"name": "ggufleet", "port": {"number": ports["http"]}}
    assert http["backendRefs"] == [{"name": "ggufleet", "port": ports["http"]}]
    assert grpc["backendRefs"] == [{"name": "ggufleet", "port": ports["grpc"]}]
    paths = [path["path"] for path in ingress["http"]["paths"]]
    assert paths == [match["path"]["value"] for match in http["matches"]]
    assert "/v1" in paths
    assert not {"/", "/metrics"} & set(paths)


def test_a_name_and_a_security_context_of_ones_own():
    objects = render(fullnameOverride="llm", podSecurityContext={"runAsNonRoot": True})
    assert ("Service", "llm") in objects
    assert all(
        p["spec"]["securityContext"] == {"runAsNonRoot": True} for p in pods(objects).values()
    )


def test_a_new_pool_restarts_no_coordinator(plain):
    more = render(pools={"default": {}, "second": {}})
    for name in ("ggufleet-coordinator", "ggufleet-worker-default"):
        assert more["Deployment", name] == plain["Deployment", name]


def test_selectors_select_their_own_pods(full):
    services = {n: s["spec"]["selector"] for n, s in of_kind(full, "Service").items()}
    assert {name: selected(full, labels) for name, labels in services.items()} == {
        "ggufleet": {"coordinator"},
        "ggufleet-workers": {"worker-qwen", "worker-small"},
        "ggufleet-valkey": {"valkey"},
    }
    for kind in ("Deployment", "PodDisruptionBudget"):
        for name, each in of_kind(full, kind).items():
            [found] = selected(full, each["spec"]["selector"]["matchLabels"])
            assert name == f"ggufleet-{found}"
    for name, monitor in of_kind(full, "ServiceMonitor").items():
        labels = monitor["spec"]["selector"]["matchLabels"].items()
        [service] = [
            s
            for s in of_kind(full, "Service").values()
            if labels <= s["metadata"]["labels"].items()
        ]
        [endpoint] = monitor["spec"]["endpoints"]
        assert endpoint["port"] in [port["name"] for port in service["spec"]["ports"]]
        assert {"action": "replace", "targetLabel": "job", "replacement": name} in endpoint[
            "relabelings"
        ]


def test_the_network_policy_lets_only_coordinators_at_workers_and_valkey(plain, full):
    def admitted(objects, component, port):
        spec = objects["NetworkPolicy", f"ggufleet-{component}"]["spec"]
        assert selected(objects, spec["podSelector"]["matchLabels"])
        names = set()
        for rule in spec["ingress"]:
            for peer in rule.get("from", [{}]) if {"port": port} in rule["ports"] else []:
                if "podSelector" in peer:
                    names |= selected(objects, peer["podSelector"]["matchLabels"])
                else:
                    names.add(peer["namespaceSelector"]["matchLabels"]["team"] if peer else "all")
        return names

    for objects in (plain, full):
        assert admitted(objects, "worker", "grpc") == {"coordinator"}
        assert admitted(objects, "sessions", "valkey") == {"coordinator"}
    assert admitted(plain, "coordinator", "grpc") == admitted(plain, "worker", "http") == {"all"}
    assert admitted(full, "coordinator", "grpc") == {"apps", "test"}
    assert admitted(full, "coordinator", "http") == {"apps", "test", "monitoring"}
    assert admitted(full, "worker", "http") == {"monitoring"}


def test_no_pod_gets_variables_from_services(full):
    assert {pod["spec"]["enableServiceLinks"] for pod in pods(full).values()} == {False}


def test_the_dashboard_and_the_rules_are_those_that_compose_uses(plain):
    [text] = plain["ConfigMap", "ggufleet-dashboard"]["data"].values()
    assert json.loads(text) == json.loads((ROOT / "helm/files/dashboard.json").read_text())

    assert not of_kind(plain, "PrometheusRule")
    rules = render("--api-versions", "monitoring.coreos.com/v1")["PrometheusRule", "ggufleet"]
    text, own = json.dumps(rules["spec"]), 'fleet=\\"llm/ggufleet\\", '
    assert text.count(own) == text.count("job=") > 0
    source = yaml.safe_load((ROOT / "helm/files/alerts.yaml").read_text())
    assert json.loads(text.replace(own, "")) == source


def test_a_store_of_ones_own_replaces_valkey_and_stays_in_the_secret():
    objects = render(sessions={"store": "url", "url": "rediss://:hunter2@store.example"})
    assert "sessions-url" in objects["Secret", "ggufleet"]["data"]
    assert "hunter2" not in str(objects)
    assert not [name for _, name in objects if name.endswith("valkey")]
    assert not of_kind(objects, "PersistentVolumeClaim")


def test_an_existing_secret_replaces_the_charts():
    objects = render(existingSecret="mine")
    assert not of_kind(objects, "Secret")
    used = re.findall(r"(?:'secretName': |'secretKeyRef': \{'name': )'(\w+)'", str(objects))
    assert set(used) == {"mine"}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"sessions": {"store": "sqlite"}}, "several coordinators cannot share SQLite"),
        ({"sessions": {"store": "url"}}, "set sessions.url"),
        ({"sessions": {"url": "redis://store"}}, "sessions.url would be ignored"),
        ({"sessions": {"store": "url", "url": "/data/sessions.db"}}, "/sessions/url"),
        ({"coordinator": {"settings": {"sessions": "/tmp/sessions.db"}}}, "sessions"),
        ({"networkPolicy": {"clients": [{}]}}, "set networkPolicy.scrapers too"),
        ({"workers": {"replicas": 2}}, "workers"),
        ({"pools": {"qwen": {"replica": 2}}}, "replica"),
        ({"pools": {"Qwen3.5": {}}}, "Qwen3.5"),
        ({"worker": {"model": "Qwen/Qwen3-8B-GGUF"}}, "/worker/model"),
        ({"worker": {"settings": {"kv_type": "q8_0"}}}, "kv_type"),
        ({"worker": {"settings": {"kv-tipe": "q8_0"}}}, 'worker.settings has "kv-tipe"'),
        ({"pools": {"a": {"settings": {"routing": "x"}}}}, 'pools.a.settings has "routing"'),
        ({"coordinator": {"settings": {"context": 9}}}, "no flag of `ggufleet coordinator`"),
        ({"coordinator": {"podLabels": {"app.kubernetes.io/name": "x"}}}, "app.kubernetes.io/name"),
        (
            {"pools": {"a": {"autoscaling": {"enabled": True, "queued": 4}}, "b": {}}},
            "pools.a has autoscaling.queued, so it needs a settings.name",
        ),
        ({"httpRoute": {"enabled": True}}, "httpRoute.parentRefs must name a Gateway"),
        (
            {
                "sessions": {"store": "sqlite"},
                "coordinator": {"replicas": 1, "autoscaling": {"enabled": True}},
            },
            "turn coordinator.autoscaling off",
        ),
    ],
)
def test_a_mistake_is_refused(values, words):
    assert words in render(status=1, **values)
