"""Holds the events for one coordinator, and joins several steps into one when it asks for that.

An event costs both sides about as much as a hundred tokens do. A coordinator with many busy workers
therefore asks each for fewer, larger ones.
"""

import threading
import time
from queue import SimpleQueue

from ggufleet.proposals import join_proposals
from ggufleet.v1.worker_pb2 import AttachRequest, AttachResponse
from ggufleet_worker.engine.queues import get_within

_MOST_SECONDS = 0.1
_MASKED_SHARE = 1 / 3
"""A sequence under a grammar may be waiting for its mask, so its steps are held for less."""


class Outbox:
    """Any thread may `put`, and one thread calls `take`. None ends the stream."""

    def __init__(self) -> None:
        self._events = SimpleQueue[AttachResponse | None]()
        self._urgent = threading.Event()
        self._gather_seconds, self._gather_tokens = 0.0, 0
        self._held_tokens = 0.0
        """About how many tokens of each sequence are waiting."""
        self._held_until = 0.0

    def follow(self, request: AttachRequest) -> None:
        """Gather as the coordinator's latest commands ask."""
        self._gather_tokens = request.gather_tokens
        self._gather_seconds = min(_MOST_SECONDS, max(0.0, request.gather_seconds))

    def put(self, event: AttachResponse | None) -> None:
        self._events.put(event)
        if not self._gather_seconds:
            return
        if event and (ids := event.proposals.ids[:]) and not event.proposals.cached_tokens:
            self._held_tokens += len(ids) / len(set(ids))
            if self._held_tokens < self._gather_tokens:
                return
        self._urgent.set()

    def take(self, timeout: float) -> list[AttachResponse | None]:
        """Returns what is to be sent now, or raises queue.Empty after `timeout` seconds."""
        if not self._gather_seconds:
            return [get_within(self._events, timeout)]
        self._urgent.wait(max(self._held_until - time.monotonic(), 0))
        first = get_within(self._events, timeout)
        self._urgent.clear()
        self._held_tokens = 0
        waiting = [first, *(self._events.get() for _ in range(self._events.qsize()))]
        events = join_proposals(filter(None, waiting))
        share = _MASKED_SHARE if any(each.proposals.totals for each in events) else 1
        self._held_until = time.monotonic() + self._gather_seconds * share
        return [*events] if all(waiting) else [*events, None]
