"""Failures that a user can act on."""

from typing import Self

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
"""The code of a RequestError for a prompt that is longer than the model's context."""

SCHEMA_VIOLATION = "schema_violation"
"""The code of a RequestError for a finished reply that breaks a keyword of its JSON Schema."""

WRONG_TASK = "wrong_task"
"""The code of a RequestError for a call that its model cannot take, as a chat with an embedder."""


class GgufleetError(Exception):
    """An error's message is one line that names the cause and the cure, and is shown as it is.

    Programs read `code` and `field` instead, since a message's wording may change.
    """

    code = "internal_error"
    """What went wrong. Each class has a default, which an error may narrow."""
    field: str | None = None
    """The path of the request's field at fault, such as `tools[0].name`."""

    def __init__(self, *args: object, code: str | None = None, field: str | None = None) -> None:
        super().__init__(*args)
        self.code = code or self.code
        self.field = field

    @classmethod
    def about(cls, field: str, reason: str, *, code: str | None = None) -> Self:
        """Makes the error "FIELD REASON", as in `about("top_k", "is -1; it must be ...")`."""
        return cls(f"{field} {reason}", code=code, field=field)

    @property
    def reason(self) -> str:
        """The message without the leading field, for a protocol that calls the field otherwise."""
        return str(self).removeprefix(f"{self.field} ") if self.field else str(self)


class ModelError(GgufleetError):
    """A model cannot be found, read or run."""

    code = "model_error"


class DeviceError(GgufleetError):
    """A device is missing, too small or broken."""

    code = "device_error"


class RequestError(GgufleetError):
    """A request is at fault, and would fail again unchanged."""

    code = "invalid_request"
