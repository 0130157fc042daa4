"""Holds a caller to the rates that its key allows."""

import time

from ggufleet.rpc.status import OverloadedError

_MINUTE = 60.0
_LEAST_RETRY_SECONDS = 0.1


class Rate:
    """A token bucket that holds a minute's worth. `limit` is for a minute, and None is no limit.

    It may be overdrawn, because a reply's length is not known when its request is let in.
    """

    def __init__(self, unit: str) -> None:
        self.limit: int | None = None
        self._unit = unit
        self._spent = 0.0
        self._counted_at = time.monotonic()

    def admit(self, amount: int) -> None:
        """Spend `amount`, or raise OverloadedError with the time until there is anything left."""
        if self.limit is None:
            return
        self.spend(0)
        if (excess := self._spent + 1 - self.limit) > 0:
            seconds = max(excess / self.limit * _MINUTE, _LEAST_RETRY_SECONDS)
            raise OverloadedError(
                f"this API key is limited to {self.limit} {self._unit} a minute; "
                f"try again in {seconds:.1f} s",
                seconds,
            )
        self._spent += amount

    def spend(self, amount: int) -> None:
        """A negative amount is a refund."""
        if self.limit is not None:
            now = time.monotonic()
            earned = (now - self._counted_at) / _MINUTE * self.limit
            self._spent, self._counted_at = max(max(self._spent - earned, 0) + amount, 0), now
