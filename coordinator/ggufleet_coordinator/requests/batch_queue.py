"""Takes embedding and reranking requests through their model's FairQueue, batch by batch.

Like that queue, it must see every caller's work, and knows only of token ids.
"""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ggufleet.rpc.policy import Policy
from ggufleet.rpc.status import UnavailableError
from ggufleet.v1.worker_pb2 import InputBatch
from ggufleet_coordinator.requests.bounds import Bound
from ggufleet_coordinator.requests.fair_queue import FairQueue
from ggufleet_coordinator.workers.pooling_link import PooledBatch
from ggufleet_coordinator.workers.pools import Pool
from ggufleet_coordinator.workers.sequence import TokenSequence


class ReplacedError(UnavailableError):
    """Another file has taken the model's name, and the request must begin again on that."""


@dataclass(frozen=True)
class BatchResults:
    values: list[bytes]
    """For each batch, as in Pooled."""
    placed_at: float
    """The monotonic time at which the first batch was handed to a worker."""


class BatchQueue:
    """At most `max_waiting` requests are unanswered at once, within the stretch of a Bound.

    A caller's own requests go in the order in which each would end if it ran alone from its
    arrival. So a query passes an indexing job, equal requests keep their order, and none starves.
    """

    def __init__(self, pool: Pool, max_waiting: int) -> None:
        self._pool = pool
        self._places = Bound(max_waiting, f"too many requests are waiting for {pool.name}")
        self._fair = FairQueue(pool, self._placed)
        self._numbers = itertools.count()
        self._clock = 0
        """How many tokens have been handed to workers."""
        self._placed_at: dict[TokenSequence, float | None] = {}
        """By the first batch of each request."""

    @property
    def queued(self) -> int:
        """How many batches wait for room on a worker."""
        return self._fair.queued

    async def run(self, caller: str, policy: Policy, inputs: Sequence[InputBatch]) -> BatchResults:
        """Compute all of one request's batches, of which there is at least one, or none."""
        self._places.take(caller, 1)
        outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        unfinished: dict[PooledBatch, None] = {}

        def on_end(batch: PooledBatch) -> None:
            del unfinished[batch]
            self._fair.remove(batch)
            if outcome.done():
                return
            if batch.error:
                outcome.set_exception(batch.error)
            elif not unfinished:
                outcome.set_result(None)

        def on_replace() -> None:
            if not (outcome.done() or any(map(self._pool.is_finishing, unfinished))):
                outcome.set_exception(ReplacedError(f"{self._pool.name} has a new file"))

        batches = [PooledBatch(each, on_end) for each in inputs]
        unfinished |= dict.fromkeys(batches)
        self._placed_at[batches[0]] = None
        end = self._clock + sum(each.length for each in batches)
        self._pool.on_replace[on_replace] = None
        try:
            if self._pool.replaced:  # It was replaced while the inputs were being tokenized.
                on_replace()
            else:
                for batch in batches:
                    self._fair.add(batch, caller, policy, (end, next(self._numbers)))
                self._fair.release()
            await outcome
            return BatchResults([each.values for each in batches], self._placed_at[batches[0]] or 0)
        finally:
            outcome.cancel()
            del self._pool.on_replace[on_replace], self._placed_at[batches[0]]
            self._places.give_back(caller, 1)
            for batch in reversed(batches):
                batch.end()

    def _placed(self, batch: TokenSequence) -> None:
        self._clock += batch.length
        if self._placed_at.get(batch, 0) is None:
            self._placed_at[batch] = time.monotonic()
