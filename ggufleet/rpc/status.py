"""How a call can fail. The coordinator raises these errors, and the client raises them again."""

import asyncio
import re
from typing import Any
from urllib.parse import quote, unquote

import grpc

from ggufleet.errors import GgufleetError, RequestError


class UnknownModelError(RequestError):
    """No worker serves the model that a request names."""

    code = "model_not_found"


class UnknownSessionError(RequestError):
    """A session never existed, has expired, was deleted, or belongs to another API key."""

    code = "session_not_found"


class SessionBusyError(GgufleetError):
    """Another turn of the session was in the way. The same request may succeed later."""

    code = "session_busy"


class UnavailableError(GgufleetError):
    """The coordinator or its workers cannot be reached. The same request may succeed later."""

    code = "unavailable"


class UnauthenticatedError(GgufleetError):
    """The coordinator wants an API key, and the call had none of its keys."""

    code = "invalid_api_key"


class OverloadedError(GgufleetError):
    """The fleet has too much waiting. Send the request again after `retry_seconds`."""

    code = "rate_limit_exceeded"

    def __init__(self, message: str, retry_seconds: float = 1.0, **data: str | None) -> None:
        super().__init__(message, **data)
        self.retry_seconds = retry_seconds


class DeadlineError(GgufleetError):
    """A call outlasted its timeout, or its reader stalled for too long."""

    code = "deadline_exceeded"


class ServerError(GgufleetError):
    """The fleet failed at a valid request."""


STATUS_CODES: dict[type[GgufleetError], grpc.StatusCode] = {
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    UnknownSessionError: grpc.StatusCode.NOT_FOUND,
    SessionBusyError: grpc.StatusCode.ABORTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
    ServerError: grpc.StatusCode.INTERNAL,
}

NO_SESSION = "there is no session"
"""How an UnknownSessionError's message begins. A peer that knows no error codes goes by this."""

INTERNAL_ERROR = "internal error; the coordinator's log has the cause"
"""All that a client is told of a fault in the coordinator's own code."""

REQUEST_ID = "x-request-id"
RETRY_AFTER = "retry-after-ms"
"""Both are headers over HTTP, and metadata over gRPC."""

ERROR_CODE = "x-error-code"
ERROR_FIELD = "x-error-field"
"""The trailing metadata that carry an error's `code` and, percent-encoded, its `field`."""

_MAX_FIELD_CHARACTERS = 120
"""Clients drop trailers of over 8 KiB in all, and an encoded character can take 12 bytes."""

_REQUEST_ID = re.compile(r"[!-~]{1,128}")


def check_request_id(request_id: str) -> None:
    if not _REQUEST_ID.fullmatch(request_id):
        raise RequestError(
            f"the request id is {request_id[:130]!r}; it must be from 1 to 128 printable ASCII "
            "characters, with no space"
        )


def status_of(error: GgufleetError) -> grpc.StatusCode:
    """The status with which `error` ends a call. A subclass has the status of its base."""
    kinds = (kind for kind in type(error).__mro__ if kind in STATUS_CODES)
    return next((STATUS_CODES[kind] for kind in kinds), grpc.StatusCode.INTERNAL)


def error_trailers(error: GgufleetError) -> dict[str, str]:
    """The trailing metadata from which `error_of` rebuilds `error`."""
    trailers = {ERROR_CODE: error.code}
    if error.field:
        trailers[ERROR_FIELD] = quote(error.field[:_MAX_FIELD_CHARACTERS], safe="[]")
    if isinstance(error, OverloadedError):
        trailers[RETRY_AFTER] = f"{error.retry_seconds * 1000:.0f}"
    return trailers


def error_of(failure: grpc.RpcError | asyncio.CancelledError, address: str) -> GgufleetError:
    """What a client raises for a failed call to the coordinator at `address`."""
    if isinstance(failure, asyncio.CancelledError):
        return UnavailableError(f"the connection to {address} was closed during the call")
    status, details, trailers = failure.code(), str(failure.details()), trailers_of(failure)
    # gRPC cancels the calls that reach a server just as it stops accepting.
    if status in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return UnavailableError(f"the coordinator at {address} is unavailable: {details}")
    if status is grpc.StatusCode.RESOURCE_EXHAUSTED:
        if (delay := trailers.get(RETRY_AFTER, "")).isdecimal():
            return OverloadedError(details, int(delay) / 1000)
        return ServerError(details)  # gRPC's own, for a message that is too large
    code, field = trailers.get(ERROR_CODE), unquote(trailers.get(ERROR_FIELD, "")) or None
    if code is None and details.startswith(NO_SESSION):
        code = UnknownSessionError.code
    kinds = [kind for kind in STATUS_CODES if STATUS_CODES[kind] is status] or [ServerError]
    kind = next((kind for kind in kinds if kind.code == code), kinds[0])
    return kind(details, code=code, field=field)


def trailers_of(failure: grpc.RpcError | asyncio.CancelledError) -> dict[str, str]:
    """The metadata that came with a failure. A coordinator's own answer has a REQUEST_ID."""
    if isinstance(failure, asyncio.CancelledError):
        return {}
    pairs: Any = failure.trailing_metadata() or ()  # The stubs deny that its items are pairs.
    return {key: str(value) for key, value in pairs}


def task_is_cancelled() -> bool:
    """Whether a CancelledError is the running task's own. grpc.aio raises one for a call too."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
