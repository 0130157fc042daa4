"""Reads the addresses and metrics of the servers that a benchmark starts."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from ggufleet.rpc.server import Addresses
from ggufleet_cli.supervisor.child import Child


def ready(server: Child) -> Addresses:
    """Wait until the server listens, and return its addresses. Raise if it fails to start."""
    while server.addresses is None:
        server.receive()
    return server.addresses


def metric(server: Child, name: str, **labels: str) -> float:
    """Sum the server's series that have these labels. `name` lacks the prefix ggufleet_."""
    return metric_at(f"{ready(server).http}", name, **labels)


def metric_at(address: str, *names: str, **labels: str) -> float:
    """The same for an HTTP address, and summed over several names."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=60) as page:
        families = text_string_to_metric_families(page.read().decode())
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name.removeprefix("ggufleet_") in names
        and labels.items() <= sample.labels.items()
    )
