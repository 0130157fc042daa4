"""Bounds on what calls may hold of the coordinator itself."""

import asyncio
from collections import Counter
from typing import Protocol
from weakref import WeakValueDictionary

from ggufleet.rpc.status import OverloadedError

_MODEST_SHARE = 16
_RETRY_SECONDS = 1.0


class Holdings(Protocol):
    """What each caller holds of a Bound."""

    def of(self, caller: str) -> int: ...

    def total(self) -> int: ...

    def add(self, caller: str, amount: int) -> None: ...


class LocalHoldings:
    def __init__(self) -> None:
        self._held = Counter[str]()
        self._total = 0

    def of(self, caller: str) -> int:
        return self._held[caller]

    def total(self) -> int:
        return self._total

    def add(self, caller: str, amount: int) -> None:
        self._total += amount
        self._held[caller] += amount
        if not self._held[caller]:
            del self._held[caller]


class Bound:
    """An amount that all callers draw on.

    A flood would keep it used up. So a caller that holds at most a sixteenth of `limit` may go on
    drawing until twice `limit` is held.
    """

    def __init__(self, limit: int, problem: str, holdings: Holdings | None = None) -> None:
        self._limit = limit
        self._problem = problem
        self._held = holdings or LocalHoldings()

    def take(self, caller: str, amount: int, already: int = 0) -> None:
        """Draw `amount` for a call that holds `already`, or raise OverloadedError.

        A call that is alone gets whatever it asks, since it could never succeed otherwise.
        """
        total = self._held.total()
        if total + amount > self._limit and total > already:
            modest = self._held.of(caller) + amount <= self._limit // _MODEST_SHARE
            if not modest or total + amount > 2 * self._limit:
                raise OverloadedError(
                    f"{self._problem}; try again in {_RETRY_SECONDS:g} s", _RETRY_SECONDS
                )
        self._held.add(caller, amount)

    def give_back(self, caller: str, amount: int) -> None:
        self._held.add(caller, -amount)


class Hold:
    """What one call has drawn on a Bound."""

    def __init__(self, bound: Bound, caller: str) -> None:
        self._bound = bound
        self._caller = caller
        self._amount = 0
        self._released = False

    def add(self, amount: int) -> None:
        """Raises OverloadedError if there is no room. After `release` it does nothing."""
        if not self._released:
            self._bound.take(self._caller, amount, self._amount)
            self._amount += amount

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._bound.give_back(self._caller, self._amount)


class CallerSemaphores:
    """Lets each caller have `at_once` jobs in a shared queue, so none waits behind a backlog."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._semaphores = WeakValueDictionary[str, asyncio.Semaphore]()

    def of(self, caller: str) -> asyncio.Semaphore:
        return self._semaphores.setdefault(caller, asyncio.Semaphore(self._at_once))
