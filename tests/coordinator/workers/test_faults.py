"""No stream notices what befalls its worker. Every server here is a real process."""

import signal

import pytest

from benchmarks.schemas import array, integer
from ggufleet import ServerError
from tests.coordinator.processes import eventually
from tests.coordinator.workers.test_failover import timeless

HELD_AT = 6
HOLD = f"""
from ggufleet_worker.engine import engine
def read_start(start, *arguments, whole=engine.read_start, **more):
    start.max_length = min(start.max_length, len(start.tokens) + {HELD_AT})
    return whole(start, *arguments, **more)
def mask(self, stream, mask, obey=engine.Engine._mask):
    if mask.id in stream.sequences and mask.position < stream.sequences[mask.id].max_length:
        obey(self, stream, mask)
engine.read_start, engine.Engine._mask = read_start, mask
"""
"""Makes a worker stop short, so that a fault finds each stream at a known token."""

POISON = [7, 7, 7]
FREE = {"ignore_eos": True, "max_tokens": 60, "logprobs": True}
REQUESTS = {
    "greedy": {"temperature": 0, **FREE},
    "sampled": {"temperature": 0.9, "top_p": 0.9, **FREE},
    # Without log-probabilities, the coordinator appends forced tokens itself, and passes HELD_AT.
    "under a schema": {"json_schema": array(integer(100, 999), 12, 12), "logprobs": True},
    "inside a character": {"regex": "🦊{3}[0-9]{5}", "logprobs": True},
    "inside a stop string": {"regex": "[0-9]{2}🦊🦊never", "stop": "🦊🦊", "logprobs": True},
    "with forced tokens that its worker lacks": {"regex": "[0-9]{3}abc[0-9]{5}🦊[0-9]{5}"},
}


def poisoned(action):
    """Makes a worker do `action` in the step after the third token of POISON's reply."""
    return f"""
import os, time
from ggufleet.errors import DeviceError
from ggufleet_worker.scheduler.scheduler import Scheduler
def schedule(self, *arguments, sound=Scheduler.schedule):
    batch = sound(self, *arguments)
    for each in batch.sampled if batch else ():
        if list(each.tokens[:3]) == {POISON} and len(each.tokens) > 6:
            {action}
    return batch
Scheduler.schedule = schedule
"""


def start(client):
    same = {"seed": 5, "request_id": "same"}
    return {name: client.stream_generate("Hi", **same, **each) for name, each in REQUESTS.items()}


def results(streams):
    return {name: timeless(stream.result()) for name, stream in streams.items()}


def start_and_hold(coordinator):
    tokens = coordinator.metric("generation_tokens_total") + HELD_AT * len(REQUESTS)
    streams = start(coordinator.client)
    eventually(lambda: coordinator.metric("generation_tokens_total") == tokens)
    return streams


@pytest.fixture(scope="module")
def heir(module_launch, tiny_model):
    return module_launch.worker(tiny_model, max_sequences=8)


@pytest.fixture(scope="module")
def relay(module_launch, heir):
    return module_launch.relay(heir.address)


@pytest.fixture(scope="module")
def coordinator(module_launch, relay):
    return module_launch.coordinator(relay, silence_seconds=3)


@pytest.fixture(scope="module")
def calm(coordinator):
    replies = results(start(coordinator.client))
    assert replies["inside a character"].token_ids[:12] == list("🦊🦊🦊".encode())
    assert replies["inside a stop string"].token_ids[2:] == list("🦊🦊".encode())
    assert len(replies["inside a stop string"].text) == 2
    return replies


@pytest.fixture
def lead_to(relay, coordinator, calm, heir):
    """Attach the first of some workers, and leave the others and then `heir` to follow it."""

    def lead(*workers):
        relay.targets = [worker.address for worker in (*workers, heir)]
        attachments = coordinator.log().count("lost worker")
        relay.reset()
        eventually(lambda: coordinator.log().count("lost worker") > attachments)
        eventually(lambda: coordinator.metric("workers", state="attached") == 1)

    yield lead
    eventually(lambda: coordinator.in_flight() == heir.in_flight() == 0)
    assert "Traceback" not in coordinator.log()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_signal_changes_no_reply(launch, tiny_model, relay, coordinator, calm, lead_to, fault):
    victim = launch.worker(tiny_model, max_sequences=8, prelude=HOLD, grace_seconds=0.5)
    lead_to(victim)
    streams, logged = start_and_hold(coordinator), len(coordinator.log())
    del relay.targets[0]
    victim.process.send_signal(fault)
    assert results(streams) == calm
    news = coordinator.log()[logged:]
    assert ("silent for 3 s" in news) == (fault == signal.SIGSTOP)
    if fault == signal.SIGTERM:
        assert "lost worker" not in news
        assert victim.process.wait(20) == 0
        eventually(lambda: coordinator.metric("workers", state="attached") == 1)


def test_cut_links_change_no_reply(launch, tiny_model, relay, coordinator, calm, lead_to):
    victim = launch.worker(tiny_model, max_sequences=8, prelude=HOLD)
    for silent in (False, True):
        lead_to(victim)
        streams, logged = start_and_hold(coordinator), len(coordinator.log())
        del relay.targets[0]
        if silent:
            relay.silent = True
            eventually(lambda: "silent for 3 s" in coordinator.log()[logged:])  # noqa: B023
            relay.silent = False
        relay.reset()
        assert results(streams) == calm
        eventually(lambda: victim.in_flight() == 0)


@pytest.mark.parametrize("action", ["time.sleep(600)", "raise DeviceError('sticky')"])
def test_a_broken_engine_changes_no_reply(
    launch, tiny_model, relay, coordinator, calm, lead_to, action
):
    prelude = HOLD + poisoned(action)
    victim = launch.worker(tiny_model, max_sequences=8, step_stall_seconds=20, prelude=prelude)
    lead_to(victim)
    streams, logged = start_and_hold(coordinator), len(coordinator.log())
    del relay.targets[0]
    assert len(coordinator.client.generate(POISON, **FREE).token_ids) == FREE["max_tokens"]
    assert results(streams) == calm
    assert ("no progress for 3 s" in coordinator.log()[logged:]) == ("sleep" in action)


def test_a_request_that_kills_workers_fails_alone(launch, tiny_model, coordinator, calm, lead_to):
    deadly = poisoned("os._exit(1)")
    preludes = HOLD + deadly, HOLD + deadly, deadly
    victims = [launch.worker(tiny_model, max_sequences=8, prelude=each) for each in preludes]
    lead_to(*victims)
    streams = start_and_hold(coordinator)
    with pytest.raises(ServerError, match="three workers died"):
        coordinator.client.generate(POISON, **FREE)
    assert results(streams) == calm
    assert [victim.process.wait(20) for victim in victims] == [1, 1, 1]


def test_workers_free_what_a_dead_coordinator_held(launch, tiny_model):
    worker = launch.worker(tiny_model, max_sequences=8, prelude=HOLD)
    coordinator = launch.coordinator(worker)
    streams = start_and_hold(coordinator)
    assert worker.in_flight() == len(streams)
    coordinator.process.kill()
    eventually(lambda: worker.in_flight() == worker.metric("kv_cache_usage_perc") == 0)
