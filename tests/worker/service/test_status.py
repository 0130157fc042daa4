"""What coordinators and probes hear of a worker: as it loads, works, crawls and drains."""

import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from ggufleet.rpc.channel import FINISH_ON_DRAIN
from ggufleet.sampling import make_sampling
from ggufleet.step import Step
from ggufleet_worker.engine.startup import open_engine
from ggufleet_worker.settings import WorkerSettings
from tests.coordinator.processes import eventually, free_port
from tests.worker.faults import CRAWL, DEAF, RESUME
from tests.worker.peer import Peer, prompt
from tests.worker.probes import get, serving


def test_the_heartbeat_carries_every_coordinators_load(worker, peer, launch):
    idle = peer.until(lambda status: status.running == status.waiting == 0)
    assert (idle.kv_tokens_used, idle.kv_tokens, idle.draining) == (0, 512, False)
    assert idle.memory["kv_cache"] == worker.metric("device_memory_bytes", purpose="kv_cache")
    other = launch.peer(worker)
    for _ in range(11):
        other.start([70], 5, run_ahead=0)
    busy = peer.until(lambda status: (status.running, status.waiting) == (8, 3))
    assert busy.kv_tokens_used == 8 * 16
    other.close()


def test_it_is_live_while_it_loads_and_a_slow_step_neither_silences_nor_ends_it(launch):
    ports = {"port": free_port(), "http_port": free_port()}
    address, http = (f"127.0.0.1:{port}" for port in ports.values())
    worker = launch.worker(hold_upload=True, step_stall_seconds=1, **ports)
    assert worker.process.stdout.readline() == "held\n"
    assert [get(http, path) for path in ("/healthz", "/readyz", "/other")] == [200, 503, 404]
    assert (serving(address, "liveness"), serving(address, "")) == (True, False)
    worker.process.send_signal(RESUME)

    peer = launch.peer(worker)
    id = peer.start([CRAWL], 1)
    assert worker.process.stdout.readline() == "held\n"
    late = launch.peer(worker)
    late.until(lambda _: len(late.statuses) == 10)  # about twice the limit
    assert [get(http, path) for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    worker.process.send_signal(RESUME)
    assert peer.row()[0] == id


def test_the_cpu_shows_progress_within_a_step(tiny_model):
    with open_engine(WorkerSettings(tiny_model, "cpu", threads=1)) as engine:
        backend, zero = engine.backend, np.zeros(1, np.int32)
        tokens, pages = np.full(500, 70, np.int32), np.arange(32, dtype=np.int32)
        step = Step(tokens, zero + 500, zero, pages, zero, zero, make_sampling())
        most = 0
        with ThreadPoolExecutor(1) as pool:
            while most < 4:  # more than before, during and after
                backend.submit(step)
                done, seen = pool.submit(backend.collect), set()
                while not done.done():
                    seen.add(backend.progress())
                most = max(most, len(seen))
        assert backend.progress() == backend.progress()


def test_a_drain_is_announced_to_every_coordinator(launch):
    worker = launch.worker()
    busy, idle = launch.peer(worker), launch.peer(worker)
    busy.start(prompt(5, seed=1), 500)
    busy.row()
    worker.process.terminate()
    for peer in (busy, idle):
        peer.hear_out()
        assert [status for status in peer.statuses if status.draining] == [peer.statuses[-1]]
        assert not peer.failures
    assert worker.process.wait(60) == 0


def test_a_drain_awaits_a_coordinator_that_was_cut_off_until_it_is_dismissed(launch):
    worker = launch.worker(grace_seconds=600, return_seconds=600)
    launch.peer(worker, metadata=[FINISH_ON_DRAIN]).close()
    eventually(lambda: " left" in worker.log())
    worker.process.terminate()
    eventually(lambda: "stopping" in worker.log())
    with pytest.raises(grpc.RpcError, match="the worker is stopping"):
        Peer(worker.address)  # as of release 0.1.0

    back = launch.peer(worker, metadata=[FINISH_ON_DRAIN])
    while len(back.statuses) < 8:  # An idle worker stays too.
        back.listen()
    assert all(status.finishing for status in back.statuses)
    back.start(prompt(5, seed=1), 5)
    back.row()
    back.send(dismiss=True)
    back.hear_out()
    assert back.statuses[-1].draining
    assert worker.process.wait(60) == 0


@pytest.mark.parametrize("bound", ["grace_seconds", "return_seconds"])
def test_a_drain_gives_up_on_a_coordinator_that_stays_away(launch, bound):
    worker = launch.worker(**{"grace_seconds": 600, "return_seconds": 600, bound: 0.5})
    peer = launch.peer(worker, metadata=[FINISH_ON_DRAIN])
    worker.process.terminate()
    while not (peer.statuses and (peer.statuses[-1].finishing or peer.statuses[-1].draining)):
        peer.listen()
    peer.close()
    assert worker.process.wait(60) == 0


def test_a_drain_does_not_wait_for_a_step_in_native_code(launch):
    worker = launch.worker(step_stall_seconds=100)
    peer = launch.peer(worker)
    peer.start([DEAF], 1)
    assert worker.process.stdout.readline() == "held\n"
    worker.process.send_signal(signal.SIGTERM)
    peer.hear_out()
    assert peer.statuses[-1].draining
    assert get(worker.addresses[1], "/readyz") == 503
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        Peer(worker.address)
    assert worker.process.wait(60) == 0
    assert "the device is still busy" in worker.log()
