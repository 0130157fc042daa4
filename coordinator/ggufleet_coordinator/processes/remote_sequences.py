"""A front end's sequences, whose workers it reaches through the dispatcher."""

import asyncio
import itertools
import time
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ggufleet.errors import GgufleetError
from ggufleet.v1.worker_pb2 import AttachRequest, Scores
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.processes.protocol import ROW, DispatcherApi, NewSequence
from ggufleet_coordinator.requests.usage import Usage
from ggufleet_coordinator.workers.cursor import (
    COMMIT_SECONDS,
    Cursor,
    ProtocolError,
    Terms,
    draw_rows,
    group_rows,
)
from ggufleet_coordinator.workers.sequence import TokenSequence


@dataclass(slots=True, eq=False)
class _Entry:
    key: int
    sequence: TokenSequence
    metrics: ModelMetrics
    usage: Usage | None
    reported: int
    """How many of its reply's tokens the dispatcher has."""
    paused: bool = False
    """What the dispatcher was last told."""
    seat_id: int = 0
    cursor: Cursor | None = None


class RemoteSequences:
    """Does for its sequences what a Link would. It is that part of FrontEndApi."""

    def __init__(self, dispatcher: DispatcherApi) -> None:
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()
        self._keys = itertools.count()
        self._entries: dict[int, _Entry] = {}
        self._seats: dict[int, _Entry] = {}
        self._rows = bytearray()
        """The ROWs that have come in this turn of the loop, from any workers. They share a draw."""
        self._alternatives: dict[int, bytes] = {}
        self._unreported: dict[_Entry, None] = {}
        self._urgent: dict[_Entry, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(
        self, sequence: TokenSequence, metrics: ModelMetrics, usage: Usage | None
    ) -> NewSequence:
        """Follow a sequence until it ends. Send the dispatcher what this returns."""
        key = next(self._keys)
        entry = self._entries[key] = _Entry(key, sequence, metrics, usage, len(sequence.reply))
        sequence.on_change = partial(self._report_soon, entry)
        start = sequence.start.SerializeToString()
        return NewSequence(key, start, sequence.reply, sequence.prompt_logprobs_due)

    def is_seated(self, sequence: TokenSequence) -> bool:
        return any(entry.sequence is sequence for entry in self._seats.values())

    def seat(self, key: int, terms: Terms, max_length: int, moved: bool) -> None:
        if not (entry := self._find(key)):
            return
        if entry.usage and entry.usage.placed_at is None:
            entry.usage.placed_at = time.monotonic()
        entry.sequence.max_length = max_length
        entry.seat_id, entry.cursor = terms.id, Cursor(entry.sequence, terms, entry.metrics)
        self._seats[terms.id] = entry
        if moved:
            self._report([entry])
            self._dispatcher.caught_up(terms.id)

    def unseat(self, key: int) -> None:
        self._draw()
        if entry := self._find(key):
            self._vacate(entry)
            entry.sequence.lose_worker()
            entry.sequence.on_change = partial(self._report_soon, entry)

    def begin(self, key: int, cached_tokens: int) -> None:
        if entry := self._find(key):
            entry.sequence.begin(cached_tokens)

    def count_drafts(self, key: int, position: int, drafted: int, accepted: int) -> None:
        if entry := self._find(key):
            entry.sequence.count_drafts(position, drafted, accepted)

    def propose(self, rows: bytes, alternatives: dict[int, bytes]) -> None:
        if not (earlier := len(self._rows) // ROW.itemsize):
            self._loop.call_soon(self._draw)
        self._rows += rows
        for row, packed in alternatives.items():
            self._alternatives[earlier + row] = packed

    def scores(self, key: int, scores: Scores) -> None:
        if entry := self._find(key):
            entry.sequence.accept_prompt_logprobs(scores)

    def fail(self, key: int, error: GgufleetError) -> None:
        self._draw()
        if entry := self._find(key):
            entry.sequence.fail(error)

    def _draw(self) -> None:
        """Call this before a sequence leaves its worker, so that it gets all that came first."""
        if not self._rows:
            return
        table, alternatives = np.frombuffer(self._rows, ROW), self._alternatives
        self._rows, self._alternatives = bytearray(), {}
        entries = list(map(self._seats.get, table["id"].tolist()))
        rows = draw_rows(
            [entry.cursor if entry else None for entry in entries],
            table["epoch"].tolist(),
            table["position"].tolist(),
            table["shortlist"],
            table["total"].tolist(),
            table["mask_digest"].tolist(),
            alternatives,
        )
        accepted = defaultdict[ModelMetrics, int](int)
        for entry, run in group_rows(entries).items():
            if not (entry and entry.cursor):
                continue
            length = entry.sequence.length
            try:
                urgent = entry.cursor.take(run, rows)
            except ProtocolError as error:
                entry.cursor, urgent = None, True
                self._dispatcher.fault(entry.seat_id, str(error))
            accepted[entry.metrics] += entry.sequence.length - length
            (self._urgent if urgent else self._unreported)[entry] = None
        for metrics, count in accepted.items():
            metrics.generation_tokens.inc(count)
        self._report_urgent()
        if self._unreported and not self._timer:
            self._timer = self._loop.call_later(COMMIT_SECONDS, self._report_rest)

    def _find(self, key: int) -> _Entry | None:
        """The dispatcher may speak of a sequence whose end it has yet to hear of."""
        entry = self._entries.get(key)
        return entry if entry and not entry.sequence.ended else None

    def _vacate(self, entry: _Entry) -> None:
        self._seats.pop(entry.seat_id, None)
        entry.cursor = None

    def _report_soon(self, entry: _Entry) -> None:
        if not self._urgent:
            self._loop.call_soon(self._report_urgent)
        self._urgent[entry] = None

    def _report_urgent(self) -> None:
        entries, self._urgent = self._urgent, {}
        if entries:
            self._report(list(entries))

    def _report_rest(self) -> None:
        self._timer = None
        if self._unreported:
            self._report(list(self._unreported))

    def _report(self, entries: Sequence[_Entry]) -> None:
        gains, commands, states = [], AttachRequest(), []
        for entry in entries:
            sequence = entry.sequence
            self._unreported.pop(entry, None)
            if tokens := sequence.reply[entry.reported :]:
                gains.append((entry.key, tokens))
                entry.reported += len(tokens)
            if entry.cursor:
                entry.cursor.settle(commands)
            if sequence.ended or sequence.paused != entry.paused:
                entry.paused = sequence.paused
                states.append((entry.key, sequence.paused, sequence.ended))
            if sequence.ended:
                self._entries.pop(entry.key, None)
                self._vacate(entry)
        self._dispatcher.progress(gains, commands.SerializeToString(), states)


def packed(prompt: Sequence[int]) -> "array[int]":
    return prompt if isinstance(prompt, array) else array("i", prompt[:])
