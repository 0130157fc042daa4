"""Rewrites a schema's regular expressions for llguidance: Rust's syntax, and no look-around."""

import re
from collections.abc import Iterable

_CLASS = r"\[\^?(?:\\.|[^\\\]])*+\]"
_TOKEN = re.compile(
    rf"\\k<\w+>|\\[pPux]\{{[^{{}}]*+\}}|\\.|{_CLASS}|\[.*|\{{[\d, ]++\}}|\(\?<?[=!]|.", re.DOTALL
)
_IN_CLASS = re.compile(r"(?P<set>\\[dswDSW])-(?!\])|\\.|(?P<bracket>\[)")
_BACKREFERENCE = re.compile(r"\\[1-9]|\\k<\w+>")
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_COMPLEMENTS = {r"\s": r"\S", r"\d": r"\D", r"\w": r"\W"}


def respelled(pattern: str) -> str:
    """Escapes what ECMAScript takes as a plain character, and Rust's syntax does not."""
    return "".join(map(_for_rust, _TOKEN.findall(pattern)))


def without_look_around(pattern: str) -> tuple[list[str], bool]:
    """Returns patterns that every match of `pattern` also matches, and whether only those do.

    A look-ahead at the start becomes a pattern of its own where it can. Any other look-around, and
    a word boundary, is left out, and a back-reference allows any text.
    """
    tokens: list[str] = _TOKEN.findall(pattern)
    kept: list[str] = []
    conditions: list[str | None] = []
    one_branch = not has_branches(pattern)
    at = 0
    while at < len(tokens):
        token, at = tokens[at], at + 1
        if token in _LOOK_AROUNDS:
            end = _group_end(tokens, at)
            at_start = one_branch and kept == ["^"]
            conditions.append(_condition(token, tokens[at:end]) if at_start else None)
            at = end + 1
        elif token in (r"\b", r"\B"):
            conditions.append(None)
        elif _BACKREFERENCE.fullmatch(token):
            conditions.append(None)
            kept.append(r"(?:[\s\S]*)")
        else:
            kept.append(token)
    return ["".join(kept), *filter(None, conditions)], None not in conditions


def has_branches(pattern: str) -> bool:
    """Whether the pattern has a `|` outside every group."""
    tokens, at = _TOKEN.findall(pattern), 0
    while at < len(tokens) and tokens[at] != "|":
        at = _group_end(tokens, at + 1) + 1 if tokens[at].startswith("(") else at + 1
    return at < len(tokens)


def one_of(words: Iterable[str]) -> str:
    return f"^(?:{'|'.join(map(_escaped, words))})$"


def none_of(words: Iterable[str]) -> str:
    """A pattern for every string but `words`: those that leave their trie, or stop inside it."""
    words = set(words)
    prefixes = sorted({word[:end] for word in words for end in range(len(word) + 1)})
    branches = []
    for prefix in prefixes:
        following = {word[len(prefix) :][:1] for word in words if word.startswith(prefix)} - {""}
        other = f"[^{_escaped(sorted(following))}]" if following else r"[\s\S]"
        branches.append(rf"{_escaped(prefix)}(?:{other}[\s\S]*){'' if prefix in words else '?'}")
    return f"^(?:{'|'.join(branches)})$"


def _escaped(characters: Iterable[str]) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in characters)


def _for_rust(token: str) -> str:
    if token.startswith("[") and token != "[^]" and "[:" not in token:
        return "[" + _IN_CLASS.sub(_for_rust_class, token[1:])
    return {"[^]": r"[\s\S]", "{": r"\{", r"\<": "<", r"\>": ">", r"\0": r"\x00"}.get(token, token)


def _for_rust_class(found: re.Match[str]) -> str:
    return rf"{found['set']}\-" if found["set"] else r"\[" if found["bracket"] else found[0]


def _condition(opening: str, body: list[str]) -> str | None:
    """The pattern that equals a look-ahead at the start of a string, if one is known."""
    if any(each in (*_LOOK_AROUNDS, r"\b", r"\B") or _BACKREFERENCE.match(each) for each in body):
        return None
    match opening, body[1:] if body[:1] == ["^"] else body:
        case "(?=", rest:
            return f"^(?:{''.join(rest)})"
        case "(?!", ["$"]:
            return r"[\s\S]"
        case "(?!", [one] if other := _complement(one):
            return f"^(?:{other}|$)"
        case "(?!", [one, "*", "$"]:  # as Pydantic writes for a Decimal
            return _complement(one)
    return None


def _complement(token: str) -> str | None:
    """The class of the characters that `token`, a character or a class, does not match."""
    if token.startswith("["):
        return f"[{token[2:]}" if token.startswith("[^") else f"[^{token[1:]}"
    if token in _COMPLEMENTS:
        return _COMPLEMENTS[token]
    plain = token.isalnum() or token in "-_ /" or (token[0] == "\\" and not token[1:].isalnum())
    return f"[^{token}]" if plain else None


def _group_end(tokens: list[str], start: int) -> int:
    """The index of the parenthesis that closes the group whose body begins at `start`."""
    depth = 1
    for index in range(start, len(tokens)):
        depth += tokens[index].startswith("(") - (tokens[index] == ")")
        if not depth:
            return index
    return len(tokens)
