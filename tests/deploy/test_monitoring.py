"""A real Prometheus, configured as in Compose, scrapes a fleet under load."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from string import Template
from types import SimpleNamespace
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from ggufleet import RequestError
from tests.coordinator.processes import Server, eventually, free_port
from tests.deploy.tools import ROOT, http_status, program, run, started
from tests.encoders import write_encoder

DASHBOARD = json.loads((ROOT / "helm/files/dashboard.json").read_text())
RULES = ROOT / "helm/files/alerts.yaml"
POOLED_TOKENS = 23

# Only the driver's library is replaced, so the GPU's series are made by the code that ships.
_AS_IF_ON_A_GPU = """
import pynvml
from ggufleet_kernels.cpu.backend import CpuBackend
from tests.worker.service.test_metrics import UUID, Nvml
CpuBackend.gpu_uuid, pynvml.nvmlLib = UUID, Nvml()
pynvml._nvmlGetFunctionPointer = pynvml.nvmlLib.function
"""


@pytest.fixture(scope="module")
def fleet(tiny_model):
    with ExitStack() as stack:

        def start(*arguments, **settings):
            server = Server(*arguments, **settings)
            stack.callback(server.stop)
            return server

        sizes = {"model": tiny_model, "device": "cpu", "threads": 1, "max_sequences": 4}
        workers = [start("worker", prelude, **sizes) for prelude in (_AS_IF_ON_A_GPU, "")]
        embedder = write_encoder(tiny_model.with_name("embedder.gguf"), context=20)
        workers.append(start("worker", **sizes | {"model": embedder}))
        addresses = tuple(worker.address for worker in workers)
        sessions = str(tiny_model.with_name("monitored.db"))
        coordinator = start("coordinator", workers=addresses, sessions=sessions)
        yield {"coordinator": [coordinator], "worker": workers}


@pytest.fixture(scope="module")
def prometheus(fleet, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    config = yaml.safe_load((ROOT / "monitoring/prometheus.yml").read_text())
    config["rule_files"] = [str(RULES)]
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    for job in config["scrape_configs"]:
        [name] = job.pop("dns_sd_configs")[0]["names"]
        job["static_configs"] = [{"targets": [server.addresses[1] for server in fleet[name]]}]
    (folder / "prometheus.yml").write_text(json.dumps(config))

    def get(path, **parameters):
        with urlopen(f"http://{address}/api/v1/{path}?{urlencode(parameters)}") as response:
            return json.load(response)["data"]

    def values(query):
        results = get("query", query=query)["result"]
        return [float(each["value"][1]) for each in results if each["value"][1] != "NaN"]

    command = program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    with started([*command, f"--web.listen-address={address}"], folder / "log", cwd=folder):
        eventually(lambda: http_status(f"http://{address}/-/ready") == 200, 60)
        eventually(lambda: values("sum(up)") == [4], 60)  # so that rates see the load from zero
        yield SimpleNamespace(get=get, values=values)


@pytest.fixture(scope="module")
def replies(fleet, prometheus):
    """What clients received, once Prometheus has seen all of it."""
    client = fleet["coordinator"][0].client

    def ask(seed):
        prompt = f"{'Every request begins like this. ' * 2}Then comes {seed}."
        return client.chat(prompt, seed=seed, temperature=1, max_tokens=20 + seed)

    with ThreadPoolExecutor(16) as pool:
        received = list(pool.map(ask, range(48)))
    received.append(client.sessions.chat(client.sessions.create().id, "Hello", max_tokens=8))
    assert client.embed(["a", "a " * 30], truncate=True).prompt_tokens == POOLED_TOKENS
    with pytest.raises(RequestError):
        client.chat("Too long. " * 1000)
    [end] = prometheus.values("vector(time())")
    eventually(lambda: prometheus.values("min(timestamp(up) * up)")[0] > end, 60)
    return received


def test_counters_equal_what_clients_received(prometheus, replies):
    def total(metric, role="coordinator", more=""):
        [value] = prometheus.values(f'sum(ggufleet_{metric}{{job="ggufleet-{role}"{more}}})')
        return value

    prompts = sum(reply.finish.prompt_tokens for reply in replies)
    tokens = sum(reply.finish.completion_tokens for reply in replies)
    for role in ("coordinator", "worker"):
        assert total("prompt_tokens_total", role) == prompts + POOLED_TOKENS
        assert total("pooled_inputs_total", role) == 2
        assert total("generation_tokens_total", role) == tokens
        assert total("time_to_first_token_seconds_count", role) == len(replies)
        assert total("num_requests_running", role) == total("num_requests_waiting", role) == 0
    assert (
        total("prefix_cache_hits_total", "worker")
        == sum(r.finish.cached_tokens for r in replies)
        > 0
    )
    assert total("request_prompt_tokens_sum") == prompts
    assert total("request_generation_tokens_sum") == tokens
    assert total("inter_token_latency_seconds_count") == tokens - len(replies)
    assert total("truncated_inputs_total") == 1
    assert total("request_queue_time_seconds_count") == len(replies) + 1  # the call to embed
    assert total("e2e_request_latency_seconds_count") == len(replies) + 1
    for reason in ("end_of_turn", "length"):
        ended = sum(reply.finish.reason == reason for reply in replies)
        assert total("request_success_total", more=f', finished_reason="{reason}"') == ended
    assert (
        total("requests_total", more=', status="OK"') == len(replies) + 2
    )  # and a session's making
    assert total("requests_total", more=', status!="OK"') == total("refusals_total") == 1


@pytest.mark.usefixtures("replies")
def test_every_dashboard_query_returns_data(prometheus):
    variables = {"__rate_interval": "10m"}
    for variable in DASHBOARD["templating"]["list"][1:]:
        query = Template(variable["query"]).substitute(variables)
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        choices = prometheus.get(f"label/{label}/values", **{"match[]": selector})
        assert choices, query
        variables[variable["name"]] = "|".join(choices)

    panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
    for panel in panels:
        assert panel["targets"]
        for target in panel["targets"]:
            query = Template(target["expr"]).substitute(variables)
            assert prometheus.values(query), f"{panel['title']}: {query}"
            # Only a split model's series have a device.
            for label in set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) - {"device"}:
                results = prometheus.get("query", query=query)["result"]
                assert all(label in each["metric"] for each in results), query


@pytest.mark.usefixtures("replies")
def test_every_series_that_an_alert_reads_exists(prometheus):
    [group] = prometheus.get("rules")["groups"]
    for rule in group["rules"]:
        assert rule["health"] == "ok"
        selectors = re.findall(r"\w+\{[^}]*\}", rule["query"])
        assert selectors
        for selector in selectors:
            choices = re.search(r'=~"([^"]*)"', selector)
            for choice in choices[1].split("|") if choices else [""]:
                narrowed = selector.replace(choices[1], choice) if choices else selector
                assert prometheus.values(narrowed), f"{rule['name']}: {narrowed}"


def test_queries_tell_coordinators_from_workers():
    queries = [each["expr"] for panel in DASHBOARD["panels"] for each in panel.get("targets", [])]
    queries += [rule["expr"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
    for query in queries:
        assert not re.search(r'\bggufleet_\w+\b(?!\{job="ggufleet-(coordinator|worker)")', query)


def scrape(server):
    with urlopen(f"http://{server.addresses[1]}/metrics") as response:
        return response.read().decode()


@pytest.mark.parametrize("role", ["coordinator", "worker"])
def test_promtool_passes_the_metrics(fleet, role):
    run("promtool", "check", "metrics", input=scrape(fleet[role][0]))


@pytest.mark.parametrize("role", ["coordinator", "worker"])
def test_the_documented_metrics_are_those_exported(fleet, role):
    page = (ROOT / "docs/metrics.md").read_text()
    table = re.search(rf"^## {role.title()}\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL)[1]
    rows = re.findall(r"^\| `(\w+)` \| (\w+) \|([^|]*)\|(.*)", table, re.MULTILINE)
    fleet["coordinator"][0].client.generate("x", max_tokens=1)  # for the series of a caller
    server = fleet[role][0]
    types = dict(re.findall(r"^# TYPE ggufleet_(\w+)(?<!_created) (\w+)", scrape(server), re.M))
    assert {name: kind for name, kind, _, _ in rows} == types
    samples = server.samples()
    meanings = {name: set(re.findall(r"`(\w+)`", meaning)) for name, _, _, meaning in rows}
    for name, kind, labels, _ in rows:
        full = f"ggufleet_{name}_count" if kind == "histogram" else f"ggufleet_{name}"
        own = [sample.labels for sample in samples if sample.name == full]
        assert set(re.findall(r"`(\w+)`", labels)) == own[0].keys(), name
        for label in own[0].keys() - {"caller", "model_name", "device", "version", "process"}:
            expected = meanings[name]
            if name == "caller_requests_total":  # It has only the statuses that have happened.
                calls = [each for each in samples if each.name == "ggufleet_requests_total"]
                expected = {each.labels[label] for each in calls if each.value}
            assert {each[label] for each in own} == expected, name
