"""The batches on one embedding or reranking worker.

A batch is a TokenSequence that gains no tokens. So it is queued, routed, preempted and moved from a
lost worker by the code that does so for replies.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ggufleet.errors import GgufleetError, RequestError
from ggufleet.rpc.status import ServerError
from ggufleet.v1 import worker_pb2 as wire
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.workers.cursor import ProtocolError
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.occupancy import Occupancy
from ggufleet_coordinator.workers.sequence import TokenSequence

_STEPS_IN_FLIGHT = 4
_SECONDS_IN_FLIGHT = 0.05
"""A worker holds this many steps' tokens, or all that it lately computed in this time if that is
more. So it does not wait for the network or for a busy coordinator. The rest take turns here."""

_MAX_BATCHES = 4096

_TOKENS_PER_MESSAGE = 2**20
_FLOAT_BYTES = 4


class PooledBatch(TokenSequence):
    """Some inputs of one request. `on_end` is called once it has `values` or an `error`."""

    def __init__(self, inputs: wire.InputBatch, on_end: Callable[["PooledBatch"], None]) -> None:
        # A worker's context must hold the longest input, while the work is that of them all.
        start = wire.Start(max_length=max(inputs.lengths), request_id=inputs.request_id)
        super().__init__((), (), start)
        self.length = sum(inputs.lengths)
        self.inputs = inputs
        self.values = b""
        self.error: GgufleetError | None = None
        self._on_end = on_end

    def fail(self, error: GgufleetError) -> None:
        if not self.ended:
            self.error = error
            self.end()

    def end(self) -> None:
        """Take it off its worker, if it has one."""
        if not self.ended:
            self.ended = True
            if self.on_change:
                self.on_change()
            self._on_end(self)


class _Room(Occupancy):
    """The oldest batch takes no room, and a second always fits.

    A worker cannot stop a step, so preempting the oldest would only waste its result. An input
    that is longer than the room would then be computed over and over while queries keep coming.
    """

    def has_cache_for(self, sequence: TokenSequence) -> bool:
        if len(self.starting) < 2:
            return True
        return sequence.length <= self._free_tokens() + next(iter(self.starting.values()))


class PoolingLink(Link):
    """A crash suspect is sent only when the worker has none of this coordinator's other batches."""

    def __init__(
        self,
        address: str,
        hello: wire.Hello,
        status: wire.Status,
        run_ahead: int,
        metrics: ModelMetrics,
    ) -> None:
        super().__init__(address, hello, status, run_ahead, metrics)
        self._least_room = _STEPS_IN_FLIGHT * hello.pooling.batch_tokens
        self.occupancy = _Room(_MAX_BATCHES, wire.Status(kv_tokens=self._least_room))
        self._answers = deque[tuple[float, int]]()
        """When each recent batch was answered, and how many tokens had been before it."""
        self._answered_tokens = 0
        self._width = hello.pooling.width
        self._tokens = 0
        self._last_id = 0
        self._unsent: dict[int, PooledBatch] = {}
        self._sent: dict[int, PooledBatch] = {}
        self._exclusive: set[int] = set()
        self._releases: list[int] = []
        self._due = asyncio.Event()

    @property
    def load(self) -> float:
        return self._tokens / self.occupancy.kv_tokens

    @property
    def shared_load(self) -> float:
        return self.load

    @property
    def isolating(self) -> bool:
        return bool(self._exclusive)

    def start(self, sequence: TokenSequence, *, exclusive: bool = False) -> None:
        assert isinstance(sequence, PooledBatch)
        self._last_id += 1
        self._unsent[self._last_id] = sequence
        if exclusive:
            self._exclusive.add(self._last_id)
        self._tokens += sequence.length
        self.occupancy.add(sequence)
        sequence.on_change = partial(self._forget, self._last_id)
        self._due.set()

    def withdraw(self, sequence: TokenSequence) -> bool:
        held = (each for side in (self._unsent, self._sent) for each in reversed(side.items()))
        id = next(id for id, batch in held if batch is sequence)
        if withdrawn := id not in self._exclusive:
            self._forget(id)
        return withdrawn

    def abandon(self) -> tuple[list[TokenSequence], list[TokenSequence], TokenSequence | None]:
        sent: list[TokenSequence] = [*self._sent.values()]
        held = [*sent, *self._unsent.values()]
        return (held, [], sent[0]) if self._exclusive & self._sent.keys() else (held, sent, None)

    def handle_event(self, event: wire.AttachResponse) -> None:
        if event.HasField("pooled") and (batch := self._sent.get(event.pooled.id)):
            values = event.pooled.values
            if len(values) != len(batch.inputs.lengths) * self._width * _FLOAT_BYTES:
                raise ProtocolError("its results are malformed; is it of another release?")
            self._forget(event.pooled.id, answered=True)
            self._fit_room(batch.length)
            batch.values = values
            batch.end()
        elif event.HasField("failure") and (batch := self._sent.get(event.failure.id)):
            self._forget(event.failure.id, answered=True)
            kind = RequestError if event.failure.invalid else ServerError
            batch.fail(kind(event.failure.message))
        elif event.HasField("status"):
            self.status = event.status

    async def next_commands(self) -> wire.AttachRequest:
        while True:
            await self._due.wait()
            self._due.clear()
            commands, self._releases = wire.AttachRequest(releases=self._releases), []
            ready, tokens = list(self._unsent), 0
            if self._exclusive:
                ready = [] if self._sent else [min(self._exclusive)]
            for id in ready:
                if tokens >= _TOKENS_PER_MESSAGE:
                    self._due.set()
                    break
                batch = self._sent[id] = self._unsent.pop(id)
                batch.inputs.id, batch.inputs.priority = id, batch.start.priority
                commands.batches.append(batch.inputs)
                tokens += batch.length
            if commands.batches or commands.releases:
                return commands

    def _fit_room(self, answered_tokens: int) -> None:
        self._answers.append((now := time.monotonic(), self._answered_tokens))
        self._answered_tokens += answered_tokens
        while self._answers[0][0] < now - _SECONDS_IN_FLIGHT:
            self._answers.popleft()
        recent = self._answered_tokens - self._answers[0][1] if self._tokens else 0
        self.occupancy.kv_tokens = max(recent, self._least_room)

    def _forget(self, id: int, *, answered: bool = False) -> None:
        if id in self._sent and not answered:
            self._releases.append(id)
        batch = self._unsent.pop(id, None) or self._sent.pop(id)
        batch.on_change = None
        self._exclusive.discard(id)
        self._tokens -= batch.length
        self.occupancy.remove(batch)
        self._due.set()
