"""The ids of calls: those that replies get, and those that templates need in earlier turns."""

import enum
import hashlib
import re
import string

ID_LENGTH = 9
"""In letters and digits. Mistral's templates refuse any other id."""
_ID_CHARACTERS = string.ascii_letters + string.digits


def short_id(key: str) -> str:
    """An id that every template takes, and that follows from `key`."""
    digest = hashlib.sha256(key.encode()).digest()[:ID_LENGTH]
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


class IdStyle(enum.Enum):
    """The ids that a template needs in the calls of earlier turns."""

    ANY = enum.auto()
    SHORT = enum.auto()
    """Nine letters and digits (Mistral)."""
    NAMED = enum.auto()
    """`functions.NAME:INDEX`, which the template shows in place of the name (Kimi K2)."""

    def id_for(self, given: str, name: str, index: int) -> str:
        if self is IdStyle.NAMED:
            return f"functions.{name}:{index}"
        if self is IdStyle.SHORT and not re.fullmatch(f"[a-zA-Z0-9]{{{ID_LENGTH}}}", given):
            return short_id(given)
        return given
