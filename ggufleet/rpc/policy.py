"""What a key file may say of a caller, beside its keys."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from ggufleet.errors import GgufleetError

Priority = Literal["interactive", "batch"]

_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1000


@dataclass(frozen=True)
class Policy:
    """A caller's share of the fleet, and its limits. None is no limit."""

    weight: float = 1.0
    """Busy callers of one priority get tokens in proportion to their weights."""
    priority: Priority = "interactive"
    """Batch work runs only in room that no interactive work wants."""
    concurrency: int | None = None
    """The most replies that a model's workers generate for it at once. More wait."""
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


def _weight(text: str) -> float | None:
    plain = re.fullmatch(r"\d+\.?\d*|\.\d+", text)
    return float(text) if plain and _LEAST_WEIGHT <= float(text) <= _MOST_WEIGHT else None


def _count(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[1-9]\d{0,14}", text) else None


def _priority(text: str) -> str | None:
    return text if text in get_args(Priority) else None


_COUNT = _count, "a whole number above 0, in digits alone"
_OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "weight": (_weight, f"a number from {_LEAST_WEIGHT} to {_MOST_WEIGHT}"),
    "priority": (_priority, " or ".join(get_args(Priority))),
    "concurrency": _COUNT,
    "requests_per_minute": _COUNT,
    "tokens_per_minute": _COUNT,
}


def is_option(word: str) -> bool:
    name, equals, _ = word.partition("=")
    return bool(equals) and name in _OPTIONS


def read_option(word: str, where: str) -> tuple[str, Any]:
    """Read `FIELD=VALUE` for a Policy. An error never quotes the word, which may be a stray key."""
    name, _, text = word.lower().partition("=")
    name = name.replace("-", "_")
    if name not in _OPTIONS:
        raise GgufleetError(
            f"{where} has a word after its key that is no option; "
            f"write OPTION=VALUE, with no spaces, for any of {', '.join(_OPTIONS)}"
        )
    read, expected = _OPTIONS[name]
    if (value := read(text)) is None:
        raise GgufleetError(f"{where} has a bad {name}; write {name}=VALUE, with {expected}")
    return name, value
