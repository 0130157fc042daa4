"""Our errors as Anthropic's."""

from ggufleet.errors import CONTEXT_LENGTH_EXCEEDED
from ggufleet_coordinator.api.http.errors import HttpError
from ggufleet_coordinator.api.http.exchange import Json
from ggufleet_coordinator.requests.context import current_request

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error(error: HttpError) -> Json:
    """`code` and `param` are our additions, so that every route's errors can be read alike."""
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    if error.code == CONTEXT_LENGTH_EXCEEDED:
        # The protocol has no code for this, so its agents shorten the chat on seeing these words.
        message = f"prompt is too long: {message}"
    body: Json = {"type": kind, "message": message, "code": error.code, "param": error.field}
    if error.code:
        body["details"] = {"error_code": error.code}
    return {"type": "error", "error": body, "request_id": current_request.get().request_id}
