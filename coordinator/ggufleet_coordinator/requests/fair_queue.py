"""Shares one pool's workers between callers.

A worker is given what it can run at once, and a little more to keep it busy. The rest waits here,
where callers take turns (shares.py). A sequence can also be preempted: taken off its worker, and
started again later from its committed tokens. As in a failover, that changes no token.

This and shares.py must see every caller's work, and so they know only of token ids.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from ggufleet.rpc.policy import Policy
from ggufleet_coordinator.requests.shares import Account, Claim, Entry, Shares
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.pools import Pool
from ggufleet_coordinator.workers.sequence import TokenSequence

_SPARE_SHARE = 8
_LEAST_SPARE = 2
"""A worker with no free slot may hold an eighth of its capacity in sequences that have yet to
begin. One with a full KV cache holds only the least."""

_CONTENDED_SECONDS = 5.0
"""For this long after a preemption spares are kept to the least, as the next takes them back."""

_MAX_STARTING_BIASES = 2**17
"""A worker checks new sequences between two steps, and this many biases take it about 0.1 s."""

_ROUND_SECONDS = 0.1
"""How soon the queue learns of a heartbeat, a stalled reader or the tokens that were generated."""


class FairQueue:
    """`on_placed` is called each time that a sequence is handed to the pool."""

    def __init__(self, pool: Pool, on_placed: Callable[[TokenSequence], None]) -> None:
        self._pool = pool
        self._on_placed = on_placed
        self._shares = Shares()
        self._entries: dict[TokenSequence, Entry] = {}
        self._contended_until = 0.0
        self._loop = asyncio.get_running_loop()
        self._release_due: asyncio.Handle | None = None
        self._round_due: asyncio.Handle | None = None

    @property
    def queued(self) -> int:
        """How many sequences wait here for room on a worker."""
        return sum(len(account.queued) for account in self._shares.accounts.values())

    def add(
        self,
        sequence: TokenSequence,
        caller: str,
        policy: Policy,
        order: tuple[int, int],
        near: Link | None = None,
    ) -> None:
        """Queue a sequence for the next `release`. See Entry for `order` and `near`."""
        if not self._entries:
            self._pool.on_join, self._pool.admitted = self._spread, self._entries
            self._round_due = self._loop.call_later(_ROUND_SECONDS, self._round)
        account = self._shares.open(caller, policy)
        entry = self._entries[sequence] = Entry(sequence, account, order, near)
        account.enqueue(entry)

    def begin(self, sequence: TokenSequence, cached_tokens: int) -> None:
        """Note a sequence's first token. What the prefix cache held of its prompt is free."""
        entry = self._entries[sequence]
        entry.begun = True
        entry.account.refund(cached_tokens)
        self.release_soon()

    def remove(self, sequence: TokenSequence) -> None:
        """Forget a sequence that has ended, if it was ever added."""
        if not (entry := self._entries.pop(sequence, None)):
            return
        account = entry.account
        if entry in account.running:
            account.stop(entry)
        else:
            account.dequeue(entry)
        self._shares.close(account)
        if self._entries:
            self.release_soon()
        elif self._round_due:
            self._round_due.cancel()
            self._pool.on_join = None

    def link_of(self, sequence: TokenSequence) -> Link | None:
        return next((link for link in self._pool.links if sequence in link.occupancy), None)

    def release_soon(self) -> None:
        """Use this in place of `release` while a Link may be in the middle of its step."""
        if not self._release_due:
            self._release_due = self._loop.call_soon(self.release)

    def release(self) -> None:
        """Hand the pool as much as its workers have room for."""
        if self._release_due:
            self._release_due.cancel()
            self._release_due = None
        while (accounts := self._shares.in_turn()) and self._place_next(accounts):
            pass

    def _place_next(self, accounts: Sequence[Account]) -> bool:
        first = accounts[0]
        sequence = first.queued[0].sequence
        links = self._links_for(sequence)
        if not links:  # There is nothing to share, and the pool limits the wait for a worker.
            return self._place(first, links)
        links = [link for link in links if link.occupancy.starting_biases < _MAX_STARTING_BIASES]
        if roomy := [link for link in links if link.occupancy.fits(sequence)]:
            return self._place(first, roomy)
        if links and sequence.has_reply and self._has_room_elsewhere(sequence):
            # It keeps to its arithmetic, and waits on its worker so that others can use that room.
            return self._place(first, links)
        if len(self._shares.accounts) > 1:
            for account in accounts:
                entitled = account is first or self._shares.has_credit(account)
                if entitled and account.batch == first.batch and (link := self._make_room(account)):
                    return self._place(account, [link])
        spare = [link for link in links if self._takes_spare(link, sequence)]
        return bool(spare) and self._place(first, spare)

    def _links_for(self, sequence: TokenSequence) -> list[Link]:
        links = [link for link in self._pool.hosts(sequence) if link in self._pool.links]
        return [link for link in links if not link.isolating] or links

    def _has_room_elsewhere(self, sequence: TokenSequence) -> bool:
        """Whether a worker that may not take `sequence` has room for one like it."""
        hosts = self._pool.hosts(sequence)
        return any(link.occupancy.fits(sequence) for link in self._pool.links if link not in hosts)

    def _takes_spare(self, link: Link, sequence: TokenSequence) -> bool:
        room, spare = link.occupancy, _LEAST_SPARE
        if room.has_cache_for(sequence) and time.monotonic() > self._contended_until:
            spare = max(room.capacity // _SPARE_SHARE, spare)
        return len(room.starting) < spare

    def _place(self, account: Account, links: Sequence[Link]) -> bool:
        # A light caller's prompt is computed ahead of those that the worker already has.
        light = len(self._shares.accounts) > 1 and self._shares.has_credit(account)
        entry = self._shares.take_turn(account)
        entry.sequence.start.priority = -1 if account.batch else int(light)
        near, entry.near = entry.near, None
        self._on_placed(entry.sequence)
        self._pool.place(entry.sequence, [near] if near and near in links else links)
        return True

    def _make_room(self, account: Account) -> Link | None:
        """Preempt on one worker for the account's next sequence. None if nobody need yield."""
        sequence = account.queued[0].sequence
        links = [link for link in self._links_for(sequence) if not link.isolating]
        if not links:
            return None
        claim = Claim(account, links)
        rivals = filter(claim.outranks, self._shares.accounts.values())
        for rival in sorted(rivals, key=claim.greed, reverse=True):
            for entry in reversed(rival.running):
                link = self.link_of(entry.sequence)
                if link and link in links:
                    self._clear(link, sequence, claim)
                    return link
        return None

    def _clear(self, link: Link, sequence: TokenSequence, claim: Claim) -> None:
        """Preempt until `sequence` fits: batch work first, and otherwise the newest first."""
        self._contended_until = time.monotonic() + _CONTENDED_SECONDS
        entries = filter(None, map(self._entries.get, link.occupancy.newest_first()))
        for entry in sorted(entries, key=lambda each: not each.account.batch):
            if link.occupancy.fits(sequence):
                return
            if claim.outranks(entry.account) and self._preempt(link, entry, "share"):
                entry.account.enqueue(entry)

    def _preempt(self, link: Link, entry: Entry, reason: str) -> bool:
        running = entry.sequence not in link.occupancy.starting
        if withdrawn := self._pool.withdraw(link, entry.sequence):
            entry.account.stop(entry)
            if running:
                self._pool.metrics.preemptions[reason].inc()
        return withdrawn

    def _round(self) -> None:
        self._round_due = self._loop.call_later(_ROUND_SECONDS, self._round)
        if len(self._shares.accounts) > 1:
            self._shares.charge_progress()
        queued = self.queued
        for link in self._pool.links:
            if queued or link.occupancy.crowded:
                self._park_stalled(link)
        self.release()

    def _park_stalled(self, link: Link) -> None:
        """Take off a worker the sequences whose readers are behind, until they read again."""
        for sequence in [each for each in link.occupancy.newest_first() if each.paused]:
            if (entry := self._entries.get(sequence)) and self._preempt(link, entry, "stalled"):
                sequence.on_change = partial(self._unpark, entry)

    def _unpark(self, entry: Entry) -> None:
        sequence = entry.sequence
        if not (sequence.paused or sequence.ended):
            sequence.on_change = None
            entry.account.enqueue(entry)
            self.release_soon()

    def _spread(self, joined: Link) -> None:
        """Take back the sequences that have yet to begin, and deal them out again.

        The pool has just given `joined` its whole backlog, none of which has been sent. The other
        workers keep their oldest, which they may be computing.
        """
        for link in self._pool.links:
            kept = 0 if link is joined else _LEAST_SPARE
            # A Link searches from its newest sequence, so oldest first would take quadratic time.
            for sequence in reversed(list(link.occupancy.starting)[kept:]):
                if (entry := self._entries.get(sequence)) and self._preempt(link, entry, "share"):
                    entry.account.enqueue(entry)
        self.release()
