"""Which requests may wait for a model. Those that may go on to its FairQueue."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, Self

from ggufleet.errors import GgufleetError
from ggufleet.rpc.status import OverloadedError
from ggufleet.step import PAGE_TOKENS
from ggufleet_coordinator.requests.context import RequestContext
from ggufleet_coordinator.requests.fair_queue import FairQueue
from ggufleet_coordinator.requests.usage import Usage
from ggufleet_coordinator.workers.catalog import ModelFile
from ggufleet_coordinator.workers.pools import Pool
from ggufleet_coordinator.workers.sequence import TokenSequence

_LEAST_RETRY_SECONDS = 0.1
_MOST_RETRY_SECONDS = 30.0


class TicketQueue(Protocol):
    def enqueue(self, ticket: "Ticket") -> None:
        """Have the ticket's choices run."""

    def advance(self, ticket: "Ticket", choice: TokenSequence) -> None:
        """Note that a choice has begun or ended."""

    def forget(self, ticket: "Ticket") -> None:
        """Stop counting a request as waiting, because it has begun, ended or been refused."""


@dataclass(eq=False)
class Ticket:
    """A request's place in a queue. Enter it with `with`, and `submit` the work before leaving."""

    queue: TicketQueue
    pool: ModelFile
    call: RequestContext
    number: int
    usage: Usage
    choices: list[TokenSequence] = field(default_factory=list)
    followers: range = range(0)
    """The choices that wait until the first has put their prompt in a worker's cache."""
    refusal: GgufleetError | None = None
    """This is set if the request has lost its place to another caller."""

    def submit(self, choices: Sequence[TokenSequence]) -> None:
        self.choices = [each for each in choices if not each.ended]
        self.usage.follow(self.choices)
        self.call.usages.append(self.usage)
        self.call.hold_streams(len(self.choices))
        if self.refusal:
            self.refuse(self.refusal)
        elif self.choices:
            for choice in self.choices:
                choice.on_advance = partial(self._advanced, choice)
            self.queue.enqueue(self)

    def refuse(self, refusal: GgufleetError) -> None:
        self.refusal = refusal
        self.queue.forget(self)
        for choice in self.choices:
            choice.fail(refusal)

    def _advanced(self, choice: TokenSequence) -> None:
        self.call.release_memory()
        scored = choice.length == choice.max_length and not choice.prompt_logprobs_due
        if (scored or not choice.ended) and (usage := self.usage).first_token_at is None:
            usage.first_token_at = time.monotonic()
            usage.prompt_tokens, usage.cached_tokens = len(choice.prompt), choice.cached_tokens
        self.queue.advance(self, choice)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.choices:
            self.queue.forget(self)


class RequestQueue:
    """The TicketQueue of one pool, which bounds the requests that wait for it."""

    def __init__(self, pool: Pool, max_waiting: int) -> None:
        self._pool = pool
        self._max_waiting = max_waiting
        self._waiting: dict[str, dict[Ticket, None]] = {}
        """By caller and oldest first, the requests that have no token yet."""
        pool.waiting_callers = self._waiting
        self._waiting_total = 0
        self._unplaced: dict[TokenSequence, Ticket] = {}
        """The first choice of each request that has yet to be handed to a worker."""
        self._numbers = itertools.count()
        self._fair = FairQueue(pool, self._placed)

    @property
    def queued(self) -> int:
        """How many sequences wait for room on a worker."""
        return self._fair.queued

    def join(self, call: RequestContext, arrival: float) -> Ticket:
        """Raises OverloadedError if the queue is full, unless a greedier caller loses a place."""
        if self._waiting_total >= self._max_waiting and self._is_full():
            own = call.policy.priority == "batch", len(self._waiting.get(call.sharer, ())) + 1
            greediest = max(self._waiting.values(), key=_greed)
            if _greed(greediest) <= own:
                raise self._overloaded()
            next(reversed(greediest)).refuse(self._overloaded())
        usage = Usage(self._pool.name, arrival)
        ticket = Ticket(self, self._pool, call, next(self._numbers), usage)
        self._waiting.setdefault(call.sharer, {})[ticket] = None
        self._waiting_total += 1
        return ticket

    def enqueue(self, ticket: Ticket) -> None:
        choices = ticket.choices
        # A prompt of up to a page is too short for the cache to hold any of it.
        leaders = 1 if choices[0].length > PAGE_TOKENS else len(choices)
        ticket.followers = range(leaders, len(choices))
        self._unplaced[choices[0]] = ticket
        self._add(ticket, range(leaders))
        self._fair.release()

    def advance(self, ticket: Ticket, choice: TokenSequence) -> None:
        self.forget(ticket)
        if ticket.followers and choice is ticket.choices[0]:
            followers, ticket.followers = ticket.followers, range(0)
            self._add(ticket, followers)
        if choice.ended:
            self._unplaced.pop(choice, None)
            self._fair.remove(choice)
        else:
            self._fair.begin(choice, choice.cached_tokens)

    def forget(self, ticket: Ticket) -> None:
        if ticket in (tickets := self._waiting.get(ticket.call.sharer, {})):
            del tickets[ticket]
            self._waiting_total -= 1
            if not tickets:
                del self._waiting[ticket.call.sharer]

    def _is_full(self) -> bool:
        """Requests that are about to begin in a free slot do not count against the bound."""
        idle = sum(link.occupancy.idle_slots for link in self._pool.links)
        return self._waiting_total >= self._max_waiting + idle

    def _overloaded(self) -> OverloadedError:
        """The retry delay is the longest wait so far, in which the queue should turn over."""
        oldest = min(next(iter(tickets)).usage.arrival for tickets in self._waiting.values())
        seconds = min(max(time.monotonic() - oldest, _LEAST_RETRY_SECONDS), _MOST_RETRY_SECONDS)
        return OverloadedError(
            f"too many requests are waiting for {self._pool.name}; try again in {seconds:.1f} s",
            seconds,
        )

    def _add(self, ticket: Ticket, indexes: range) -> None:
        call, near = ticket.call, self._fair.link_of(ticket.choices[0]) if indexes.start else None
        for index in indexes:
            if not (choice := ticket.choices[index]).ended:
                self._fair.add(choice, call.sharer, call.policy, (ticket.number, index), near)

    def _placed(self, sequence: TokenSequence) -> None:
        if ticket := self._unplaced.pop(sequence, None):
            ticket.usage.placed_at = now = time.monotonic()
            self._pool.metrics.queue_time.observe(now - ticket.usage.arrival)


def _greed(tickets: dict[Ticket, None]) -> tuple[bool, int]:
    """A full queue drops from the caller for which this is highest."""
    return next(reversed(tickets)).call.policy.priority == "batch", len(tickets)
