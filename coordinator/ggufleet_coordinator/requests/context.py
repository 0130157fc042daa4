"""Who sent the request that a task is serving, and what it holds, over gRPC and HTTP alike."""

import time
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from grpc import StatusCode

from ggufleet.rpc.policy import Policy
from ggufleet_coordinator.requests.bounds import Bound, Hold
from ggufleet_coordinator.requests.rates import Rates
from ggufleet_coordinator.requests.usage import Usage

_NO_POLICY = Policy()


class Party(NamedTuple):
    """Who has a share of a process's time, and how large it is."""

    sharer: str
    weight: float


@dataclass(slots=True)
class RequestContext:
    peer: str
    """The host that the request came from."""
    request_id: str
    caller: str = ""
    """The name of the request's API key. With no keys, all callers are one."""
    method: str = ""
    """The gRPC method's name, or the HTTP method and route."""
    arrival: float = field(default_factory=time.monotonic)
    identified: bool = False
    """Whether it had a valid key, or needed none."""
    trace_headers: dict[str, str] = field(default_factory=dict)
    policy: Policy = _NO_POLICY
    rates: Rates | None = None
    memory: Hold | None = None
    """The bytes that count against --max-waiting-mib, until its first token or its end."""
    streams: Counter[Party] | None = None
    """The choices of this process's calls. This one's count until it ends."""
    usages: list[Usage] = field(default_factory=list)
    """One for each prompt that it has sent to a model's queue."""
    status: StatusCode = StatusCode.CANCELLED
    """How the request ended. It stays CANCELLED unless an answer is given."""
    _places: list[Hold] = field(default_factory=list)
    _prepaid_tokens: int = 0
    _held_streams: int = 0

    @property
    def sharer(self) -> str:
        """Whose share of the fleet it uses. With no keys, each host has one."""
        return self.caller or self.peer

    @property
    def party(self) -> Party:
        return Party(self.sharer, self.policy.weight)

    def draw(self, bound: Bound) -> None:
        """Take one of a bound's places until the call ends, or raise OverloadedError."""
        self._places.append(place := Hold(bound, self.sharer))
        place.add(1)

    def hold_memory(self, size: int) -> None:
        """Raises OverloadedError if waiting requests hold too many bytes."""
        if self.memory:
            self.memory.add(size)

    def release_memory(self) -> None:
        if self.memory:
            self.memory.release()

    def hold_streams(self, count: int) -> None:
        if self.streams is not None:
            self._held_streams += count
            self.streams[party := self.party] += count
            if not self.streams[party]:
                del self.streams[party]

    async def prepay(self, prompt_tokens: int) -> None:
        """Raises OverloadedError if the caller had used up its tokens before this call."""
        if not (self.rates and (limit := self.policy.tokens_per_minute)):
            return
        earlier, self._prepaid_tokens = self._prepaid_tokens, self._prepaid_tokens + prompt_tokens
        if earlier:
            self.rates.spend(self.caller, "tokens", limit, prompt_tokens)
            return
        try:
            await self.rates.admit(self.caller, "tokens", limit, prompt_tokens)
        except BaseException:  # A call that is cancelled here may have been refused: no refund.
            self._prepaid_tokens -= prompt_tokens
            raise

    def close(self) -> None:
        """Give back what the call holds, and charge the tokens that it really used."""
        self.release_memory()
        self.hold_streams(-self._held_streams)
        self.streams = None
        for place in self._places:
            place.release()
        if self.rates and (limit := self.policy.tokens_per_minute):
            used = sum(usage.computed_tokens for usage in self.usages)
            self.rates.spend(self.caller, "tokens", limit, used - self._prepaid_tokens)


current_request = ContextVar[RequestContext]("request")
"""The request that this task serves, or that the task which made it did."""
