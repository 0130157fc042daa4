"""Which requests may wait for a model, and which goes to a worker next.

A worker serves in order of arrival. So it is given only what it can run, and a little more to keep
it busy. The rest waits here, where callers take turns.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from ggufleet.rpc.status import OverloadedError
from ggufleet_coordinator.requests.generation import Generation
from ggufleet_coordinator.workers.pools import Pool

_SPARE_SHARE = 8
_LEAST_SPARE = 2
"""Full workers may also hold an eighth of their capacity in sequences that have yet to begin."""

_RECHECK_SECONDS = 0.1
"""How soon a queue finds out that workers have come or gone."""

_LEAST_RETRY_SECONDS = 0.1
_MOST_RETRY_SECONDS = 30.0


@dataclass(eq=False)
class Ticket:
    """A request's place in a queue. Enter it with `with`, and `submit` the work before leaving."""

    queue: "RequestQueue"
    pool: Pool
    caller: str
    arrival: float = field(default_factory=time.monotonic)
    pending: list[Generation] = field(default_factory=list)
    """The request's choices that have no token yet."""
    placed: bool = False
    refusal: OverloadedError | None = None
    """This is set if the request has lost its place to another caller."""

    def submit(self, choices: Sequence[Generation]) -> None:
        self.pending = [each for each in choices if not each.ended]
        if self.pending:
            self.queue.enqueue(self)

    def refuse(self, refusal: OverloadedError) -> None:
        self.refusal = refusal
        self.queue.forget(self)
        for generation in list(self.pending):
            generation.fail(refusal)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.pending:
            self.queue.forget(self)


class _ByCaller(dict[str, dict[Ticket, None]]):
    """Each caller's tickets, oldest first. A caller with none has no entry."""

    total = 0

    def add(self, ticket: Ticket) -> None:
        self.setdefault(ticket.caller, {})[ticket] = None
        self.total += 1

    def discard(self, ticket: Ticket) -> None:
        if ticket in (tickets := self.get(ticket.caller, {})):
            del tickets[ticket]
            self.total -= 1
            if not tickets:
                del self[ticket.caller]


class RequestQueue:
    """Admits one model's requests, and shares its workers fairly between callers."""

    def __init__(self, pool: Pool, max_waiting: int) -> None:
        self._pool = pool
        self._max_waiting = max_waiting
        self._waiting = _ByCaller()
        """The requests with no token yet: being tokenized, queued, or on a worker."""
        self._queued = _ByCaller()
        """The requests that are ready for a worker and have not been given to one."""
        self._held = Counter[str]()
        """How many sequences each caller has on the workers."""
        self._held_total = 0
        self._starting = 0
        """How many sequences on the workers have no token yet."""
        self._loop = asyncio.get_running_loop()
        self._due: asyncio.Handle | None = None

    def join(self, pool: Pool, caller: str) -> Ticket:
        """Raises OverloadedError if the queue is full, unless a greedier caller loses a place."""
        self._pool = pool
        idle = max(self._capacity() - (self._held_total - self._starting), 0)
        if self._waiting.total >= self._max_waiting + idle:
            most = max(self._waiting.values(), key=len)
            if len(most) <= len(self._waiting.get(caller, ())) + 1:
                raise self._overloaded()
            next(reversed(most)).refuse(self._overloaded())
        ticket = Ticket(self, pool, caller)
        self._waiting.add(ticket)
        return ticket

    def enqueue(self, ticket: Ticket) -> None:
        for generation in ticket.pending:
            generation.on_advance = partial(self._advanced, ticket, generation)
        if ticket.refusal:  # It lost its place while it was being tokenized.
            ticket.refuse(ticket.refusal)
        else:
            self._queued.add(ticket)
            self._release()

    def forget(self, ticket: Ticket) -> None:
        """Stop counting a request as waiting, because it has begun, ended or been refused."""
        self._waiting.discard(ticket)
        self._queued.discard(ticket)

    def _capacity(self) -> int:
        return sum(link.capacity for link in self._pool.links)

    def _overloaded(self) -> OverloadedError:
        """The retry delay is the longest wait so far, in which the queue should turn over."""
        oldest = min(next(iter(tickets)).arrival for tickets in self._waiting.values())
        seconds = min(max(time.monotonic() - oldest, _LEAST_RETRY_SECONDS), _MOST_RETRY_SECONDS)
        return OverloadedError(
            f"too many requests are waiting for {self._pool.name}; try again in {seconds:.1f} s",
            seconds,
        )

    def _advanced(self, ticket: Ticket, generation: Generation) -> None:
        if generation in ticket.pending:
            ticket.pending.remove(generation)
            self._starting -= ticket.placed
        if ticket.placed or not ticket.pending:
            self.forget(ticket)
        if ticket.placed and generation.ended:
            self._held_total -= 1
            self._held[ticket.caller] -= 1
            if not self._held[ticket.caller]:
                del self._held[ticket.caller]
        if self._queued:  # This is deferred, since a Link is in the middle of its step.
            self._release_after(0)

    def _release(self) -> None:
        """Place what there is room for, each time from the caller that holds the least."""
        capacity = self._capacity()
        spare = max(capacity // _SPARE_SHARE, _LEAST_SPARE)
        # With no worker there is nothing to share, and the pool limits the wait for one.
        while self._queued and (
            self._held_total < capacity or self._starting < spare or not capacity
        ):
            caller = min(self._queued, key=self._held.__getitem__)
            self._queued[caller] = self._queued.pop(caller)  # It goes last among its equals.
            self._place(next(iter(self._queued[caller])))
        if self._queued:
            self._release_after(_RECHECK_SECONDS)

    def _release_after(self, seconds: float) -> None:
        if self._due:
            self._due.cancel()
        self._due = self._loop.call_later(seconds, self._release)

    def _place(self, ticket: Ticket) -> None:
        self._queued.discard(ticket)
        ticket.placed, count = True, len(ticket.pending)
        self._held[ticket.caller] += count
        self._held_total += count
        self._starting += count
        ticket.pool.metrics.queue_time.observe(time.monotonic() - ticket.arrival)
        ticket.pool.place_siblings(list(ticket.pending))
