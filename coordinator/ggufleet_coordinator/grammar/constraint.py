"""Follows one reply through its grammars."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher

from ggufleet.errors import RequestError
from ggufleet_coordinator.grammar.matcher import problem_of
from ggufleet_coordinator.grammar.schema import Schema
from ggufleet_coordinator.stopwatch import Stopwatch

_LOOP_SECONDS = 0.0002
"""What a reply's masks may take of the event loop for each token, and its checks too."""
_BURST_SECONDS = 0.002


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
    key: int = 0
    """A hash of its source, under which workers cache its masks."""


class Branch:
    """One way for a reply to go on: the tokens of `lead`, and then a text of `grammar`.

    With no grammar, any tokens may follow the lead.
    """

    def __init__(self, grammar: Grammar | None = None, lead: Sequence[int] = ()) -> None:
        self.grammar = grammar
        self._lead = list(lead)
        self._matcher: LLMatcher | None = None
        self._forced: list[int] | None = None

    @property
    def complete(self) -> bool:
        matcher = self._matcher
        return matcher is not None and matcher.is_stopped() and not matcher.is_error()

    def consume(self, token: int) -> bool:
        """Returns whether the branch allows this token."""
        self._forced = None
        if self._lead:
            return self._lead.pop(0) == token
        return self.grammar is None or self._matcher_of(self.grammar).consume_token(token)

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, in the usual spelling of their text."""
        if self._lead or self.grammar is None:
            return self._lead.copy()
        if self._forced is None:
            self._forced = self._matcher_of(self.grammar).compute_ff_tokens()
        return self._forced

    def allows(self, token: int) -> bool:
        """Whether `mask` has this token."""
        if self._lead:
            return self._lead[0] == token
        if self.grammar is None:
            return True
        matcher = self._matcher_of(self.grammar)
        # Where text is forced, a mask has only its usual spelling, though any would be valid.
        forced = self.forced_tokens()
        allowed = forced[0] == token if forced else matcher.validate_tokens([token]) == 1
        return allowed and not matcher.is_error()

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


@dataclass(slots=True)
class _Budget:
    """Keeps a slow grammar's work off the event loop, until quick tokens have made up for it.

    It is charged processor time, so that a wait for a core or for the GIL makes no token a miss.
    """

    debt: float = 0.0

    @property
    def spent(self) -> bool:
        return self.debt >= _BURST_SECONDS

    def charge(self, seconds: float) -> None:
        self.debt = max(self.debt + seconds - _LOOP_SECONDS, 0)


class Constraint:
    """Allows the tokens that any of its branches does. Call nothing while `next_mask` is pending.

    It lives in the coordinator, and so outlasts workers. The branches are separate matchers because
    llguidance's lexer never backtracks, and loses one of two grammars that begin alike.
    """

    def __init__(self, branches: list[Branch], vocabulary_size: int) -> None:
        self._branches, self._vocabulary_size = branches, vocabulary_size
        self._checks = _Budget()
        self._masks = _Budget()
        self._timed = False
        """Whether any mask has been made. The first may be slow, so it is made on a thread."""

    def allows(self, token: int) -> bool:
        """True if the next mask has this token. A grammar that is slow to tell says False."""
        watch = Stopwatch()
        allowed = not self._checks.spent and any(branch.allows(token) for branch in self._branches)
        self._checks.charge(watch.seconds())
        return allowed

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next. A grammar that is slow to tell gives none."""
        if len(self._branches) > 1 or self._checks.spent:
            return []
        watch = Stopwatch()
        forced = self._branches[0].forced_tokens()
        self._checks.debt += watch.seconds()  # It is part of the next token's check.
        return forced

    def quick_mask(self) -> bytes | None:
        """The next mask, unless it needs `next_mask`. A hop to a thread takes longer than most."""
        quick = self._timed and not self._masks.spent
        if quick or not any(branch.grammar for branch in self._branches):
            with suppress(RequestError):  # The matcher keeps its error for `next_mask`.
                return self._compute_mask()
        return None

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
        watch = Stopwatch()
        masks = [branch.mask(self._vocabulary_size) for branch in self._branches]
        self._masks.charge(watch.seconds())
        self._timed = True
        if len(masks) == 1:
            return masks[0]
        return bytes(np.bitwise_or.reduce([np.frombuffer(mask, np.uint8) for mask in masks]))


def ready(mask: bytes) -> asyncio.Future[bytes]:
    future: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
    future.set_result(mask)
    return future
