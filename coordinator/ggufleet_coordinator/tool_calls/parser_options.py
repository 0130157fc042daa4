"""What a request allows in its replies, and how it wants them read."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from ggufleet_coordinator.tool_calls.parameters import Parameters


class Mode(enum.Enum):
    """What a grammar makes of the answer, which is all that follows the reasoning."""

    FREE = enum.auto()
    """There is no grammar."""
    STRICT = enum.auto()
    """The answer is free until it opens a call."""
    REQUIRED = enum.auto()
    """The answer is calls."""
    FORMAT = enum.auto()
    """The answer is in a format or, if there are tools, is calls."""

    @property
    def exact(self) -> bool:
        """Whether the grammar decides every character, so that white space is content too."""
        return self in (Mode.REQUIRED, Mode.FORMAT)


@dataclass(frozen=True)
class ParserOptions:
    """All the choices of a request share these."""

    tools: Mapping[str, Parameters] = field(default_factory=dict)
    """Those that may be called, by name."""
    mode: Mode = Mode.FREE
    single_call: bool = False
    """Whether the reply is complete after one call."""
    stream_arguments: bool = False
    """Whether a call is handed over in pieces, from when its arguments begin."""
    continues: bool = False
    """Whether the prompt ends within the answer (assistant prefill)."""
    padded: bool = False
    """Whether white space may come before the format, and is dropped, as it is before calls.

    A model that likes a blank line after its reasoning would otherwise be made to call.
    """
