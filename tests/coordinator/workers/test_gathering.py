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


@pytest.mark.parametrize(("workers", "seconds"), [(1, 0), (4, 0.006), (32, 0.04)])
def test_it_goes_by_the_other_busy_workers(workers, seconds):
    link = Link("a mock", Hello(context_length=64), Status(), 32, None)
    link.count_busy_workers = lambda: workers
    link.start(Idle([1], [], Start(max_length=8)))
    assert asyncio.run(link.next_commands()).gather_seconds == pytest.approx(seconds)
