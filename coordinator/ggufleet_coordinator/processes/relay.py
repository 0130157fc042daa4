"""The dispatcher's part in a sequence whose text and Cursor are in a front end.

The dispatcher only sorts the workers' rows by front end, as arrays. Its time goes to each event and
to each commit, so that it can keep up with several front ends.
"""

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ggufleet.errors import GgufleetError
from ggufleet.v1 import worker_pb2 as wire
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.processes.protocol import ROW, FrontEndApi, NewSequence
from ggufleet_coordinator.settings import MAX_PROCESSES
from ggufleet_coordinator.workers.cursor import Cursor, ProtocolError, Terms
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.sequence import TokenSequence

_PACKED_ROW = np.dtype((np.void, ROW.itemsize))
_PACKED_SHORTLIST = np.dtype((np.void, ROW["shortlist"].itemsize))
"""NumPy copies a record field by field, and these in one piece."""

_UNHURRIED_FROM_SECONDS = 0.01
"""Where a worker holds its steps this long, rows may also wait to share a write."""

_COMMIT_SHARE = 0.25
"""Commits wait for other front ends' for this share of the time between a worker's events."""

_seat_numbers = itertools.count(1)


@dataclass(eq=False)
class Owner:
    """A front end, and the sequences that it has with the dispatcher."""

    index: int
    api: FrontEndApi
    unhurried: FrontEndApi
    copies: "dict[int, SequenceCopy]" = field(default_factory=dict)
    cursors: "dict[int, RelayCursor]" = field(default_factory=dict)
    """By the id of its seat, which no other seat has on any worker."""


class SequenceCopy(TokenSequence):
    """Follows a front end's sequence, and passes on what workers say of it."""

    def __init__(self, owner: Owner, prompt: Sequence[int], new: NewSequence) -> None:
        super().__init__(prompt, new.reply, wire.Start.FromString(new.start))
        self.prompt_logprobs_due = new.prompt_logprobs_due
        self.owner, self.key = owner, new.key
        self.begun = False
        self.seat_id = 0
        owner.copies[self.key] = self

    @property
    def has_reply(self) -> bool:
        """The front end may have tokens that it has yet to report."""
        return self.begun or super().has_reply

    def begin(self, cached_tokens: int) -> None:
        self.owner.api.begin(self.key, cached_tokens)
        if not self.begun:
            self.begun = True
            self.cached_tokens = min(cached_tokens, len(self.prompt))
            if self.on_advance:
                self.on_advance()

    def count_drafts(self, position: int, drafted: int, accepted: int) -> None:
        self.owner.unhurried.count_drafts(self.key, position, drafted, accepted)

    def accept_prompt_logprobs(self, scores: wire.Scores) -> None:
        self.prompt_logprobs_due = self.prompt_logprobs_due[len(scores.logprobs) :]
        self.owner.api.scores(self.key, scores)
        if self.length == self.max_length and not self.prompt_logprobs_due:
            self.end()  # It would be refused if it moved now, with nothing left to compute.

    def lose_worker(self) -> None:
        super().lose_worker()
        self.owner.cursors.pop(self.seat_id, None)
        self.owner.api.unseat(self.key)

    def fail(self, error: GgufleetError) -> None:
        if not self.ended:
            self.owner.api.fail(self.key, error)
            self.end()

    def end(self) -> None:
        self.ended = True
        del self.owner.copies[self.key]
        self.owner.cursors.pop(self.seat_id, None)
        for callback in (self.on_advance, self.on_change):
            if callback:
                callback()
        self.on_advance = self.on_change = None


class RelayCursor(Cursor):
    """Keeps what the front end's Cursor has settled, until the worker's next commands."""

    def __init__(self, link: "RelayLink", id: int, *, ready: bool) -> None:
        self.link, self.ready, self._id = link, ready, id
        self.commit = 0
        self.rewind: wire.Rewind | None = None
        self.mask: wire.Mask | None = None
        self.draft: wire.GrammarDraft | None = None

    def settle(self, commands: wire.AttachRequest) -> None:
        if self.rewind:  # It commits all before it, and nothing after it can have been drawn.
            commands.rewinds.append(self.rewind)
        elif self.commit:
            commands.commit_ids.append(self._id)
            commands.commit_lengths.append(self.commit)
        if self.mask:
            commands.masks.append(self.mask)
        if self.draft:
            commands.grammar_drafts.append(self.draft)
        self.commit, self.rewind, self.mask, self.draft = 0, None, None, None


class RelayLink(Link):
    """A Link whose sequences are all SequenceCopies."""

    def __init__(
        self,
        address: str,
        hello: wire.Hello,
        status: wire.Status,
        run_ahead: int,
        metrics: ModelMetrics,
    ) -> None:
        super().__init__(address, hello, status, run_ahead, metrics)
        self.fault: str | None = None
        """What a front end found wrong with the worker's rows. Its next event ends the link."""
        self._owners: dict[int, Owner] = {}
        """By its index, each front end that has had a seat here."""
        self._commits_due: asyncio.TimerHandle | None = None

    def handle_event(self, event: wire.AttachResponse) -> None:
        if self.fault:
            raise ProtocolError(self.fault)
        super().handle_event(event)

    def owe(self, id: int, *, urgent: bool) -> None:
        """Call this when a seat's cursor has something to settle, and its sequence its tokens."""
        if not (seat := self._seats.get(id)) or id in self._unstarted:
            return
        self._unsettled[id] = seat
        if urgent or not self._gather_seconds:
            self._commands_due.set()
        elif not self._commits_due:
            seconds = self._gather_seconds * _COMMIT_SHARE
            self._commits_due = asyncio.get_running_loop().call_later(seconds, self._send_commits)
        if seat.exclusive_until:
            self._clear_if_past(seat)

    def start_caught_up(self, id: int) -> None:
        """Send the Start of a sequence that has moved here, now that its length is known."""
        if not (seat := self._seats.get(id)):
            return
        if seat.sequence.length < seat.sequence.max_length:
            seat.cursor.ready = True
            self._commands_due.set()
        else:  # Its last tokens have filled this worker's context.
            self._vacate(seat)
            self.on_leave(self, seat.sequence, False)

    def _send_commits(self) -> None:
        self._commits_due = None
        self._commands_due.set()

    def _new_id(self, sequence: TokenSequence) -> int:
        """An id tells its front end, so rows are sorted with no look-up."""
        assert isinstance(sequence, SequenceCopy)
        return next(_seat_numbers) * MAX_PROCESSES + sequence.owner.index

    def _new_cursor(self, sequence: TokenSequence, terms: Terms) -> Cursor:
        assert isinstance(sequence, SequenceCopy)
        owner, sequence.seat_id = sequence.owner, terms.id
        self._owners[owner.index] = owner
        owner.api.seat(sequence.key, terms, sequence.max_length, sequence.begun)
        cursor = owner.cursors[terms.id] = RelayCursor(self, terms.id, ready=not sequence.begun)
        return cursor

    def _deliver(self, proposals: wire.Proposals) -> None:
        """Pass each front end its rows. It drops those of a seat that has been given up."""
        hurried = self._gather_seconds < _UNHURRIED_FROM_SECONDS or bool(proposals.totals)
        ids = np.asarray(proposals.ids, np.uint64)
        rows = np.empty(len(ids), ROW)
        rows["id"], rows["epoch"], rows["position"] = ids, proposals.epochs, proposals.positions
        rows["total"] = proposals.totals or math.inf
        rows["mask_digest"] = proposals.mask_digests[:] or 0
        shortlists = np.frombuffer(proposals.records, _PACKED_SHORTLIST)
        rows["shortlist"].view(_PACKED_SHORTLIST)[:] = shortlists
        indexes = (ids % MAX_PROCESSES).astype(np.uint8)
        order = indexes.argsort(kind="stable")
        packed = rows.view(_PACKED_ROW).take(order).tobytes()
        alternatives, end = dict(proposals.alternatives), 0
        for index, count in enumerate(np.bincount(indexes).tolist()):
            start, end = end, end + count
            if not (count and (owner := self._owners.get(index))):
                continue
            top_logprobs = {}
            if alternatives:
                places = enumerate(order[start:end].tolist())
                top_logprobs = {at: alternatives[row] for at, row in places if row in alternatives}
            own = packed[start * ROW.itemsize : end * ROW.itemsize]
            (owner.api if hurried else owner.unhurried).propose(own, top_logprobs)
