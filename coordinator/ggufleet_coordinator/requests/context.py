"""Who sent the request that a task is serving, over gRPC and HTTP alike."""

from contextvars import ContextVar
from dataclasses import dataclass

from grpc import StatusCode


@dataclass(slots=True)
class RequestContext:
    peer: str
    """The host that the request came from."""
    request_id: str
    caller: str = ""
    """The name of the request's API key. With no keys, all callers are one."""
    status: StatusCode = StatusCode.CANCELLED
    """How the request ended. It stays CANCELLED unless an answer is given."""


current_request = ContextVar[RequestContext]("request")
"""The request that this task serves, or that the task which made it did."""
