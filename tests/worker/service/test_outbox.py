"""Steps that are gathered for a busy coordinator say what they would have said one by one."""

import math
from queue import Empty

import pytest

from ggufleet.v1.worker_pb2 import AttachRequest, AttachResponse, CheckedDraft, Failure, Proposals
from ggufleet_worker.service.outbox import Outbox


def step(position, ids=(1, 2), **fields):
    rows = {"epochs": [0] * len(ids), "positions": [position] * len(ids)}
    records = bytes([position] * len(ids))
    return AttachResponse(proposals=Proposals(ids=ids, records=records, **rows, **fields))


def outbox_of(events, **gathering):
    outbox = Outbox()
    outbox.follow(AttachRequest(**gathering))
    for event in events:
        outbox.put(event)
    return outbox


def test_joined_steps_keep_every_row_with_its_own_fields():
    draft = CheckedDraft(id=2, position=7, drafted=1)
    steps = [
        step(5, alternatives={1: b"first"}, mask_digests=[0, 9]),
        step(6, (1, 2, 3), totals=[1, 2, 3], cached_tokens={3: 0}),
        step(7, alternatives={0: b"third", 1: b"fourth"}, drafts=[draft]),
    ]
    [event] = outbox_of(steps, gather_seconds=0.01, gather_tokens=12).take(1)
    positions = [5, 5, 6, 6, 6, 7, 7]
    assert event.proposals == Proposals(
        ids=[1, 2, 1, 2, 3, 1, 2],
        epochs=[0] * 7,
        positions=positions,
        records=bytes(positions),
        totals=[math.inf, math.inf, 1, 2, 3, math.inf, math.inf],
        alternatives={1: b"first", 5: b"third", 6: b"fourth"},
        mask_digests=[0, 9, 0, 0, 0, 0, 0],
        cached_tokens={3: 0},
        drafts=[draft],
    )


def test_no_step_is_joined_across_another_event():
    events = [step(5), AttachResponse(failure=Failure(id=1)), step(6, (2,)), None]
    outbox = outbox_of(events, gather_seconds=0.01, gather_tokens=12)
    assert outbox.take(1) == [step(5), AttachResponse(failure=Failure(id=1)), step(6, (2,)), None]


def test_a_coordinator_that_does_not_ask_gets_each_step_alone():
    outbox = outbox_of([step(5), step(6)])
    assert [outbox.take(1), outbox.take(1)] == [[step(5)], [step(6)]]


@pytest.mark.timeout(60)
def test_a_wait_ends_although_its_time_is_up_before_it_begins():
    """Or a heartbeat that is just due would never be sent."""
    outbox = Outbox()
    for position in range(1000):
        outbox.put(event := step(position % 256))
        assert outbox.take(1) == [event]
        with pytest.raises(Empty):
            outbox.take(1e-9)
