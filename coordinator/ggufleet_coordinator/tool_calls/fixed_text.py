"""Patterns: the fixed text of a call format, with slots for the parts that vary.

The parser matches a pattern with any white space between its atoms. The grammar allows it only as
it is written here.
"""

import enum
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

# A tag (<tool_call>, [ARGS]) or the start of one, a JSON punctuation mark, a space, or a word.
_ATOM = re.compile(r"<[^<>\s]*>?|\[/?[A-Z_]+\]|[][{}:,\s]|[^][{}:,\s<]+")


class Slot(enum.Enum):
    """A word that differs from call to call."""

    NAME = "name"
    """The tool's name."""
    ID = "id"
    """An id that the model makes up. The caller gets one of ours instead."""
    INDEX = "index"
    """The call's number."""
    TYPE = "type"
    """The word by which a format says that a value is not a string."""


@dataclass(frozen=True)
class OneOf:
    """Alternative patterns. The parser takes the first that matches."""

    options: "tuple[Pattern, ...]"


Piece = str | Slot | OneOf
Pattern = tuple[Piece, ...]


def optional(*pieces: Piece) -> OneOf:
    return OneOf((pieces, ()))


def atoms(text: str) -> list[str]:
    """Cuts text into tags, punctuation marks, words and single white-space characters."""
    return _ATOM.findall(text)


@lru_cache(maxsize=4096)
def words(text: str) -> tuple[str, ...]:
    """The atoms of `text` that are not white space."""
    return tuple(atom for atom in atoms(text) if not atom.isspace())


def common_start(one: str, other: str) -> str:
    """The whole atoms with which both texts begin."""
    return "".join(_shared(atoms(one), atoms(other)))


def common_end(one: str, other: str) -> str:
    """The whole atoms with which both texts end."""
    return "".join(_shared(atoms(one)[::-1], atoms(other)[::-1])[::-1])


def _shared(one: list[str], other: list[str]) -> list[str]:
    pairs = zip(one, other, strict=False)
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def literals(pattern: Pattern) -> list[str]:
    """All the fixed text in a pattern, that of every alternative included."""
    found = []
    for piece in pattern:
        if isinstance(piece, str):
            found.append(piece)
        elif isinstance(piece, OneOf):
            found += [text for option in piece.options for text in literals(option)]
    return found


def first_word(pattern: Pattern) -> str:
    """The first atom of a pattern's fixed text that is not white space, or ""."""
    return next((word for text in literals(pattern) for word in words(text)), "")
