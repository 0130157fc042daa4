"""Where a request leaves the text side of the coordinator for the workers' side."""

from collections.abc import Sequence
from typing import Protocol
from weakref import WeakValueDictionary

from ggufleet.rpc.policy import Policy
from ggufleet.v1.worker_pb2 import InputBatch
from ggufleet_coordinator.requests.admission import RequestQueue, Ticket
from ggufleet_coordinator.requests.batch_queue import BatchQueue, BatchResults
from ggufleet_coordinator.requests.context import RequestContext
from ggufleet_coordinator.workers.catalog import ModelFile
from ggufleet_coordinator.workers.pools import Pool


class Dispatch(Protocol):
    """The two sides may be in different processes, so only token ids pass."""

    async def join(self, file: ModelFile, call: RequestContext, arrival: float) -> Ticket:
        """Take a place in the file's queue. Raises OverloadedError if there is none."""

    async def pool(
        self, file: ModelFile, caller: str, policy: Policy, batches: Sequence[InputBatch]
    ) -> BatchResults:
        """Compute an embedding or reranking request. Cancelling the task cancels the work."""


class LocalDispatch:
    """The queues themselves, in the process that holds the workers' links."""

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._queues = WeakValueDictionary[int, RequestQueue]()
        """By the id of its pool. A queue keeps its pool alive, and its requests keep it alive."""
        self._batch_queues = WeakValueDictionary[int, BatchQueue]()

    async def join(self, file: ModelFile, call: RequestContext, arrival: float) -> Ticket:
        assert isinstance(file, Pool)
        if (queue := self._queues.get(id(file))) is None:
            queue = self._queues[id(file)] = RequestQueue(file, self._max_waiting)
        return queue.join(call, arrival)

    async def pool(
        self, file: ModelFile, caller: str, policy: Policy, batches: Sequence[InputBatch]
    ) -> BatchResults:
        assert isinstance(file, Pool)
        if (queue := self._batch_queues.get(id(file))) is None:
            queue = self._batch_queues[id(file)] = BatchQueue(file, self._max_waiting)
        return await queue.run(caller, policy, batches)

    def queued(self, pool: Pool) -> int:
        """How many sequences wait here for a worker of `pool`, or for room on one."""
        queue = self._queues.get(id(pool)) or self._batch_queues.get(id(pool))
        return pool.unplaced + (queue.queued if queue else 0)
