"""Keeps count of what each caller has had of a model, and says whose turn it is.

This is start-time fair queueing in tokens. A caller's `service` is the tokens computed for it,
divided by its weight, and the waiting caller with the least goes next.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from ggufleet.rpc.policy import Policy
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.sequence import TokenSequence

BURST_TOKENS = 4096
"""The most credit that a caller can save up by using less than its share."""

_ORDER = attrgetter("order")


@dataclass(eq=False, slots=True)
class Entry:
    """A sequence in a FairQueue, from its arrival to its end."""

    sequence: TokenSequence
    account: "Account"
    order: tuple[int, int]
    """A caller's own sequences go in this order, to which a preempted one returns."""
    near: Link | None
    """The worker that is known to have the sequence's prompt in its cache."""
    charged: int = 0
    """How many of its tokens are in its account's service."""
    begun: bool = False


@dataclass(eq=False, slots=True)
class Account:
    caller: str
    policy: Policy
    service: float = float("-inf")
    entries: int = 0
    queued: list[Entry] = field(default_factory=list)
    running: dict[Entry, None] = field(default_factory=dict)
    """The entries that have been handed to the pool, oldest first."""
    running_tokens: int = 0

    @property
    def batch(self) -> bool:
        return self.policy.priority == "batch"

    @property
    def ready(self) -> bool:
        """Whether it has a sequence queued that its concurrency limit lets run."""
        limit = self.policy.concurrency
        return bool(self.queued) and (limit is None or len(self.running) < limit)

    def enqueue(self, entry: Entry) -> None:
        insort(self.queued, entry, key=_ORDER)

    def dequeue(self, entry: Entry) -> None:
        """Does nothing for an entry that is not queued."""
        index = bisect_left(self.queued, entry.order, key=_ORDER)
        if self.queued[index : index + 1] == [entry]:
            del self.queued[index]

    def run(self, entry: Entry) -> None:
        self.running[entry] = None
        self.running_tokens += entry.charged
        self.charge(entry)

    def charge(self, entry: Entry) -> None:
        """Count the tokens that a running entry has gained. None is counted twice."""
        gained, entry.charged = entry.sequence.length - entry.charged, entry.sequence.length
        self.running_tokens += gained
        self.service += gained / self.policy.weight

    def refund(self, tokens: int) -> None:
        self.service -= tokens / self.policy.weight

    def stop(self, entry: Entry) -> None:
        self.charge(entry)
        del self.running[entry]
        self.running_tokens -= entry.charged
        if not (entry.begun or entry.sequence.ended):
            self.refund(entry.charged)
            entry.charged = 0


class Shares:
    """The accounts of the callers that have a sequence queued or running."""

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self._clocks = {False: 0.0, True: 0.0}
        """The highest service at which a turn was given, for interactive and for batch callers."""

    def open(self, caller: str, policy: Policy) -> Account:
        """Count one more entry for `caller`. Its newest policy holds for all of them."""
        if (account := self.accounts.get(caller)) is None:
            account = self.accounts[caller] = Account(caller, policy)
            if len(self.accounts) == 1:  # Credit is earned only while others use the fleet.
                account.service = self._clocks[account.batch]
        if policy.priority != account.policy.priority:  # The two clocks are unrelated.
            account.service = float("-inf")
        account.policy = policy
        account.entries += 1
        self._limit_credit(account)
        return account

    def close(self, account: Account) -> None:
        account.entries -= 1
        if not account.entries:
            del self.accounts[account.caller]

    def in_turn(self) -> list[Account]:
        """The accounts that could run a sequence, with the most deserving first."""
        ready = [each for each in self.accounts.values() if each.ready]
        for account in ready:
            self._limit_credit(account)
        return sorted(ready, key=lambda each: (each.batch, each.service, len(each.running)))

    def has_credit(self, account: Account) -> bool:
        """Whether it has had less than the callers that keep the fleet busy."""
        return account.service < self._clocks[account.batch]

    def take_turn(self, account: Account) -> Entry:
        self._clocks[account.batch] = max(self._clocks[account.batch], account.service)
        entry = account.queued.pop(0)
        account.run(entry)
        return entry

    def charge_progress(self) -> None:
        """Running sequences are charged in rounds, so that a token costs nothing here."""
        for account in self.accounts.values():
            for entry in account.running:
                account.charge(entry)

    def _limit_credit(self, account: Account) -> None:
        account.service = max(account.service, self._clocks[account.batch] - BURST_TOKENS)


class Claim:
    """Says who must give up room on full workers to the next sequence of `account`.

    Batch work yields to all interactive work. Within a priority, a caller yields only if it holds
    twice what the claimant would, so that two busy callers do not preempt each other by turns. It
    keeps at least one sequence, and so always advances.
    """

    def __init__(self, account: Account, links: Iterable[Link]) -> None:
        rooms = [link.occupancy for link in links]
        self._slots = sum(room.capacity for room in rooms)
        self._kv_tokens = sum(room.kv_tokens for room in rooms)
        self._account = account
        self._wanted = self._holding(account, 1, account.queued[0].sequence.length)

    def outranks(self, other: Account) -> bool:
        if other.batch != self._account.batch:
            return other.batch
        return len(other.running) > 1 and self._holding(other) >= 2 * self._wanted

    def greed(self, other: Account) -> tuple[bool, float]:
        """The account for which this is highest yields first."""
        return other.batch, self._holding(other)

    def _holding(self, account: Account, sequences: int = 0, tokens: int = 0) -> float:
        """Its share of the slots or of the KV cache, whichever is larger, for its weight."""
        slots = (len(account.running) + sequences) / self._slots
        cache = (account.running_tokens + tokens) / self._kv_tokens
        return max(slots, cache) / account.policy.weight
