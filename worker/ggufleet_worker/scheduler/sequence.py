"""One sequence's tokens, and how far the model and the coordinator have got with them."""

from dataclasses import dataclass, field

from ggufleet.step import MAX_DRAFTS
from ggufleet_worker.kv_cache.group import CachedSequence
from ggufleet_worker.scheduler.adjustments import Adjustments


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence(CachedSequence):
    """`committed <= known <= len(tokens)` and `computed < len(tokens)` always hold.

    `tokens` holds the committed tokens, then the worker's own guesses up to `known`, then a `~i`
    for each guess that is still on the device. It grows as soon as a guess is asked for. Drafts
    are not in it until they are accepted.
    """

    stream: int
    id: int
    max_length: int
    stop_ids: frozenset[int]
    run_ahead: int
    sampling: bytes  # one SAMPLING record, but for what changes from step to step
    arrival: float = 0.0  # by time.monotonic
    adjustments: Adjustments | None = None
    masked: bool = False
    grammar_key: int = 0  # under which it shares cached masks; 0 if it uses none
    top_logprobs: int = 0
    unscored: range = range(0)  # positions whose prompt logprobs no step has been asked for yet
    prompt_top_logprobs: int = 0
    priority: int = 0
    request_id: str = ""

    prompt_length: int = field(init=False)  # all that it started with, any of the reply included
    plain: bool = field(init=False)  # whether its next row has neither adjustments nor a mask
    open_length: int = field(init=False)  # `max_length`, or as far as its masks have got
    mask: bytes = b""  # for the next token that it draws; empty if it allows everything
    mask_digest: int = 0  # of `mask`, if that is a cached one and so only a guess
    keeps_mask: bool = False  # whether `mask` is for the tokens after that one too
    known: int = field(init=False)
    epoch: int = 0
    void_through: int = 0  # its rows in steps up to this number count for nothing
    cached: int | None = None  # tokens that the prefix cache held when it was first admitted
    last_step: int = 0  # the latest that had rows of it, if the model is split
    most_drafts: int = MAX_DRAFTS
    verifying: bool = False  # whether a step in flight checks drafts for it

    def __post_init__(self) -> None:
        self.prompt_length = self.committed = self.known = len(self.tokens)
        self.plain = not self.adjustments
        self.open_length = self.prompt_length if self.masked else self.max_length

    def set_mask(self, mask: bytes, digest: int = 0) -> None:
        self.mask, self.mask_digest = mask, digest
        self.plain = not (mask or self.adjustments)

    def use_up_mask(self) -> None:
        if not self.keeps_mask:
            self.set_mask(b"")

    def is_ready(self) -> bool:
        """Whether the next token may be proposed without a command from the coordinator."""
        length = len(self.tokens)
        if self.verifying or length >= self.open_length:
            return False
        return length == self.committed or (
            length - self.committed <= self.run_ahead and self.tokens[-1] not in self.stop_ids
        )

    def draft_room(self) -> int:
        """How many drafts may follow the last token of a sequence that is ready."""
        reach = min(self.open_length - 1, self.committed + self.run_ahead)
        return min(reach - len(self.tokens), self.most_drafts)

    def reach(self) -> int:
        """How many tokens are worth computing now. A prompt is read even if it cannot go on yet."""
        length = len(self.tokens)
        if self.is_ready():
            return length
        return length - 1 if length == self.prompt_length else 0

    def has_work(self) -> bool:
        return self.reach() > self.computed

    def scored_by(self, end: int) -> range:
        """The unscored positions that the rows before `end` predict."""
        return range(self.unscored.start, min(self.unscored.stop, end + 1))
