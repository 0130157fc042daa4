"""However a sequence ends, its pages and its slot come back."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.coordinator.processes import eventually
from tests.worker.faults import HOLD, RESUME
from tests.worker.peer import Peer, prompt


def assert_empty(worker, peer):
    peer.sync()
    assert worker.in_flight() == worker.metric("kv_cache_usage_perc") == 0


def test_while_queued(worker, peer):
    running = [peer.start([70], 5, run_ahead=0) for _ in range(peer.hello.max_sequences)]
    queued = peer.start([70], 5)
    assert [peer.row()[0] for _ in running] == running
    peer.sync()
    assert worker.metric("num_requests_running") == len(running)
    assert worker.metric("num_requests_waiting") == 1
    peer.send(releases=[*running, queued])
    assert_empty(worker, peer)
    assert not peer.rows


def test_in_the_prompt(worker, peer, oracle):
    tokens = prompt(500, seed=400)
    tokens[50] = HOLD
    id = peer.start(tokens, 5)
    assert worker.process.stdout.readline() == "held\n"
    peer.send(releases=[id])
    assert worker.metric("kv_cache_usage_perc") == 1  # and a scrape does not wait for a step
    worker.process.send_signal(RESUME)
    assert_empty(worker, peer)
    assert not peer.rows
    assert peer.generate([tokens[:50]], 2) == oracle([tokens[:50]], 2)
    assert peer.last_cached == [48]


@pytest.mark.parametrize(("count", "heard"), [(400, 3), (4, 3), (4, 4)])
def test_in_decode_on_the_last_token_and_after_it(worker, peer, count, heard):
    id = peer.start([70], count, run_ahead=count)
    for _ in range(heard):
        peer.row()
    peer.send(releases=[id])
    assert_empty(worker, peer)
    peer.rows.clear()
    later = peer.start([70], 1)
    assert peer.row()[0] == later


@pytest.mark.parametrize("end", [lambda peer: peer.call.cancel(), Peer.finish_writing, Peer.close])
def test_the_end_of_a_stream_frees_its_sequences_and_no_others(worker, peer, launch, end):
    kept = peer.start([70], 2, run_ahead=0)
    peer.row()
    other = launch.peer(worker)
    for seed in range(12):
        other.start(prompt(30, seed), 400)
    eventually(lambda: worker.in_flight() == 13)
    end(other)
    eventually(lambda: worker.in_flight() == 1)
    peer.send(commit_ids=[kept], commit_lengths=[2])
    assert peer.row()[:3] == (kept, 0, 2)


def test_a_killed_coordinator(worker):
    script = f"""
from tests.worker.peer import Peer
peer = Peer({worker.address!r})
for _ in range(12):
    peer.start([70], 400)
while True:
    peer.listen()
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as doomed:
        try:
            eventually(lambda: worker.in_flight() == 12)
        finally:
            doomed.kill()
    eventually(lambda: worker.in_flight() == worker.metric("kv_cache_usage_perc") == 0)
