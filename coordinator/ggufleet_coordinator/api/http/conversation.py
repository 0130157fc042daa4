"""Builds our messages from a history that comes as blocks or items, in whatever grouping."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.errors import FieldNames


@dataclass
class _AssistantTurn:
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[api.ToolCall] = field(default_factory=list)


class Conversation:
    """Joins an assistant's consecutive reasoning, text and calls into one message.

    Each message has a `source`: the path in the client's request that an error about it names.
    """

    def __init__(self) -> None:
        self._entries: list[api.Message | _AssistantTurn] = []
        self._sources: list[str] = []

    def add(self, source: str, messages: Iterable[api.Message]) -> None:
        for message in messages:
            self._entries.append(message)
            self._sources.append(source)

    def assistant(self, source: str) -> _AssistantTurn:
        """Returns the assistant's turn to add to, which begins here unless it has begun."""
        if self._entries and isinstance(last := self._entries[-1], _AssistantTurn):
            return last
        turn = _AssistantTurn()
        self._entries.append(turn)
        self._sources.append(source)
        return turn

    def messages(self) -> list[api.Message]:
        return [
            each
            if isinstance(each, api.Message)
            else api.Message(
                role="assistant",
                content="".join(each.text),
                reasoning="".join(each.reasoning),
                tool_calls=each.calls,
            )
            for each in self._entries
        ]

    def field_names(self) -> FieldNames:
        """Of a message's fields only the role is sure to be called the same in its source."""
        sources = dict(enumerate(self._sources))
        return {r"messages\[(\d+)](?:(?=\.role)|.*)": lambda x: sources.get(int(x[1]), x[0])}
