"""Starts real coordinators and workers for tests."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import cached_property
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from ggufleet import Client

PROCESSES = int(os.environ.get("GGUFLEET_TEST_PROCESSES", 1))
"""Of each coordinator. A prelude reaches no front end, so tests that need that ask for 1."""

_MAIN = """
import sys
from pathlib import PosixPath
from ggufleet import GgufleetError
from ggufleet_{role}.server import {title}Settings as Settings, run_{role} as run
{prelude}
try:
    run(Settings(**{settings!r}), lambda at: print(at.grpc, at.http, flush=True))
except GgufleetError as error:
    sys.exit(str(error))
"""


class Server:
    """A process in the role of "coordinator" or "worker". `prelude` runs in it first."""

    def __init__(self, role, prelude="", **settings):
        settings = {"port": 0, "http_port": 0} | settings
        if role == "coordinator":
            settings.setdefault("processes", PROCESSES)
        main = _MAIN.format(role=role, title=role.title(), prelude=prelude, settings=settings)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-c", main], stdout=subprocess.PIPE, stderr=self._log, text=True
        )

    @cached_property
    def addresses(self):
        """Waits until it is ready."""
        addresses = self.process.stdout.readline().split()
        assert addresses, self.log()
        return addresses

    @property
    def address(self):
        return self.addresses[0]

    @cached_property
    def client(self):
        return Client(self.address)

    def log(self):
        return os.pread(self._log.fileno(), 2**20, 0).decode()

    def samples(self):
        return _samples(scrape(self.addresses[1]))

    def metric(self, name, **labels):
        return total(scrape(self.addresses[1]), name, **labels)

    def in_flight(self):
        page = scrape(self.addresses[1])
        return total(page, "num_requests_running") + total(page, "num_requests_waiting")

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        self._log.close()


def scrape(address):
    with closing(HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def total(page, name, **labels):
    """The sum of a metric's series. Tests poll this, so it parses only that metric's lines."""
    lines = re.findall(rf"^ggufleet_{name}[ {{].*\n", page, re.MULTILINE)
    samples = _samples("".join(lines))
    values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    assert values, f"no series {name} with {labels}"
    return sum(values)


def _samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if condition():
            return
        now = time.monotonic()
        assert now < deadline, "it never came true"
        time.sleep(0.01 + min(now - asked, 0.02))  # Scrapes would otherwise take half of a core.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
