from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.coordinator.processes import Server, eventually
from tests.worker.faults import write_faulty_model
from tests.worker.peer import Peer

_PRELUDE = """
import logging
logging.basicConfig(level="INFO")
sys.path.insert(0, {root!r})
from tests.worker import faults
faults.install({hold_upload})
from ggufleet_worker.service import attach, watchdog
watchdog._CLOSING_SECONDS = {closing_seconds}
attach._RETURN_SECONDS = {return_seconds}
"""


class Launcher(ExitStack):
    """Ends all that it started."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def worker(self, hold_upload=False, closing_seconds=5, return_seconds=10, **settings):
        prelude = _PRELUDE.format(
            root=str(Path(__file__).parents[2]),
            hold_upload=hold_upload,
            closing_seconds=closing_seconds,
            return_seconds=return_seconds,
        )
        usual = {"model": self.model, "device": "cpu", "threads": 1}
        server = Server("worker", prelude, **usual | settings)
        self.callback(server.stop)
        return server

    def peer(self, worker, **access):
        peer = Peer(worker.address, **access)
        self.callback(peer.close)
        return peer


@pytest.fixture(scope="package")
def faulty_model(tmp_path_factory):
    return write_faulty_model(tmp_path_factory.mktemp("models") / "faulty.gguf")


@pytest.fixture
def launch(faulty_model):
    with Launcher(faulty_model) as launcher:
        yield launcher


@pytest.fixture(scope="package")
def lasting_workers(faulty_model):
    with Launcher(faulty_model) as launcher:
        yield (
            launcher.worker(
                max_sequences=8, max_batch_tokens=24, kv_tokens=512, step_stall_seconds=60
            ),
            launcher.worker(prefix_cache=False, speculate="off"),
        )


@pytest.fixture
def worker(lasting_workers):
    """Short of slots, rows and pages. Tests share it, and must leave it empty."""
    worker, _ = lasting_workers
    yield worker
    eventually(lambda: worker.in_flight() == worker.metric("kv_cache_usage_perc") == 0)
    assert "Traceback" not in worker.log()


@pytest.fixture
def peer(worker, faulty_model):
    with Launcher(faulty_model) as launcher:
        yield launcher.peer(worker)


@pytest.fixture(scope="package")
def oracle(lasting_workers, faulty_model):
    """Generates for one prompt at a time: in one chunk, with no cache and no run-ahead."""

    def generate(prompts, count, overrule=None, **options):
        options["run_ahead"] = 0
        with Launcher(faulty_model) as launcher:
            peer = launcher.peer(lasting_workers[1])
            records = [peer.generate([each], count, overrule, **options)[0] for each in prompts]
        assert not any(peer.cached.values())
        return records

    return generate
