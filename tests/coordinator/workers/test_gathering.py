"""When a Link asks its worker to join steps into fewer events."""

import asyncio

import pytest

from ggufleet.v1.worker_pb2 import Hello, Start, Status
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.sequence import TokenSequence


class Idle(TokenSequence):
    def prepare_mask(self):
        pass

    def fail(self, error):
        raise error


@pytest.mark.parametrize(
    ("workers", "free", "masked", "seconds"),
    [(1, 32, 0, 0), (1, 3, 1, 0), (1, 31, 1, 0.002), (4, 1, 0, 0.006), (4, 31, 1, 0.006)],
)
def test_it_goes_by_the_busy_workers_and_by_masks_in_a_crowd(workers, free, masked, seconds):
    link = Link("a mock", Hello(context_length=64), Status(), 32, None)
    link.count_busy_workers = lambda: workers
    for index in range(free + masked):
        link.start(Idle([1], [], Start(max_length=8, masked=index >= free)))
    assert asyncio.run(link.next_commands()).gather_seconds == pytest.approx(seconds)
