"""What an HTTP client is told of a failure, before its protocol gives that a shape."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from grpc import StatusCode
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from ggufleet.errors import SCHEMA_VIOLATION, GgufleetError, RequestError
from ggufleet.rpc.status import (
    INTERNAL_ERROR,
    RETRY_AFTER,
    OverloadedError,
    UnauthenticatedError,
    status_of,
)
from ggufleet_coordinator.api.tracebacks import drop_tracebacks
from ggufleet_coordinator.requests.context import current_request

log = logging.getLogger(__name__)

_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}

_MAX_MESSAGE_CHARACTERS = 500

FieldNames = Mapping[str, str | Callable[[re.Match[str]], str]]
"""Renames a gRPC field for a route: each pattern in turn replaces the start of its path."""


@dataclass(frozen=True)
class HttpError:
    status: int
    message: str
    code: str | None
    """This is None where it would say no more than the status does."""
    field: str | None
    headers: Mapping[str, str]

    def response(self, shape: "ErrorShape") -> JSONResponse:
        return JSONResponse(shape(self), self.status, self.headers)


ErrorShape = Callable[[HttpError], dict[str, Any]]
"""Writes an error as one protocol's JSON."""


def report(failure: BaseException, names: FieldNames | None = None) -> HttpError:
    """End the current request with `failure`. A fault of our own is logged, and is not told."""
    request = current_request.get()
    if isinstance(failure, HTTPException):
        missing = failure.status_code == 404
        request.status = StatusCode.NOT_FOUND if missing else StatusCode.INVALID_ARGUMENT
        return HttpError(failure.status_code, failure.detail, None, None, failure.headers or {})
    if not isinstance(failure, GgufleetError):
        request.status = StatusCode.INTERNAL
        extra = {"request_id": request.request_id}
        log.error("an HTTP request failed", exc_info=failure, extra=extra)
        return HttpError(500, INTERNAL_ERROR, None, None, {})

    drop_tracebacks(failure)
    request.status = status_of(failure)
    status = 422 if failure.code == SCHEMA_VIOLATION else _HTTP_STATUSES.get(request.status, 500)
    code = None if failure.code in (GgufleetError.code, RequestError.code) else failure.code
    message, field = str(failure), failure.field and _rename(failure.field, names or {})
    if message != failure.reason:
        message = f"{field} {failure.reason}"
    return HttpError(status, message[:_MAX_MESSAGE_CHARACTERS], code, field, _headers(failure))


def _rename(field: str, names: FieldNames) -> str:
    for ours, theirs in names.items():
        field = re.sub(f"^{ours}", theirs, field)
    return field


def _headers(error: GgufleetError) -> dict[str, str]:
    if isinstance(error, OverloadedError):
        seconds = error.retry_seconds
        return {"retry-after": str(math.ceil(seconds)), RETRY_AFTER: f"{seconds * 1000:.0f}"}
    return {"www-authenticate": "Bearer"} if isinstance(error, UnauthenticatedError) else {}
