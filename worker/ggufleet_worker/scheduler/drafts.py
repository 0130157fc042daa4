"""What the scheduler knows of speculation. ggufleet_worker.speculation decides what to draft."""

from collections.abc import Sequence as Tokens
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ggufleet.step import Drafting
from ggufleet_worker.scheduler.sequence import Sequence


@dataclass(slots=True)
class Draft:
    """Rows to add after a decoding sequence's last token. The scheduler may lower `length`."""

    sequence: Sequence
    drafter: str
    length: int
    gain: float  # in tokens: those that it should yield, less those that its rows' time would
    tokens: Tokens[int] = ()  # at least `length`, or none if the back end fills them in
    backlog: int = 0  # earlier tokens that a draft model reads in this step, even with no `length`
    accepted: int = 0  # once its step is read


class Offer(NamedTuple):
    """A sequence with drafts cannot go on until their step is read, since its length is unknown."""

    drafts: list[Draft]
    awaited: bool  # whether the next step waits for that; if not, these sequences sit it out


NO_OFFER = Offer([], False)


class Speculation(Protocol):
    def offer(self, decoding: list[Sequence]) -> Offer:
        """Drafts for some of these, the best first."""

    def drafting(self, runs: list[Sequence], drafts: list[Draft]) -> Drafting | None:
        """The back end's part in a step of these runs. Call it before they count as computed."""

    def review(self, draft: Draft, accepted: int) -> None:
        """The model drew so many of the draft's tokens, and the sequence now has them."""

    def forget(self, sequence: Sequence, length: int) -> None:
        """It keeps `length` tokens, of which the last may change. With 0, it has left the cache."""
