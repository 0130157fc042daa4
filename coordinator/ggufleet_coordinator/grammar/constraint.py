"""Follows one reply through its grammar."""

import asyncio
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property

from llguidance import LLMatcher

from ggufleet.errors import RequestError
from ggufleet_coordinator.grammar.matcher import problem_of
from ggufleet_coordinator.tool_calls.reply_parser import TurnParser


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


class Constraint:
    """Call `next_mask` and `consume` in turn. It lives in the coordinator, and outlasts workers.

    Given a chat's `turn`, it lets the model reason first. The turn must see each token before it.
    """

    def __init__(self, grammar: Grammar, turn: TurnParser | None) -> None:
        self._grammar, self._turn = grammar, turn
        self._think_id = turn.think_id if turn else None
        self._thinking = False

    def next_mask(self) -> asyncio.Future[bytes]:
        """The words of a worker's Mask, or a RequestError if the grammar has met a limit."""
        loop = asyncio.get_running_loop()
        self.skip_mask()
        if not self._thinking:
            return loop.run_in_executor(self._grammar.threads, self._compute_mask)
        mask = loop.create_future()
        mask.set_result(self._grammar.reasoning_mask)
        return mask

    def skip_mask(self) -> None:
        """In place of `next_mask`, before a token that is already known."""
        self._thinking = self._turn is not None and self._turn.thinking

    def consume(self, token: int) -> bool:
        """Whether this token completes the text. An error shows in the next mask."""
        think_id, self._think_id = self._think_id, None
        if self._thinking or token == think_id:
            return False
        return self._matcher.consume_token(token) and self._matcher.is_stopped()

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self._grammar.start.deep_copy()

    def _compute_mask(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask()[: len(self._grammar.reasoning_mask)])
        if self._matcher.is_error():
            raise RequestError(
                f"{self._grammar.field} cannot be followed further: {problem_of(self._matcher)}"
            )
        if self._think_id is not None:
            mask[self._think_id // 8] |= 1 << self._think_id % 8
        return bytes(mask)
