"""How sequences wait for a pool. Its links are real, and have no worker behind them."""

import asyncio

from ggufleet.rpc.policy import Policy
from ggufleet.v1.worker_pb2 import Hello, Start, Status
from ggufleet_coordinator.metrics import Metrics, ModelMetrics
from ggufleet_coordinator.requests.fair_queue import FairQueue
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.crash_suspects import Disconnect
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.pools import Pool
from ggufleet_coordinator.workers.sequence import TokenSequence


class Waiting(TokenSequence):
    begin = accept = accept_prompt_logprobs = fail = None

    def __init__(self, arithmetic=""):
        super().__init__([1], [2] if arithmetic else [], Start(max_length=10))
        self.arithmetic = arithmetic


def pool_of(*arithmetics, **settings):
    """Each worker has one slot, and its arithmetic for an address."""
    metrics = ModelMetrics(Metrics(), "mock")
    pool = Pool(Hello(), metrics, CoordinatorSettings(("host:1",), **settings))
    pool.serving = True
    for kind in arithmetics:
        hello = Hello(arithmetic=kind, context_length=10, max_sequences=1)
        pool.add(Link(kind, hello, Status(kv_tokens=1000), 0, metrics))
    return pool


def test_the_wait_for_a_worker_starts_again_when_the_last_has_finished_its_streams():
    grace, patience = 0.05, 0.1

    async def waited():
        loop, pool = asyncio.get_running_loop(), pool_of("this", worker_wait_seconds=patience)
        [link], sequence, failed = pool.links, Waiting(), loop.create_future()
        sequence.fail = failed.set_result
        began = loop.time()
        pool.retire(link)
        loop.call_later(grace, pool.remove, link, Disconnect.AGREED)
        pool.place(sequence)
        assert "no worker has served" in str(await failed)
        return loop.time() - began

    assert asyncio.run(waited()) >= grace + patience


def test_replies_that_wait_for_their_own_arithmetic_leave_no_other_worker_idle():
    async def placed():
        queue = FairQueue(pool_of("this", "that"), lambda _: None)
        sequences = [*(Waiting("this") for _ in range(5)), Waiting()]
        for index, sequence in enumerate(sequences):
            queue.add(sequence, "caller", Policy(), (index, 0))
        queue.release()
        return [link and link.address for link in map(queue.link_of, sequences)]

    assert asyncio.run(placed()) == ["this"] * 5 + ["that"]
