"""The last worker of a replaced file is told to stop, and something else goes wrong meanwhile."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from ggufleet import Client
from tests.coordinator.processes import eventually
from tests.coordinator.workers.test_discovery import NAME, Dns
from tests.coordinator.workers.test_rollouts import NEW, OLD, QUICK_REDIAL, begin
from tests.tiny import IM_END

RESUME_SECONDS = """
from ggufleet_coordinator.workers import connection, departure
departure._RESUME_SECONDS, connection._DISMISS_SECONDS = {}, 20
"""
HELD = """
sys.path.insert(0, {root!r})
from tests.fleet import mishaps
from ggufleet_worker.service import attach
mishaps.hold_after(3, {flag!r})
attach._RETURN_SECONDS = 600
"""
UNREAD = """
import asyncio, signal
from ggufleet_coordinator.requests import generation, replies
generation.MAX_BACKLOG, go = 4, []
signal.signal(signal.SIGUSR1, lambda *_: go.append(True))
async def read(self, read=replies.Replies.__anext__):
    if list(self.prompt) == [1]:
        while not go:
            await asyncio.sleep(0.01)
    return await read(self)
replies.Replies.__anext__ = read
"""
"""The reader of the prompt [1] stalls until SIGUSR1."""
PATIENT = {"startup_seconds": 0, "worker_wait_seconds": 600}


def await_workers(coordinator, **wanted):
    wanted = {"attached": 0, "standby": 0, "leaving": 0} | wanted
    eventually(lambda: {s: coordinator.metric("workers", state=s) for s in wanted} == wanted)


def await_beats(worker):
    """Long enough for a coordinator that would let the worker go to have done so."""
    beats = worker.beats
    eventually(lambda: worker.beats > beats + 3)


@pytest.fixture(scope="module")
def site(module_launch, tmp_path_factory):
    """Two coordinators that wait long for resumes. The first has a front end."""
    relays = [module_launch.relay() for _ in range(2)]
    prelude, names = QUICK_REDIAL + RESUME_SECONDS.format(600), tuple(r.address for r in relays)
    settings = PATIENT | {"sessions": str(tmp_path_factory.mktemp("store") / "sessions.db")}
    coordinators = [
        module_launch.coordinator(prelude=prelude, worker_dns=names, processes=count, **settings)
        for count in (2, 1)
    ]
    return SimpleNamespace(relays=relays, coordinators=coordinators)


@pytest.fixture
def old(site, launch):
    """A mock of the old file, which serves while one of the new stands by."""
    workers = launch.mock(**OLD), launch.mock(**NEW)
    workers[0].say(b"o")
    for each in site.coordinators:
        await_workers(each)
    for relay, worker in zip(site.relays, workers, strict=True):
        relay.targets = [worker.address]
    for each in site.coordinators:
        await_workers(each, attached=1, standby=1)
    yield workers[0]
    for relay in site.relays:
        relay.targets = []
    for each in site.coordinators:
        eventually(lambda: each.in_flight() == 0)  # noqa: B023
        assert "Traceback" not in each.log()


def stop(site, old):
    old.say(b"ld", IM_END)
    old.finish()
    for each in site.coordinators:
        await_workers(each, attached=1, leaving=1)


def test_a_cut_link_is_mended(site, old):
    streams = [begin(each.client) for each in site.coordinators]
    stop(site, old)
    site.relays[0].reset()
    assert [stream.result().text for stream in streams] == ["old"] * 2
    for each in site.coordinators:
        await_workers(each, attached=1, leaving=1)


def test_the_stop_may_come_while_the_link_is_down(site, old):
    coordinator, relay = site.coordinators[1], site.relays[0]
    stream = begin(coordinator.client)
    relay.targets = []
    relay.reset()
    await_workers(coordinator, attached=1)
    old.say(b"ld", IM_END)
    old.finish()
    relay.targets = [old.address]
    assert stream.result().text == "old"


@pytest.mark.parametrize("resumed_at", [0, 1])
def test_a_client_resumes_after_the_worker_has_gone_idle(site, old, launch, resumed_at):
    first, second = launch.relay(site.coordinators[0].address), launch.relay()
    with Client([first.address, second.address], reconnect_seconds=600) as client:
        stream = begin(client)
        stop(site, old)
        first.close()
        eventually(lambda: old.sequences[0].released)
        await_beats(old)
        second.targets = [site.coordinators[resumed_at].address]
        assert stream.result().text == "old"


def test_a_turn_is_told_again_by_its_own_file(site, old, launch):
    way = launch.relay(site.coordinators[0].address)
    with Client([way.address, site.coordinators[1].address]) as client:
        id = client.sessions.create().id
        stream = client.sessions.stream_chat(id, "x", n=2)
        pieces = iter(stream)
        assert next(pieces).text == "o"
        eventually(lambda: len(old.sequences) == 2)
        stop(site, old)
        old.say(b"old", IM_END)
        way.close()
        assert stream.result().text == "old"
        assert client.sessions.get(id).turns == 1


def test_a_front_end_dies(site, old):
    coordinator = site.coordinators[0]
    with Client(coordinator.address, reconnect_seconds=600) as client:
        stream = begin(client)
        stop(site, old)
        [front_end] = psutil.Process(coordinator.process.pid).children()
        front_end.kill()
        assert stream.result().text == "old"


def test_a_new_coordinator_takes_up_a_stream_and_dismisses_it_on_exit(site, old, launch):
    first, second = launch.relay(site.coordinators[1].address), launch.relay()
    with Client([first.address, second.address], reconnect_seconds=600) as client:
        stream = begin(client)
        stop(site, old)
        fresh = launch.coordinator(*site.relays, prelude=RESUME_SECONDS.format(600))
        await_workers(fresh, attached=1, leaving=1)
        second.targets = [fresh.address]
        first.close()
        assert stream.result().text == "old"
    fresh.process.terminate()
    eventually(lambda: old.dismissals == 1)


def test_it_is_dismissed_once_it_has_an_heir_and_then_left_alone(site, old, launch):
    stream = begin(site.coordinators[1].client)
    stop(site, old)
    heir = launch.mock(**OLD)
    heir.say(b"ther", IM_END)
    site.relays[1].targets = [heir.address]
    site.relays[1].reset()
    assert stream.result().text == "other"
    for each in site.coordinators:
        await_workers(each, attached=1)
    dials = site.relays[0].dials
    eventually(lambda: site.relays[0].dials > dials + 4)
    assert old.dismissals == 2


def test_a_stream_that_is_off_its_worker_keeps_it(launch):
    """No other file serves and the worker is idle, so only the stream itself can."""
    worker = launch.mock(max_sequences=1)
    coordinator = launch.coordinator(worker, stall_seconds=600, processes=1, prelude=UNREAD)
    worker.say(b"a" * 8)
    stream = coordinator.client.stream_generate([1])
    eventually(lambda: worker.sequences)
    worker.say()
    rival = coordinator.client.stream_generate([2])
    eventually(lambda: worker.sequences[0].released and len(worker.sequences) == 2)
    rival.cancel()
    eventually(lambda: worker.sequences[1].released)
    worker.say(b"b", IM_END)
    worker.finish()
    await_workers(coordinator, leaving=1)
    await_beats(worker)
    os.kill(coordinator.process.pid, signal.SIGUSR1)
    assert stream.result().text.strip("a") == "b"
    eventually(lambda: worker.dismissals == 1)


def test_a_worker_that_has_left_dns_is_dialled_for_as_long_as_streams_need_it(launch, tmp_path):
    dns, worker = Dns(tmp_path), launch.mock()
    relay = launch.relay(worker.address)
    launch.relay(host="127.0.0.2", port=relay.port)
    dns.answer("127.0.0.1")
    coordinator = launch.coordinator(
        worker_dns=(f"{NAME}:{relay.port}",), dns_seconds=0.02, prelude=dns.prelude, **PATIENT
    )
    await_workers(coordinator, attached=1)
    worker.say(b"o")
    stream = begin(coordinator.client)
    worker.say(b"ld", IM_END)
    dns.answer("127.0.0.2")
    await_workers(coordinator, leaving=1)
    relay.reset()
    assert stream.result().text == "old"
    eventually(lambda: coordinator.metric("workers") == 1)


def test_a_real_worker_pauses_and_loses_its_link(launch, tiny_model, tmp_path):
    (flag := tmp_path / "held").touch()
    prelude = HELD.format(root=str(Path(__file__).parents[3]), flag=str(flag))
    worker = launch.worker(
        tiny_model, name="mock", prelude=prelude, speculate="off", grace_seconds=600
    )
    new, relays = launch.mock(**NEW), [launch.relay(worker.address), launch.relay()]
    coordinator = launch.coordinator(
        worker_dns=tuple(relay.address for relay in relays),
        silence_seconds=1,
        prelude=QUICK_REDIAL + RESUME_SECONDS.format(0.2),
        **PATIENT,
    )
    await_workers(coordinator, attached=1)
    options = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    stream = begin(coordinator.client, **options)
    relays[1].targets = [new.address]
    worker.process.terminate()
    await_workers(coordinator, attached=1, leaving=1)

    worker.process.send_signal(signal.SIGSTOP)
    await_workers(coordinator, attached=1)
    worker.process.send_signal(signal.SIGCONT)
    await_workers(coordinator, attached=1, leaving=1)
    relays[0].reset()
    flag.unlink()
    assert len(stream.result().token_ids) == 40
    assert coordinator.metric("failovers_total") >= 1
    assert worker.process.wait(60) == 0
