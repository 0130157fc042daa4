"""The sequences on one attached worker: its proposals come in, and commands go out."""

import asyncio
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ggufleet.errors import RequestError
from ggufleet.rpc.status import ServerError
from ggufleet.sampling import SHORTLIST
from ggufleet.v1 import worker_pb2 as wire
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.workers.cursor import (
    COMMIT_SECONDS,
    Cursor,
    ProtocolError,
    Terms,
    draw_rows,
    group_rows,
)
from ggufleet_coordinator.workers.occupancy import Occupancy
from ggufleet_coordinator.workers.sequence import TokenSequence

_START_TOKENS_PER_MESSAGE = 2**20
"""Starts are split: a lost worker's sequences restart at once, and could pass the size limit."""

_GATHER_SECONDS_PER_WORKER = 0.002
_MOST_GATHER_SECONDS = 0.04
"""Each other busy worker adds to the time between a worker's events, which keeps those of the whole
fleet near 500 a second. A worker that is busy alone sends every step at once."""

_RELEASE_SECONDS = 0.001
"""A release waits this long, so that the reply's last piece leaves first. Where steps are
gathered it waits for the next commits instead."""


@dataclass(slots=True, eq=False)
class Seat:
    """What this link keeps about a sequence for as long as the sequence is on its worker."""

    id: int
    sequence: TokenSequence
    cursor: Cursor
    exclusive_until: int
    """The length at which a crash suspect is cleared, or 0 for any other sequence."""
    vacated: bool = False
    withdrawn: bool = False
    """Whether it was vacated by a preemption, so that its sequence goes on elsewhere."""


class Link:
    """The protocol with one worker, without the I/O.

    A Connection passes each event to `handle_event`, and sends what `next_commands` returns.
    """

    def __init__(
        self,
        address: str,
        hello: wire.Hello,
        status: wire.Status,
        run_ahead: int,
        metrics: ModelMetrics,
    ) -> None:
        self.address = address
        self.instance = hello.instance
        self.device = hello.device
        self.version = hello.version
        self.arithmetic = hello.arithmetic or hello.device
        self.capabilities = frozenset(hello.capabilities)
        self.context = hello.context_length
        self.capacity = max(hello.max_sequences, 1)
        self.status = status
        """The last heartbeat."""
        self.occupancy = Occupancy(self.capacity, status)
        self.on_leave: Callable[[Link, TokenSequence, bool], None] = lambda *_: None
        """Is called when a sequence ends or must restart, with True for a cleared suspect."""
        self.count_busy_workers: Callable[[], int] = lambda: 1
        """Returns how many workers have sequences of this coordinator, of any model."""
        self._others = status.running + status.waiting
        """How many sequences other coordinators had on the worker at the last heartbeat."""
        self._run_ahead = run_ahead
        # Each message takes time from the worker's engine, so commits are batched. Three
        # quarters of the run-ahead are left to cover the time that a batch takes to arrive.
        # A worker with little room is a hybrid, whose steps are slow enough for half to do.
        self._commit_after = max(min(run_ahead // 4, (hello.max_run_ahead or run_ahead) // 2), 1)
        room = min(run_ahead, hello.max_run_ahead or run_ahead)
        self._gather_tokens = room * 3 // 8 if room >= 8 else 0
        self._gather_seconds = 0.0
        """How long the worker was last told that it may hold its steps."""
        self._metrics = metrics
        self._ids = itertools.count(1)
        self._seats: dict[int, Seat] = {}
        self._unstarted: dict[int, Seat] = {}
        self._unsettled: dict[int, Seat] = {}
        """The seats that owe the worker a commit, a rewind, a mask or a release."""
        self._suspects: dict[int, Seat] = {}
        self._exclusive_run: Seat | None = None
        """The crash suspect that the worker has been told to run."""
        self._ready_to_proceed: Seat | None = None
        """The crash suspect for which the worker has gone idle, until it is told to proceed."""
        self._vacated = 0
        """How many seats were given up since the last heartbeat."""
        self._commands_due = asyncio.Event()
        self._commit_timer: asyncio.TimerHandle | None = None

    @property
    def load(self) -> float:
        """This coordinator's sequences on the worker, as a share of those it runs at once."""
        return len(self._seats) / self.capacity

    @property
    def shared_load(self) -> float:
        """`load`, plus other coordinators' sequences as of the last heartbeat."""
        return (len(self._seats) + self._others) / self.capacity

    @property
    def isolating(self) -> bool:
        """Whether ordinary sequences must wait here for exclusive ones."""
        return bool(self._suspects) or self.status.exclusive

    def start(self, sequence: TokenSequence, *, exclusive: bool = False) -> None:
        """Have the worker continue `sequence` from the tokens that it has.

        An `exclusive` run lasts until the sequence is past all that a lost worker can have guessed.
        """
        sequence.max_length = sequence.start.max_length = min(sequence.wanted_length, self.context)
        sequence.arithmetic = self.arithmetic
        exclusive_until = sequence.length + self._run_ahead + 1 if exclusive else 0
        able = wire.CAPABILITY_GRAMMAR_RUN_AHEAD in self.capabilities and self._run_ahead > 0
        drafts = wire.CAPABILITY_GRAMMAR_DRAFTS in self.capabilities
        terms = Terms(
            self._new_id(sequence), self._commit_after, able and not exclusive, exclusive, drafts
        )
        seat = Seat(terms.id, sequence, self._new_cursor(sequence, terms), exclusive_until)
        if exclusive:
            self._suspects[seat.id] = seat
        self._seats[seat.id] = self._unstarted[seat.id] = seat
        self.occupancy.add(sequence)
        sequence.on_change = partial(self._changed, seat)
        self._commands_due.set()

    def withdraw(self, sequence: TokenSequence) -> bool:
        """Free a sequence that has not ended. False for a crash suspect, which stays."""
        seat = next(each for each in reversed(self._seats.values()) if each.sequence is sequence)
        if not seat.exclusive_until:
            seat.withdrawn = True
            self._vacate(seat)
        return seat.withdrawn

    def abandon(self) -> tuple[list[TokenSequence], list[TokenSequence], TokenSequence | None]:
        """Returns a lost worker's sequences: all, those in its batch, and any that ran alone."""
        held = [seat.sequence for seat in self._seats.values()]
        if self._exclusive_run:
            return held, [], self._exclusive_run.sequence
        if self.status.exclusive:
            return held, [], None
        started = self._seats.keys() - self._unstarted.keys() - self._suspects.keys()
        return held, [self._seats[id].sequence for id in started], None

    def handle_event(self, event: wire.AttachResponse) -> None:
        if event.HasField("proposals"):
            self._take(event.proposals)
        elif event.HasField("scores") and (seat := self._seats.get(event.scores.id)):
            if event.scores.position not in seat.sequence.prompt_logprobs_due[:1]:
                raise ProtocolError(f"it scored position {event.scores.position} out of order")
            seat.sequence.accept_prompt_logprobs(event.scores)
        elif event.HasField("failure") and (seat := self._seats.get(event.failure.id)):
            if event.failure.lapsed:
                self._vacate(seat)
            else:
                kind = RequestError if event.failure.invalid else ServerError
                seat.sequence.fail(kind(event.failure.message))
        elif event.HasField("status"):
            self.status = status = event.status
            self.occupancy.report(status)
            # A sequence that was just released may still be among those that it counts.
            own = len(self._seats) + self._vacated
            self._others, self._vacated = max(status.running + status.waiting - own, 0), 0
        elif event.HasField("turn") and (seat := self._suspects.get(event.turn.id)):
            self._ready_to_proceed = seat
            self._commands_due.set()

    async def next_commands(self) -> wire.AttachRequest:
        """Everything that the worker has yet to be told, once any of it is urgent."""
        while True:
            await self._commands_due.wait()
            self._commands_due.clear()
            if self._commit_timer:
                self._commit_timer.cancel()
                self._commit_timer = None
            commands = wire.AttachRequest()
            self._add_starts(commands)
            unsettled, self._unsettled = self._unsettled, {}
            for seat in unsettled.values():
                self._settle(seat, commands)
            suspect, self._ready_to_proceed = self._ready_to_proceed, None
            if suspect and not suspect.vacated:
                self._exclusive_run = suspect
                commands.proceeds.append(suspect.id)
            if commands.ListFields():
                if self._gather_tokens:
                    seconds = max(self.count_busy_workers() - 1, 0) * _GATHER_SECONDS_PER_WORKER
                    self._gather_seconds = min(seconds, _MOST_GATHER_SECONDS)
                    commands.gather_seconds = self._gather_seconds
                    commands.gather_tokens = self._gather_tokens
                return commands

    def _new_id(self, sequence: TokenSequence) -> int:
        return next(self._ids)

    def _new_cursor(self, sequence: TokenSequence, terms: Terms) -> Cursor:
        return Cursor(sequence, terms, self._metrics)

    def _take(self, proposals: wire.Proposals) -> None:
        """A sequence may have several rows, in order."""
        count = len(proposals.ids)
        lengths = {
            len(proposals.epochs),
            len(proposals.positions),
            len(proposals.records) / SHORTLIST.itemsize,
            len(proposals.totals) or count,
            len(proposals.mask_digests) or count,
        }
        if lengths != {count}:
            raise ProtocolError("its proposals are malformed; is it of another release?")
        for draft in proposals.drafts:
            if seat := self._seats.get(draft.id):
                self._count(seat.sequence, draft)
        if starting := self.occupancy.starting:
            for seat in map(self._seats.get, sorted(set(proposals.ids[:]))):
                if seat and seat.sequence in starting:
                    self.occupancy.begin(seat.sequence)
                    seat.sequence.begin(proposals.cached_tokens.get(seat.id, 0))
        self._deliver(proposals)

    def _count(self, sequence: TokenSequence, draft: wire.CheckedDraft) -> None:
        position, drafted, accepted = draft.position, draft.drafted, draft.accepted
        within = len(sequence.prompt) <= position <= sequence.max_length - drafted
        if not (within and 0 <= accepted <= drafted):
            raise ProtocolError(f"it counted drafts for position {position} that cannot be")
        sequence.count_drafts(position, drafted, accepted)

    def _deliver(self, proposals: wire.Proposals) -> None:
        """Draw a token for every row, and give each sequence its own."""
        seats = list(map(self._seats.get, proposals.ids[:]))
        rows = draw_rows(
            [seat.cursor if seat else None for seat in seats],
            proposals.epochs[:],
            proposals.positions[:],
            np.frombuffer(proposals.records, SHORTLIST),
            proposals.totals[:] or [math.inf] * len(seats),
            proposals.mask_digests[:] or [0] * len(seats),
            dict(proposals.alternatives),
        )
        accepted = 0
        for seat, run in group_rows(seats).items():
            if seat is None or seat.vacated:
                continue
            length = seat.sequence.length
            if seat.cursor.take(run, rows):
                self._commands_due.set()
            accepted += seat.sequence.length - length
            self._unsettled[seat.id] = seat
            if seat.exclusive_until and not seat.vacated:
                self._clear_if_past(seat)
        self._metrics.generation_tokens.inc(accepted)
        if not self._commit_timer:
            loop = asyncio.get_running_loop()
            self._commit_timer = loop.call_later(COMMIT_SECONDS, self._commands_due.set)

    def _changed(self, seat: Seat) -> None:
        if seat.sequence.ended:
            self._vacate(seat)
            return
        self._commands_due.set()
        if seat.id not in self._unstarted:
            self._unsettled[seat.id] = seat

    def _clear_if_past(self, suspect: Seat) -> None:
        if suspect.sequence.length >= suspect.exclusive_until:
            self._vacate(suspect, cleared=True)

    def _vacate(self, seat: Seat, *, cleared: bool = False) -> None:
        seat.vacated = True
        del self._seats[seat.id]
        self.occupancy.remove(seat.sequence)
        self._suspects.pop(seat.id, None)
        if seat is self._exclusive_run:
            self._exclusive_run = None
        if not self._unstarted.pop(seat.id, None):
            self._vacated += 1
            self._unsettled[seat.id] = seat
            seconds = max(_RELEASE_SECONDS, self._gather_seconds)
            asyncio.get_running_loop().call_later(seconds, self._commands_due.set)
            if not seat.withdrawn:
                self.on_leave(self, seat.sequence, cleared)

    def _add_starts(self, commands: wire.AttachRequest) -> None:
        room = _START_TOKENS_PER_MESSAGE
        for seat in [each for each in self._unstarted.values() if each.cursor.ready]:
            if room <= 0:
                self._commands_due.set()
                break
            sequence = self._unstarted.pop(seat.id).sequence
            room -= sequence.length + sequence.start.ByteSize()
            start = commands.starts.add()
            start.CopyFrom(sequence.start)
            start.id, start.run_ahead = seat.id, self._run_ahead
            start.exclusive = seat.id in self._suspects
            if wire.CAPABILITY_BRANCH_POINTS not in self.capabilities:
                start.ClearField("branch_points")
            start.tokens.extend(sequence.prompt)
            start.tokens.extend(sequence.reply)
            start.reply_length = len(sequence.reply)
            start.score_from = due.start if (due := sequence.prompt_logprobs_due) else 0
            seat.cursor.settle(commands)

    def _settle(self, seat: Seat, commands: wire.AttachRequest) -> None:
        # A sequence that has moved may have another worker's tokens, so none is committed here.
        if not (seat.withdrawn or (seat.vacated and seat.exclusive_until)):
            seat.cursor.settle(commands)
        if seat.vacated:
            commands.releases.append(seat.id)
