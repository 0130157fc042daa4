"""Our errors as OpenAI's."""

import logging
import math
import re

from grpc import StatusCode
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from ggufleet.errors import GgufleetError, RequestError
from ggufleet.rpc.status import (
    INTERNAL_ERROR,
    RETRY_AFTER,
    STATUS_CODES,
    DeadlineError,
    OverloadedError,
    UnauthenticatedError,
    UnavailableError,
    UnknownModelError,
)
from ggufleet_coordinator.requests.context import current_request

log = logging.getLogger(__name__)

_STATUSES: dict[type[BaseException], tuple[int, str | None]] = {
    RequestError: (400, None),
    UnauthenticatedError: (401, "invalid_api_key"),
    UnknownModelError: (404, "model_not_found"),
    OverloadedError: (429, "rate_limit_exceeded"),
    UnavailableError: (503, "unavailable"),
    DeadlineError: (504, "deadline_exceeded"),
}

_MAX_MESSAGE_CHARACTERS = 500

_FIELD = re.compile(r"[\w.\[\]]+(?= (?:is|has|holds|must|mixes)\b|:)", re.ASCII)
"""Most refusals begin with the field at fault."""

_HTTP_NAMES = {
    r"^tokens\.ids": "prompt",
    r"^template_options": "chat_template_kwargs",
    r"\bformat\.json_schema": "response_format.json_schema.schema",
    r"^format\b": "response_format",
    r"^prompt_logprobs": "logprobs",
    r"\b(tool(?:s|_calls)\[\d+]|tool_choice)\.(name|parameters|arguments)": r"\1.function.\2",
}
"""For fields that gRPC calls something else."""


def respond(failure: BaseException) -> JSONResponse:
    """The answer that ends the current call. A fault of our own is logged, and is not told."""
    call, headers = current_request.get(), dict[str, str]()
    call.status = StatusCode.INTERNAL
    status, code = _STATUSES.get(type(failure), (500, None))
    if isinstance(failure, HTTPException):
        status, message = failure.status_code, failure.detail
        call.status = StatusCode.NOT_FOUND if status == 404 else StatusCode.INVALID_ARGUMENT
        headers |= failure.headers or {}
    elif isinstance(failure, GgufleetError):
        message = str(failure)
        call.status = STATUS_CODES.get(type(failure), call.status)
    else:
        log.error("an HTTP request failed", exc_info=failure, extra={"request_id": call.request_id})
        message = INTERNAL_ERROR
    if isinstance(failure, OverloadedError):
        headers["retry-after"] = str(math.ceil(failure.retry_seconds))
        headers[RETRY_AFTER] = f"{failure.retry_seconds * 1000:.0f}"
    elif isinstance(failure, UnauthenticatedError):
        headers["www-authenticate"] = "Bearer"
    field = None
    if isinstance(failure, RequestError):
        for ours, theirs in _HTTP_NAMES.items():
            message = re.sub(ours, theirs, message)
        field = named[0] if (named := _FIELD.match(message)) else None
    error = {
        "message": message[:_MAX_MESSAGE_CHARACTERS],
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": field,
        "code": code,
    }
    return JSONResponse({"error": error}, status, headers)
