"""Tells the control tokens that a template writes from those that a message only quotes.

Before a template is compiled, a mark goes in front of each control token written in it, and only
a marked spelling becomes a control token afterwards. The marks are lone surrogates, which no
message can hold. Messages reach the template untouched, and nothing that it cuts or joins out of
them carries a mark.
"""

import re
from collections.abc import Mapping

from jinja2 import nodes

from ggufleet_coordinator.text import sandbox
from ggufleet_coordinator.text.joined_literals import filter_joined_literals
from ggufleet_coordinator.text.tokenizer import Tokenizer

CONTROL_MARK = "\ud800"
# Some templates build a token around the role: '<|' + role + '|>'. Such an opening has a mark of
# its own, which holds for the usual roles only, so that the role "end" cannot end a turn.
_ROLE_MARK = "\ud801"
_ROLE_TOKEN = re.compile(
    r"(\W+)(?:system|developer|user|assistant|tool|ipython|observation)\W+", re.IGNORECASE
)


class ControlMarks:
    """Marks the control tokens of one vocabulary in templates, and finds them in the output."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pattern = tokenizer.control_pattern
        roles = [role for role in map(_ROLE_TOKEN.fullmatch, tokenizer.control_ids) if role]
        self._role_tokens = {role[0] for role in roles}
        self._role_openings = sorted({role[1] for role in roles}, key=len, reverse=True)

    def mark_template(self, tree: nodes.Template) -> None:
        """Marks, in place, the control tokens that a template writes whole or joins from pieces."""
        filter_joined_literals(tree, "mark_joined", self._marked_if_new)
        for text in tree.find_all(nodes.TemplateData):
            text.data = self.mark(text.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = self.mark(constant.value)

    def mark(self, literal: str) -> str:
        *parts, tail = self._pattern.split(literal)
        parts[1::2] = [CONTROL_MARK + spelling for spelling in parts[1::2]]
        for opening in self._role_openings:
            if tail.endswith(opening):
                return "".join([*parts, tail.removesuffix(opening), _ROLE_MARK, opening])
        return "".join([*parts, tail])

    def split(self, rendered: str) -> list[str]:
        """Cuts output into alternating text and control tokens, for Tokenizer.encode_parts."""
        # A pattern would hold the GIL for several milliseconds a megabyte.
        first, *rest = rendered.replace(_ROLE_MARK, CONTROL_MARK + _ROLE_MARK).split(CONTROL_MARK)
        parts, plain = [], [first]
        for piece in rest:
            text = piece.removeprefix(_ROLE_MARK)
            control = self._pattern.match(text)
            if control and (not piece.startswith(_ROLE_MARK) or control[0] in self._role_tokens):
                parts += ["".join(plain), control[0]]
                plain = [text[control.end() :]]
            else:
                plain.append(text)
        return [*parts, "".join(plain)]

    def _marked_if_new(self, joined: str, pieces: tuple[str, ...]) -> str | None:
        """Marks `joined` if it has a control token that none of its pieces has."""
        before = sum(len(self._pattern.findall(piece)) for piece in pieces)
        return self.mark(joined) if len(self._pattern.findall(joined)) > before else None


def unmarked(text: str) -> str:
    return text.replace(CONTROL_MARK, "").replace(_ROLE_MARK, "")


def _mark_joined(value: object, marked: Mapping[str, str]) -> object:
    return marked.get(unmarked(value), value) if isinstance(value, str) else value


sandbox.add_filter("mark_joined", _mark_joined)
