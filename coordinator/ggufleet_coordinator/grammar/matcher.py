"""How llguidance is set up, the same in the coordinator and in its trial process."""

from collections.abc import Callable, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_LIMITS = LLParserLimits(verbose_errors=False)

SPECIAL = b"\xff"
"""This byte begins a token that is no text, which a grammar allows only by naming it."""


class _Vocabulary:
    """A vocabulary, with the attributes that llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes], end: int, encode: Callable[[str], list[int]]):
        self.tokens, self.eos_token_id, self._encode = tokens, end, encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())


def build_tokenizer(
    tokens: Sequence[bytes], end_ids: list[int], encode: Callable[[str], list[int]]
) -> LLTokenizer:
    """`encode` spells text that a grammar forces, so that the model sees its usual tokens."""
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokens, end_ids[0], encode)), eos_token=end_ids)


def build_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """A matcher at the grammar's start, or in its error state."""
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)


def problem_of(matcher: LLMatcher) -> str:
    """Returns a matcher's error as one line, without the grammar's excerpt or a backtrace."""
    error = matcher.get_error()
    if error.startswith("NoExtension"):
        return "it allows no text"
    if error.startswith("panic"):
        return "it is malformed"
    first, *rest = error.splitlines()
    cause = "".join(line.removeprefix("error:") for line in rest if line.startswith("error:"))
    return "".join(c if c.isprintable() else "?" for c in first[:200] + cause[:200])
