"""Who sent the request that a task is serving, over gRPC and HTTP alike."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from grpc import StatusCode

from ggufleet.rpc.policy import Policy
from ggufleet_coordinator.requests.rates import Rate
from ggufleet_coordinator.requests.usage import Usage


@dataclass(slots=True)
class RequestContext:
    peer: str
    """The host that the request came from."""
    request_id: str
    caller: str = ""
    """The name of the request's API key. With no keys, all callers are one."""
    policy: Policy = field(default_factory=Policy)
    token_rate: Rate | None = None
    prepaid_tokens: int = 0
    """How much of `token_rate` its prompts have spent. The rest is settled when the call ends."""
    usages: list[Usage] = field(default_factory=list)
    """One for each prompt that it has sent to a model's queue."""
    status: StatusCode = StatusCode.CANCELLED
    """How the request ended. It stays CANCELLED unless an answer is given."""

    @property
    def sharer(self) -> str:
        """Whose share of the fleet it uses. With no keys, each host has one."""
        return self.caller or self.peer

    def prepay(self, prompt_tokens: int) -> None:
        """Raises OverloadedError if the caller has used up its tokens for now."""
        if self.token_rate:
            self.token_rate.admit(prompt_tokens)
            self.prepaid_tokens += prompt_tokens


current_request = ContextVar[RequestContext]("request")
"""The request that this task serves, or that the task which made it did."""
