"""Which losses of a worker count against a request, and when a worker counts as lost."""

import secrets
import signal
import time

import pytest

from ggufleet import ServerError
from ggufleet.v1.worker_pb2 import AttachResponse, Failure, Status
from tests.coordinator.mock_worker import CUT, DIE
from tests.coordinator.processes import eventually
from tests.tiny import IM_END

RUN_AHEAD = 4
DRAIN = AttachResponse(status=Status(draining=True))
STUCK = AttachResponse(status=Status(stalled_seconds=100))
REPLY = b"abcdefgh"


@pytest.fixture(scope="module")
def pair(module_launch):
    worker = module_launch.mock()
    return worker, module_launch.coordinator(worker, run_ahead=RUN_AHEAD)


def endure(pair, *events):
    """Start a request whose worker meets each event in turn, and then answers it."""
    worker, coordinator = pair
    worker.sequences.clear()
    worker.scripts = [[event] for event in events]
    worker.say(REPLY, IM_END, after=1)
    return coordinator.client.stream_generate([1])


def alone(pair):
    return [sequence.start.exclusive for sequence in pair[0].sequences]


def test_drains_and_cut_links_do_not_count(pair):
    assert endure(pair, DIE, CUT, DRAIN, CUT, DRAIN).result().text == REPLY.decode()
    assert alone(pair) == [False] * 6


def test_a_suspect_runs_alone_until_it_is_past_where_workers_died(pair):
    assert endure(pair, DIE, STUCK).result().text == REPLY.decode()
    assert alone(pair) == [False, False, True, False]
    assert pair[0].sequences[-1].start.tokens == [1, *REPLY[: RUN_AHEAD + 1]]
    assert pair[0].breaches == []


def test_only_a_death_fails_a_suspect(pair):
    stream = endure(pair, DIE, DIE, CUT, DRAIN, Failure(lapsed=True), DIE)
    with pytest.raises(ServerError, match="three workers died"):
        stream.result()
    assert alone(pair) == [False, False, True, True, True, True]


def test_a_death_in_anothers_turn_does_not_count(pair):
    worker, coordinator = pair
    worker.sequences.clear()
    worker.say()
    stream = coordinator.client.stream_generate([1])
    worker.status.exclusive = True
    for count in (1, 2, 3):
        eventually(lambda: len(worker.sequences) == count)  # noqa: B023
        beats = worker.beats
        eventually(lambda: worker.beats > beats + 1)  # noqa: B023
        worker.hello.instance = secrets.token_hex()
        worker.sequences[-1].script += [CUT]
    eventually(lambda: len(worker.sequences) == 4)
    worker.status.exclusive = False
    stream.cancel()
    assert alone(pair) == [False] * 4


def test_a_worker_that_never_returns_has_died(launch):
    worker = launch.mock()
    coordinator = launch.coordinator(worker, worker_wait_seconds=3)
    worker.scripts = [[DIE], [DIE]]
    stream = coordinator.client.stream_generate([1])
    eventually(lambda: any(sequence.proceeding for sequence in worker.sequences))
    worker.stop()
    with pytest.raises(ServerError, match="three workers died"):
        stream.result()


def test_a_coordinator_that_stalls_blames_no_worker(launch):
    worker = launch.mock()
    coordinator = launch.coordinator(worker, silence_seconds=1.5)
    assert coordinator.address
    coordinator.process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    coordinator.process.send_signal(signal.SIGCONT)
    worker.say(b"a", IM_END)
    assert coordinator.client.generate([1]).text == "a"
    assert coordinator.log() == ""
