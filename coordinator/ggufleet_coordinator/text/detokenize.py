"""Turns a finished list of token ids into text, for callers that ask for just that."""

from collections.abc import Iterable
from itertools import groupby

from ggufleet_coordinator.text.tokenizer import Tokenizer


def detokenize(tokenizer: Tokenizer, ids: Iterable[int], *, spell_control: bool) -> str:
    """Returns the text that `Tokenizer.encode` turns into `ids`, which must be in range."""
    token_bytes, spellings = tokenizer.token_bytes, tokenizer.vocabulary.tokens
    parts: list[str] = []
    for is_text, run in groupby(ids, key=lambda token: bool(token_bytes[token])):
        if is_text:
            text = b"".join(token_bytes[token] for token in run).decode(errors="replace")
            # SentencePiece puts a space before each run of plain text. Where control tokens are
            # left out, that space is all that keeps two runs apart.
            added = tokenizer.vocabulary.add_space_prefix and (spell_control or not parts)
            parts.append(text.removeprefix(" ") if added else text)
        elif spell_control:
            parts += (spellings[token] for token in run)
    return "".join(parts)
