"""Workers that ask for them are told where later prompts are likely to part from a chat's."""

from ggufleet.v1.worker_pb2 import CAPABILITY_BRANCH_POINTS
from tests.coordinator.mock_worker import DIE
from tests.tiny import IM_END

SYSTEM = {"role": "system", "content": "Answer briefly, and be kind to all."}
CHAT = [SYSTEM, {"role": "user", "content": "Why?"}]


def test_a_capable_worker_gets_them_again_after_a_failover(launch):
    worker = launch.mock(capabilities=[CAPABILITY_BRANCH_POINTS])
    client = launch.coordinator(worker).client
    worker.scripts = [[*b"ab", DIE], [IM_END], [IM_END]]
    client.chat(CHAT)
    client.chat([SYSTEM, {"role": "user", "content": "How?"}])
    first, moved, other = (sequence.start for sequence in worker.sequences)
    assert moved.branch_points == first.branch_points
    shared = first.branch_points[0]
    assert first.tokens[:shared] == other.tokens[:shared]
    assert shared > first.tokens[:].index(IM_END)


def test_another_worker_gets_none(worker, client):
    worker.say(IM_END)
    client.chat(CHAT)
    assert not worker.sequences[-1].start.branch_points
