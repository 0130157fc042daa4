"""Splits the assistant's turn into reasoning, content and calls of tools as its tokens arrive."""

import hashlib
import string
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ggufleet_coordinator.text.reply import ReplyText
from ggufleet_coordinator.tool_calls.markup import Markup
from ggufleet_coordinator.tool_calls.split import Splitter
from ggufleet_coordinator.tool_calls.styles import ID_LENGTH

_ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str  # a JSON object, as the model wrote it


class TurnParser(ReplyText):
    """A chat's ReplyText: `push` and `flush` return its content, in which alone stops are sought.

    A call of one of `tools` (their names) joins `calls` once it is whole and valid. Any other
    markup is content. White space next to think tags and calls belongs to them.

    `constrained` says that a grammar governs the answer. It is to see each token pushed while
    `thinking` is false, but for a first token that is `think_id`, which its mask should allow.
    Without tools, the content is then exactly the text of those tokens.
    """

    def __init__(
        self,
        markup: Markup,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        *,
        tools: Collection[str] = (),
        seed: int = 0,
        choice: int = 0,
        constrained: bool = False,
    ) -> None:
        super().__init__(markup.tokenizer, stops, constrained=constrained)
        tags = markup.think_tags
        if tags and markup.prompt_ends_with(prompt, tags[1]):
            tags = None
        opened = tags is not None and markup.prompt_ends_with(prompt, tags[0])
        self.think_id = markup.think_id if tags and not opened else None
        """The token with which the reply may open its reasoning, if there is one."""
        if constrained and not opened and self.think_id is None:
            tags = None
        syntax = markup.call_style.syntax if tools and markup.call_style else None
        self._splitter = Splitter(
            tags, syntax, tools, self._sieve, thinking=opened, constrained=constrained
        )
        if tags or syntax:
            self._sieve = self._splitter
        self._token_bytes = markup.token_bytes_with_calls if syntax else markup.token_bytes
        self._prompt, self._salt = prompt, f"{seed} {choice}"
        self._calls: list[ToolCall] = []

    @property
    def thinking(self) -> bool:
        """Whether the next token is reasoning. Once that has ended, it does not begin again."""
        return self._splitter.thinking

    @property
    def calls(self) -> list[ToolCall]:
        """All the calls so far."""
        for name, arguments in self._splitter.calls[len(self._calls) :]:
            index = len(self._calls)
            if index == 0:  # the prompt keeps one seed's ids apart from turn to turn
                self._salt += hashlib.sha256(array("I", self._prompt)).hexdigest()
            digest = hashlib.sha256(f"{self._salt} {index}".encode()).digest()[:ID_LENGTH]
            id_ = "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)
            self._calls.append(ToolCall(index, id_, name, arguments))
        return self._calls

    def take_reasoning(self) -> str:
        """The reasoning that has come since this was last called."""
        text = "".join(self._splitter.reasoning)
        self._splitter.reasoning.clear()
        return text

    def flush(self) -> str:
        """At the reply's end, the content held back. It may add reasoning, and may set `stop`."""
        text = super().flush()
        self.stop = self.stop or self._splitter.stop
        return text
