"""Compiles each new grammar in a helper process first, to learn whether that is safe."""

from collections.abc import Callable, Sequence
from functools import partial

from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from ggufleet_coordinator.grammar import helper
from ggufleet_coordinator.grammar.matcher import build_matcher, build_tokenizer, problem_of


class GrammarError(Exception):
    """Says what is wrong with a grammar, as a clause."""


class Trial:
    """Tries grammars for one vocabulary. Use it from one thread."""

    def __init__(self, tokens: Sequence[bytes], end_ids: list[int]) -> None:
        self._helper = helper.Helper(__name__, tokens, end_ids)

    def check(self, source: str, *, gbnf: bool) -> str:
        """Returns `source` as Lark that is safe to compile, or raises GrammarError."""
        try:
            lark, problem = self._helper.ask(source, gbnf)
        except helper.TooSlowError:
            problem = f"it takes over {helper.MAX_SECONDS:g} s to compile; simplify it"
        except helper.TooLargeError:
            problem = "its rules are too large or nest too deeply; simplify it"
        if problem:
            raise GrammarError(problem)
        return str(lark)


def _start(tokens: Sequence[bytes], end_ids: list[int]) -> Callable[[str, bool], tuple[str, str]]:
    by_bytes = {token[0]: id for id, token in enumerate(tokens) if len(token) == 1}

    def encode(text: str) -> list[int]:
        return [by_bytes[byte] for byte in text.encode() if byte in by_bytes]

    return partial(_attempt, build_tokenizer(tokens, end_ids, encode))


def _attempt(tokenizer: LLTokenizer, source: str, gbnf: bool) -> tuple[str, str]:
    try:
        lark = gbnf_to_lark(source) if gbnf else source
    except Exception as error:  # the converter raises nothing more exact
        return "", repr(str(error)[:200])[1:-1]
    matcher = build_matcher(tokenizer, lark)
    matcher.compute_bitmask()
    return lark, problem_of(matcher) if matcher.is_error() else ""


if __name__ == "__main__":
    helper.serve(_start)
