"""Writes patterns and text as a grammar in llguidance's Lark, for one vocabulary."""

import re
from collections.abc import Iterable

from ggufleet.errors import RequestError
from ggufleet_coordinator.json_text import quoted
from ggufleet_coordinator.text.tokenizer import Tokenizer
from ggufleet_coordinator.tool_calls.fixed_text import OneOf, Pattern, Slot, atoms
from ggufleet_coordinator.tool_calls.ids import ID_LENGTH

ANY_TEXT = "/(?s:.*)/"

_MAX_CHARACTERS = 2**22
_TAG = re.compile(r"<.+>|\[.+\]")
_SLOTS = {Slot.ID: f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/", Slot.INDEX: "/[0-9]{1,4}/"}


class LarkWriter:
    """Collects rules. Its methods return expressions, for use in further rules."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._charge(body)
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, prefix: str = "rule") -> str:
        """The name of a rule for `body`. A `prefix` in capitals makes it a lexeme."""
        if (prefix, body) in self._names:
            self._charge(body)
        else:
            self._names[prefix, body] = name = self.new_name(prefix)
            self.define(name, body)
        return self._names[prefix, body]

    def literal(self, text: str) -> str:
        """Text in which a control token, or a tag that is one token, stands for that token.

        Each atom is a lexeme of its own. The lexer never backtracks, so a longer lexeme would rule
        out every alternative that shares its first atom.
        """
        items = []
        for place, part in enumerate(self._tokenizer.control_pattern.split(text)):
            for atom in [part] if place % 2 else atoms(part):
                ids = self._tokenizer.marker_ids([atom] if place % 2 or _TAG.match(atom) else [])
                items.append(f"<[{ids[atom]}]>" if ids else quoted(atom))
        return " ".join(items)

    def pattern(self, pattern: Pattern, word: str = "") -> str:
        """`word` is the expression for the pattern's NAME or TYPE slots."""
        items = []
        for piece in pattern:
            if isinstance(piece, str):
                items.append(self.literal(piece))
            elif isinstance(piece, OneOf):
                options = [self.pattern(option, word) for option in piece.options if option]
                items.append(either(options) + "?" * (() in piece.options))
            else:
                items.append(_SLOTS.get(piece, word))
        return " ".join(filter(None, items))

    def text_before(self, body: str, end: str) -> str:
        """Text that matches the lexeme `body`, and then `end`, which it does not hold itself."""
        plain, *rest = self._tokenizer.control_pattern.split(end, maxsplit=1)
        lexeme = f"({body} & {without([end.lstrip()])}) {quoted(plain) if plain else ''}"
        return f"{self.rule(lexeme, 'TEXT')} {self.literal(''.join(rest))}"

    def _charge(self, body: str) -> None:
        """A rule counts each time that it is asked for, so the limit bounds the time taken too."""
        self._size += len(body)
        if self._size > _MAX_CHARACTERS:
            raise RequestError.about("tools", "make too large a grammar; simplify their schemas")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without(texts: Iterable[str]) -> str:
    """A lexeme for the text in which none of `texts` occurs."""
    return f"~({ANY_TEXT} {either(map(quoted, texts))} {ANY_TEXT})"
