"""A real API server judges the chart. There is no kubelet, so no pod starts."""

import base64
import json
import secrets
from contextlib import ExitStack

import pytest

from tests.coordinator.processes import eventually, free_port
from tests.deploy.tools import bare_environment, http_status, program, run, started

_CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
    "HTTPRoute": "gateway.networking.k8s.io",
    "GRPCRoute": "gateway.networking.k8s.io",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs helm or kubectl against it, in the namespace `llm`."""
    server, etcd, _ = map(program, ("kube-apiserver", "etcd", "kubectl"))
    folder, port, token = tmp_path_factory.mktemp("cluster"), free_port(), secrets.token_hex()
    store, url = f"http://127.0.0.1:{free_port()}", f"https://127.0.0.1:{port}"
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key", 2048)
    config = {
        "clusters": [{"name": "it", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "it", "user": {"token": token}}],
        "contexts": [
            {"name": "it", "context": {"cluster": "it", "user": "it", "namespace": "llm"}}
        ],
        "current-context": "it",
    }
    (folder / "config").write_text(json.dumps(config))
    (folder / "config").chmod(0o600)
    environment = bare_environment() | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}
    commands = {
        "etcd": f"{etcd} --data-dir data --unsafe-no-fsync --listen-client-urls {store} "
        f"--advertise-client-urls {store} --listen-peer-urls http://127.0.0.1:{free_port()}",
        "apiserver": f"{server} --etcd-servers {store} --bind-address 127.0.0.1 --cert-dir certs "
        f"--secure-port {port} --advertise-address 127.0.0.1 --endpoint-reconciler-type none "
        "--token-auth-file tokens --service-cluster-ip-range 10.0.0.0/24 "
        f"--service-account-issuer {url} --service-account-key-file key "
        "--service-account-signing-key-file key --disable-admission-plugins ServiceAccount",
    }

    def call(*arguments, **more):
        return run(*arguments, env=environment, **more)

    with ExitStack() as stack:
        for name, command in commands.items():
            stack.enter_context(started(command.split(), folder / f"{name}.log", cwd=folder))
        eventually(
            lambda: http_status(f"{url}/readyz", Authorization=f"Bearer {token}") == 200, 120
        )
        call("kubectl", "create", "namespace", "llm")
        call("kubectl", "label", "ns", "llm", "pod-security.kubernetes.io/enforce=restricted")
        yield call


def define(cluster, kind, group):
    """Only the name is the real definition's: this takes any fields."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a test"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
    cluster("kubectl", "create", "-f", "-", input=json.dumps(definition))
    cluster("kubectl", "wait", "--for", "condition=established", f"crd/{plural}.{group}")


def test_it_installs_upgrades_and_rolls_back_with_the_same_secrets(cluster):
    def get(*what):
        return json.loads(cluster("kubectl", "get", *what, "-o", "json"))

    def workloads():
        """Their names, once their pods and the test's have passed the restricted standard."""
        items = get("deployments")["items"]
        for pod in (each["spec"]["template"] for each in items):
            pod |= {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}}
            pod["spec"].pop("runtimeClassName", None)
            cluster("kubectl", "create", "--dry-run=server", "-f", "-", input=json.dumps(pod))
        hooks = cluster("helm", "get", "hooks", "ggufleet")
        cluster("kubectl", "create", "--dry-run=server", "-f", "-", input=hooks)
        return {each["metadata"]["name"].removeprefix("ggufleet-") for each in items}

    cluster("helm", "install", "ggufleet", "helm")
    first = get("secret", "ggufleet")["data"]
    assert workloads() == {"coordinator", "valkey", "worker-default"}

    keys = {"api-keys": base64.b64encode(b"first 1\nsecond 2\n").decode()}
    cluster("kubectl", "patch", "secret", "ggufleet", "--patch", json.dumps({"data": keys}))
    for kind, group in _CUSTOM_KINDS.items():
        define(cluster, kind, group)
    cluster("helm", "upgrade", "ggufleet", "helm", "--values", "tests/deploy/everything.yaml")
    assert workloads() == {"coordinator", "valkey", "worker-qwen", "worker-small"}
    assert len(get("servicemonitors,prometheusrules,hpa")["items"]) == 5
    assert len(get("ingresses,httproutes,grpcroutes")["items"]) == 3

    sqlite = "sessions.store=sqlite,coordinator.replicas=1"
    cluster("helm", "upgrade", "ggufleet", "helm", "--reset-values", "--set", sqlite)
    assert workloads() == {"coordinator", "worker-default"}
    assert len(get("servicemonitors,prometheusrules,hpa")["items"]) == 3

    cluster("helm", "rollback", "ggufleet", 2)
    assert workloads() == {"coordinator", "valkey", "worker-qwen", "worker-small"}
    assert get("secret", "ggufleet")["data"] == first | keys


def test_the_longest_names_fit(cluster):
    cluster("helm", "install", "r" * 53, "helm", "--set", f"pools.{'p' * 19}.replicas=1")
    cluster("helm", "uninstall", "r" * 53)
