"""Holds a chat's answer to its grammars, and its reasoning to nothing but a budget."""

import asyncio

from ggufleet_coordinator.grammar.constraint import Branch, Constraint, Grammar, ready
from ggufleet_coordinator.tool_calls.reply_parser import ReplyParser

_PADDING = (" ", "\n", "\n\n")


class ChatConstraint(Constraint):
    """The answer follows the grammar of `calls` or that of `format`, or with neither it is free.

    After `budget` tokens of reasoning, the masks allow only the tokens that close it. The parser
    says where reasoning begins and ends, so it must see each token before `consume` does.
    """

    def __init__(
        self,
        parser: ReplyParser,
        calls: Grammar | None,
        format: Grammar | None,
        budget: int | None = None,
    ) -> None:
        markup, continues = parser.markup, parser.options.continues
        super().__init__([], markup.tokenizer.size)
        self._parser, self._calls, self._format, self._budget = parser, calls, format, budget
        self._reasoning_count = 0
        self._thinking = self._closing = False
        self.lead_length = 0
        """How many tokens of framing come between the reasoning and the format's text."""
        if parser.thinking:
            self._think()
            return
        begun = continues or markup.prompt_ends_with(parser.prompt, markup.framing.message_start)
        lead = () if begun else markup.message_start_ids
        self._begin_answer(lead, () if continues else markup.answer_start_ids)
        if parser.reasoning_start_ids:
            self._branches.append(Branch(lead=lead + parser.reasoning_start_ids))

    def allows(self, token: int) -> bool:
        if mask := self._reasoning_mask():
            return bool(mask[token // 8] >> token % 8 & 1)
        return super().allows(token)

    def quick_mask(self) -> bytes | None:
        return self._reasoning_mask() or super().quick_mask()

    def next_mask(self) -> asyncio.Future[bytes]:
        mask = self._reasoning_mask()
        return ready(mask) if mask else super().next_mask()

    def consume(self, token: int) -> bool:
        if not self._thinking and not self._parser.thinking:
            return super().consume(token)
        self._reasoning_count += self._thinking
        if self._parser.thinking:
            if self._closing:
                super().consume(token)
            else:
                self._think()
            return False
        markup = self._parser.markup
        self._begin_answer(markup.message_start_ids, markup.answer_start_ids)
        return token == self._parser.call_ends_reasoning_id and super().consume(token)

    def _reasoning_mask(self) -> bytes | None:
        grammar = self._calls or self._format
        return grammar.reasoning_mask if grammar and self._thinking and not self._closing else None

    def _think(self) -> None:
        self._thinking = True
        self._closing = self._budget is not None and self._reasoning_count >= self._budget
        lead = self._parser.markup.reasoning_end_ids if self._closing else ()
        self._branches = [Branch(lead=lead)]

    def _begin_answer(self, lead: tuple[int, ...], answer_opening: tuple[int, ...]) -> None:
        self._thinking = self._closing = False
        self.lead_length = len(lead + answer_opening) if self._format else 0
        self._branches = [Branch(self._calls, lead)] if self._calls else []
        if self._format:
            padding = _PADDING if self._parser.options.padded and not answer_opening else ()
            for before in (answer_opening, *map(self._parser.markup.ids, padding)):
                self._branches.append(Branch(self._format, lead + before))
        self._branches = self._branches or [Branch()]
