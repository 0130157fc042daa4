"""Our errors as OpenAI's."""

from typing import Any

from ggufleet_coordinator.api.http.errors import HttpError


def openai_error(error: HttpError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    details = {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    return {"error": details}
