"""Starts real coordinators and workers for tests."""

import os
import socket
import subprocess
import sys
import tempfile
import time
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
        connection = HTTPConnection(self.addresses[1])
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        connection.close()
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        values = [
            sample.value
            for sample in self.samples()
            if sample.name == f"ggufleet_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} with {labels}"
        return sum(values)

    def in_flight(self):
        return self.metric("num_requests_running") + self.metric("num_requests_waiting")

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        self._log.close()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
