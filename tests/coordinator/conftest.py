from contextlib import ExitStack

import pytest

from benchmarks.relay import Relay
from tests.coordinator.mock_worker import MockWorker
from tests.coordinator.processes import Server, eventually
from tests.coordinator.thinker import write_thinker


class Launcher(ExitStack):
    """Stops all that it started."""

    def mock(self, **settings):
        worker = MockWorker(**settings)
        self.callback(worker.stop)
        return worker

    def relay(self, *targets, **where):
        relay = Relay(*targets, **where)
        self.callback(relay.close)
        return relay

    def worker(self, model, **settings):
        server = Server("worker", model=model, device="cpu", **settings)
        self.callback(server.stop)
        return server

    def coordinator(self, *workers, **settings):
        addresses = tuple(each if isinstance(each, str) else each.address for each in workers)
        server = Server("coordinator", workers=addresses, **settings)
        self.callback(server.stop)
        return server


@pytest.fixture
def launch():
    with Launcher() as launcher:
        yield launcher


@pytest.fixture(scope="module")
def module_launch():
    with Launcher() as launcher:
        yield launcher


@pytest.fixture(scope="package")
def pair():
    with Launcher() as launcher:
        worker = launcher.mock()
        yield worker, launcher.coordinator(worker)


@pytest.fixture
def coordinator(pair):
    """Shared between tests, none of which may leave anything behind in it."""
    worker, coordinator = pair
    logged = coordinator.address and coordinator.log()
    yield coordinator
    eventually(lambda: coordinator.in_flight() == 0)
    assert worker.breaches == []
    assert coordinator.log() == logged


@pytest.fixture
def worker(pair):
    """The one mock behind `coordinator`."""
    worker, _ = pair
    worker.sequences.clear()
    worker.steps_per_event = 1
    worker.say()
    return worker


@pytest.fixture
def client(coordinator):
    return coordinator.client


@pytest.fixture(scope="package")
def thinker_model(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("models") / "thinker.gguf")


@pytest.fixture(scope="package")
def thinker_pair(thinker_model):
    """A real worker with the tiny model of thinker.py, and its coordinator."""
    with Launcher() as launcher:
        worker = launcher.worker(thinker_model, max_sequences=16)
        yield worker, launcher.coordinator(worker)


@pytest.fixture
def thinker(thinker_pair):
    """A client of that pair, in which no test may leave anything behind."""
    yield thinker_pair[1].client
    eventually(lambda: all(server.in_flight() == 0 for server in thinker_pair))
    assert "Traceback" not in thinker_pair[1].log()
