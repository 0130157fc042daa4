"""One sequence's tokens, and how far the model and the coordinator have got with them."""

from array import array
from dataclasses import dataclass, field

from ggufleet.step import PAGE_TOKENS
from ggufleet_worker.kv_cache.page_pool import page_key, root_key
from ggufleet_worker.scheduler.adjustments import Adjustments


@dataclass(eq=False, slots=True)
class Sequence:
    """`committed <= known <= len(tokens)` and `computed < len(tokens)` always hold.

    `tokens` holds the committed tokens, then the worker's own guesses up to `known`, then a `~i`
    for each guess that is still on the device. It grows as soon as a guess is asked for.
    """

    stream: int
    id: int
    tokens: "array[int]"
    max_length: int
    stop_ids: frozenset[int]
    run_ahead: int
    sampling: bytes  # one SAMPLING record, but for what changes from step to step
    arrival: float = 0.0  # by time.monotonic
    adjustments: Adjustments | None = None
    masked: bool = False
    alternatives: int = 0
    unscored: range = range(0)  # positions whose scores no step has been asked for yet
    score_alternatives: int = 0
    cache_salt: bytes = b""
    request_id: str = ""

    prompt_length: int = field(init=False)  # all that it started with, any of the reply included
    plain: bool = field(init=False)  # whether its rows have neither adjustments nor masks
    open_length: int = field(init=False)  # `max_length`, or as far as its masks have got
    mask: bytes = b""  # for position `open_length - 1`; empty if it allows everything
    committed: int = field(init=False)
    known: int = field(init=False)
    epoch: int = 0
    void_through: int = 0  # its rows in steps up to this number count for nothing
    cached: int | None = None  # tokens that the prefix cache held when it was first admitted

    pages: "array[int]" = field(default_factory=lambda: array("i"))  # empty unless it is running
    computed: int = 0  # tokens whose keys and values are in `pages`, or on their way there
    published: int = 0  # pages that the prefix cache has been told of, or that came from it
    keys: list[bytes] = field(default_factory=list)  # of committed pages, so they never go stale

    def __post_init__(self) -> None:
        self.prompt_length = self.committed = self.known = len(self.tokens)
        self.plain = not (self.adjustments or self.masked)
        self.open_length = self.prompt_length if self.masked else self.max_length

    def is_ready(self) -> bool:
        """Whether the next token may be proposed without a word from the coordinator."""
        length = len(self.tokens)
        return length < self.open_length and (
            length == self.committed
            or (length - self.committed <= self.run_ahead and self.tokens[-1] not in self.stop_ids)
        )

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

    def extend_keys(self, pages: int) -> None:
        """Make `keys` cover at least this many pages, all of which must be committed."""
        keys, tokens = self.keys, self.tokens
        key = keys[-1] if keys else root_key(self.cache_salt)
        for start in range(len(keys) * PAGE_TOKENS, pages * PAGE_TOKENS, PAGE_TOKENS):
            key = page_key(key, tokens[start : start + PAGE_TOKENS].tobytes())
            keys.append(key)
