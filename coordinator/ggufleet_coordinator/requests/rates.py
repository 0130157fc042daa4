"""Holds a caller to the rates that its key allows."""

import time
from typing import Literal, Protocol

from ggufleet.rpc.status import OverloadedError

_MINUTE = 60.0
_LEAST_RETRY_SECONDS = 0.1

Unit = Literal["requests", "tokens"]


class Rates(Protocol):
    """Each caller's token buckets. `limit` is for a minute, and a bucket holds that much.

    One may be overdrawn, because a reply's length is not known when its request is let in.
    """

    async def admit(self, caller: str, unit: Unit, limit: int, amount: int) -> None:
        """Spend `amount`, or raise OverloadedError with the time until there is anything left."""

    def spend(self, caller: str, unit: Unit, limit: int, amount: int) -> None:
        """A negative amount is a refund."""


class LocalRates:
    def __init__(self) -> None:
        self._spent: dict[tuple[str, Unit], tuple[float, float]] = {}
        """What each bucket lacked, and when."""

    async def admit(self, caller: str, unit: Unit, limit: int, amount: int) -> None:
        self.spend(caller, unit, limit, 0)
        if (excess := self._spent[caller, unit][0] + 1 - limit) > 0:
            seconds = max(excess / limit * _MINUTE, _LEAST_RETRY_SECONDS)
            raise OverloadedError(
                f"this API key is limited to {limit} {unit} a minute; try again in {seconds:.1f} s",
                seconds,
            )
        self.spend(caller, unit, limit, amount)

    def spend(self, caller: str, unit: Unit, limit: int, amount: int) -> None:
        now = time.monotonic()
        spent, counted_at = self._spent.get((caller, unit), (0.0, now))
        earned = (now - counted_at) / _MINUTE * limit
        self._spent[caller, unit] = max(max(spent - earned, 0) + amount, 0), now
