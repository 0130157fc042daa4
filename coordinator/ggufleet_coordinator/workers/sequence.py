"""A sequence as the workers' side of the coordinator sees it: token ids, and no text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ggufleet.errors import GgufleetError
from ggufleet.v1.worker_pb2 import Scores, Start


class TokenSequence(ABC):
    """The committed tokens of one sequence. All that a worker holds can be rebuilt from them.

    A Link reads the attributes and reports through the methods. The subclass decides what a token
    means and when the sequence ends.
    """

    def __init__(self, prompt: Sequence[int], reply: Sequence[int], start: Start) -> None:
        self.prompt = prompt
        self.reply = list(reply)
        self.length = len(prompt) + len(reply)
        """The number of tokens in the prompt and the reply together."""
        self.wanted_length = self.max_length = start.max_length
        """A worker with a shorter context than is wanted lowers `max_length` while it has it."""
        self.arithmetic = ""
        """That of the worker which last had the sequence."""
        self.start = start
        """The fields of a Start command that are the same on any worker, at any time."""
        self.mask: bytes | None = None
        """The tokens that a grammar allows next. It is None until that has been worked out."""
        self.needs_logprobs = False
        """Whether even a token that a grammar forces must be drawn, for its log-probability."""
        self.prompt_logprobs_due = range(0)
        """The positions in the prompt whose log-probabilities a worker has yet to send."""
        self.paused = False
        """While this is set the Link withholds commits, so the worker stops at its run-ahead."""
        self.ended = False
        self.cached_tokens = 0
        """How many of the prompt's tokens the prefix cache held."""
        self.on_advance: Callable[[], None] | None = None
        """Tells the request's Ticket that the reply has begun, and later that it has ended."""
        self.on_change: Callable[[], None] | None = None
        """Tells the Link or Pool that holds the sequence that it ended, got a mask or unpaused."""

    @property
    def has_reply(self) -> bool:
        """Whether it has any token of its reply, and so should keep to its `arithmetic`."""
        return bool(self.reply)

    def begin(self, cached_tokens: int) -> None:
        """A worker is about to deliver its first token. This happens again after a failover."""
        raise NotImplementedError

    def accept(self, token: int, logprob: float, top_logprobs: bytes | None, now: float) -> None:
        """Commit a token that arrived at the monotonic time `now`. It may end the sequence."""
        raise NotImplementedError

    def accept_run(self, tokens: Sequence[int], now: float) -> None:
        """The same for several with no mask or logprobs. Those past its end are dropped."""
        raise NotImplementedError

    def accept_prompt_logprobs(self, scores: Scores) -> None:
        """Take the first of `prompt_logprobs_due`. That may end the sequence."""
        raise NotImplementedError

    def count_drafts(self, position: int, drafted: int, accepted: int) -> None:  # noqa: B027
        """A worker checked so many drafts for `position` on. Their tokens are about to come."""

    def prepare_mask(self) -> None:
        """Have `mask` set, and then `on_change` called. Only a masked sequence is asked."""
        raise NotImplementedError

    def quick_mask(self) -> bytes | None:
        """Returns the next token's mask, or None if that would take long."""
        raise NotImplementedError

    def allows(self, token: int) -> bool:
        """Whether the next token's mask is sure to allow this one. It takes no mask to tell."""
        raise NotImplementedError

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as the grammar forces them and is quick to tell."""
        raise NotImplementedError

    def lose_worker(self) -> None:
        """The sequence has left its worker unfinished, and waits for another."""
        self.on_change = None

    @abstractmethod
    def fail(self, error: GgufleetError) -> None:
        """End the sequence with `error`, unless it has ended."""
