"""What one request has used, and when. It is read once, as its call ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from ggufleet_coordinator.workers.sequence import TokenSequence


@dataclass(eq=False, slots=True)
class Usage:
    """Times are monotonic, and None for what has not happened."""

    model: str
    arrival: float
    placed_at: float | None = None
    first_token_at: float | None = None
    prompt_tokens: int = 0
    """A prompt counts once whatever the number of choices, and only after it has been computed."""
    cached_tokens: int = 0
    _choices: Sequence[TokenSequence] = ()
    _resumed_tokens: int = 0

    def follow(self, choices: Sequence[TokenSequence]) -> None:
        """Count the tokens that `choices` gain from now on."""
        self._choices = choices
        self._resumed_tokens = sum(len(each.reply) for each in choices)

    @property
    def completion_tokens(self) -> int:
        return sum(len(each.reply) for each in self._choices) - self._resumed_tokens

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens + self.completion_tokens
