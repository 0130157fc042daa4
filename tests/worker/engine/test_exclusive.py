"""An exclusive sequence runs alone, and only once its coordinator knows that it does."""

import grpc
import pytest

from tests.worker.faults import DEVICE_FAULT, POISON
from tests.worker.peer import prompt


def await_turn(peer, id):
    peer.until(lambda _: id in peer.turns)


def test_others_are_held_for_a_turn_and_then_go_on_unchanged(worker, peer, launch, oracle):
    tokens, suspect_tokens = prompt(20, seed=700), prompt(30, seed=701)
    (expected,), (alone,) = oracle([tokens], 4), oracle([suspect_tokens], 3)
    other = launch.peer(worker)
    held = other.start(tokens, 4, run_ahead=0)
    records = [other.row()[3]]

    suspect = peer.start(suspect_tokens, 3, exclusive=True)
    await_turn(peer, suspect)
    other.until(lambda status: status.exclusive)
    other.send(commit_ids=[held], commit_lengths=[21])
    newcomer = other.start([70], 1)
    other.send(proceeds=[suspect])  # ids are a stream's own
    other.sync()
    peer.sync()
    assert not peer.rows

    peer.send(proceeds=[suspect, suspect])
    peer.send(proceeds=[suspect])
    assert [peer.row()[3] for _ in alone] == alone
    other.sync()
    assert not other.rows
    peer.send(releases=[suspect])

    other.until(lambda status: not status.exclusive)
    while len(records) < 4:
        id, _, position, record = other.row()
        if id != newcomer:
            records.append(record)
            other.send(commit_ids=[id], commit_lengths=[position + 1])
    assert records == expected
    other.close()


def test_exclusive_runs_come_in_order_however_each_ends(peer):
    failing, cancelled, idle, last = (
        peer.start([token], 1, exclusive=True) for token in (POISON, 70, 70, 70)
    )
    ordinary = peer.start([70], 1)
    peer.send(releases=[cancelled])
    await_turn(peer, failing)
    peer.send(proceeds=[failing, last])
    assert not peer.failure(failing).lapsed
    assert (peer.failure(idle).lapsed, peer.failure(idle).invalid) == (True, False)
    await_turn(peer, last)
    assert (peer.turns, list(peer.rows)) == ([failing, idle, last], [])
    peer.send(releases=[last])
    assert peer.row()[0] == ordinary


def test_a_turn_ends_with_its_stream(worker, peer, launch):
    other = launch.peer(worker)
    await_turn(other, other.start([70], 5, exclusive=True))
    id = peer.start([70], 1)
    other.close()
    assert peer.row()[0] == id


def test_a_deadly_sequence_kills_only_after_it_may_proceed(launch):
    worker = launch.worker()
    peer = launch.peer(worker)
    id = peer.start([DEVICE_FAULT], 1, exclusive=True)
    await_turn(peer, id)
    peer.sync()
    peer.send(proceeds=[id])
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        peer.hear_out()
    assert worker.process.wait(60) == 1
