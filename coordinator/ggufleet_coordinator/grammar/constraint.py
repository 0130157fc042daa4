"""Follows one reply through its grammars."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher

from ggufleet.errors import RequestError
from ggufleet_coordinator.grammar.matcher import problem_of
from ggufleet_coordinator.grammar.schema import Schema


@dataclass(frozen=True)
class Grammar:
    """A compiled format, which any number of replies may share."""

    field: str
    """What the request calls it."""
    start: LLMatcher
    """To copy, never to advance."""
    reasoning_mask: bytes
    """Allows all but the end of the turn, which would leave the format unmet."""
    threads: Executor
    schema: Schema | None = None
    """The format's JSON Schema, if it is one, for Compiler.check."""


class Branch:
    """One way for a reply to go on: the tokens of `lead`, and then a text of `grammar`.

    With no grammar, any tokens may follow the lead.
    """

    def __init__(self, grammar: Grammar | None = None, lead: Sequence[int] = ()) -> None:
        self.grammar = grammar
        self._lead = list(lead)
        self._matcher: LLMatcher | None = None

    @property
    def complete(self) -> bool:
        matcher = self._matcher
        return matcher is not None and matcher.is_stopped() and not matcher.is_error()

    def consume(self, token: int) -> bool:
        """Returns whether the branch allows this token."""
        if self._lead:
            return self._lead.pop(0) == token
        return self.grammar is None or self._matcher_of(self.grammar).consume_token(token)

    def mask(self, vocabulary_size: int) -> bytes:
        size = -(-vocabulary_size // 32) * 4
        if self._lead:
            return (1 << self._lead[0]).to_bytes(size, "little")
        if self.grammar is None:
            return ((1 << vocabulary_size) - 1).to_bytes(size, "little")
        matcher = self._matcher_of(self.grammar)
        mask = matcher.compute_bitmask()[:size]
        if matcher.is_error():
            raise RequestError(
                f"{self.grammar.field} cannot be followed further: {problem_of(matcher)}"
            )
        return mask

    def _matcher_of(self, grammar: Grammar) -> LLMatcher:
        if self._matcher is None:
            self._matcher = grammar.start.deep_copy()
        return self._matcher


class Constraint:
    """Allows the tokens that any of its branches does. Call `next_mask` and `consume` in turn.

    It lives in the coordinator, and so outlasts workers. The branches are separate matchers because
    llguidance's lexer never backtracks, and loses one of two grammars that begin alike.
    """

    def __init__(self, branches: list[Branch], vocabulary_size: int) -> None:
        self._branches, self._vocabulary_size = branches, vocabulary_size

    def next_mask(self) -> asyncio.Future[bytes]:
        """The words of a worker's Mask, or a RequestError if a grammar has met a limit."""
        for branch in self._branches:
            if branch.grammar:
                loop = asyncio.get_running_loop()
                return loop.run_in_executor(branch.grammar.threads, self._compute_mask)
        return ready(self._compute_mask())

    def consume(self, token: int) -> bool:
        """Returns whether this token completes the text. An error shows in the next mask."""
        allowing = [branch for branch in self._branches if branch.consume(token)]
        self._branches = allowing or self._branches
        return all(branch.complete for branch in self._branches)

    def _compute_mask(self) -> bytes:
        masks = [branch.mask(self._vocabulary_size) for branch in self._branches]
        if len(masks) == 1:
            return masks[0]
        return bytes(np.bitwise_or.reduce([np.frombuffer(mask, np.uint8) for mask in masks]))


def ready(mask: bytes) -> asyncio.Future[bytes]:
    future: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
    future.set_result(mask)
    return future
