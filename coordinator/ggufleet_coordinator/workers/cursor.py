"""How far a sequence has come with its worker: which proposals count, and what is owed for them."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggufleet.rpc.status import INTERNAL_ERROR, ServerError
from ggufleet.sampling import NO_TOKEN
from ggufleet.v1 import worker_pb2 as wire
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.workers.masking import Masking
from ggufleet_coordinator.workers.sequence import TokenSequence

log = logging.getLogger(__name__)

COMMIT_SECONDS = 0.05
"""The longest that a commit waits. A worker need not use all of the run-ahead that it is given."""

_Key = TypeVar("_Key", bound=Hashable)


class ProtocolError(Exception):
    """A worker said what cannot be true, so nothing more that it says is trusted."""


class Rows(NamedTuple):
    """The columns of some Proposals, and the monotonic time that they came.

    A tuple for each row would set off the garbage collector several times in a large event.
    """

    epochs: list[int]
    positions: list[int]
    guesses: list[int]
    tokens: list[int]
    """Those that the coordinator drew."""
    logprobs: list[float]
    alternatives: Mapping[int, bytes]
    """Packed top logprobs, for the rows that have any."""
    records: NDArray[np.void]
    totals: list[float]
    now: float


class Terms(NamedTuple):
    """What a Link has decided for one sequence."""

    id: int
    commit_after: int
    """A commit is urgent once it covers this many tokens."""
    grammar_runs_ahead: bool
    exclusive: bool
    grammar_drafts: bool = False


def group_rows(keys: Sequence[_Key]) -> dict[_Key, list[int]]:
    """Returns the indexes at which each key stands."""
    runs = defaultdict[_Key, list[int]](list)
    for row, key in enumerate(keys):
        runs[key].append(row)
    return runs


class Cursor:
    """Lasts for as long as its sequence stays on one worker."""

    ready = True
    """Whether the sequence has all of its tokens, so that its Start may be sent."""

    def __init__(self, sequence: TokenSequence, terms: Terms, metrics: ModelMetrics) -> None:
        self._sequence = sequence
        self._id, self._commit_after, runs_ahead, self._exclusive, drafts = terms
        self._metrics = metrics
        self._committed = sequence.length
        """How many of its tokens the worker knows to be final."""
        self._epoch = 0
        self._overruled = False
        """Whether its last token replaces a guess, and the worker has yet to be told."""
        self._masking = None
        if sequence.start.masked and sequence.length < sequence.max_length:
            self._masking = Masking(sequence, may_run_ahead=runs_ahead, drafts=drafts)
            sequence.prepare_mask()

    def take(self, run: Sequence[int], rows: Rows) -> bool:
        """Give the sequence its rows' tokens that hold. Returns whether `settle` is urgent."""
        sequence, masking, urgent = self._sequence, self._masking, False
        epochs, positions, guesses, tokens, logprobs, alternatives, records, totals, now = rows
        try:
            for row in run:
                guess, token = guesses[row], tokens[row]
                if epochs[row] != self._epoch or sequence.ended:
                    continue
                if positions[row] != sequence.length:
                    raise ProtocolError(f"it proposed position {positions[row]} out of order")
                if guess == NO_TOKEN:
                    sequence.fail(ServerError("the model's logits are not finite for this request"))
                    continue
                if masking and not masking.holds(records, totals, row, token):
                    self._epoch += 1
                    self._metrics.grammar_misses.inc()
                    masking.advance(now)
                    continue
                top_logprobs = alternatives.get(row) if alternatives else None
                sequence.accept(token, logprobs[row], top_logprobs, now)
                if masking:
                    masking.advance(now)
                if token != guess:
                    self._epoch += 1
                    self._overruled = urgent = True
                    self._metrics.rewinds.inc()
            urgent = urgent or bool(masking and masking.has_draft())
        except ProtocolError:
            raise
        except Exception:
            log.exception("a reply failed at token id %d", token)
            sequence.fail(ServerError(INTERNAL_ERROR))
        return urgent or sequence.length - self._committed >= self._commit_after

    def settle(self, commands: wire.AttachRequest) -> None:
        """Tell the worker which tokens are final, so that it can run on and cache them."""
        sequence, masking = self._sequence, self._masking
        # A crash suspect is never paused, since the whole worker would wait for its reader.
        if sequence.paused and not (sequence.ended or self._exclusive):
            return
        forced = len(masking.forced) if masking else 0  # These go with the next mask.
        length = sequence.length - forced
        if self._overruled:
            token = sequence.reply[-1 - forced]
            commands.rewinds.add(id=self._id, epoch=self._epoch, position=length - 1, token=token)
        elif length > self._committed:
            commands.commit_ids.append(self._id)
            commands.commit_lengths.append(length)
        self._committed, self._overruled = length, False
        if masking and not sequence.ended and masking.add_mask(self._id, self._epoch, commands):
            self._committed = sequence.length
        if masking:
            masking.add_draft(self._id, commands)
