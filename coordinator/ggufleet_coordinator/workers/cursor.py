"""How far a sequence has come with its worker: which proposals count, and what is owed for them."""

import logging
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggufleet.rpc.status import INTERNAL_ERROR, ServerError
from ggufleet.sampling import NO_TOKEN, SAMPLING, choose, pack_sampling
from ggufleet.v1 import worker_pb2 as wire
from ggufleet_coordinator.metrics import ModelMetrics
from ggufleet_coordinator.workers.masking import Masking
from ggufleet_coordinator.workers.sequence import TokenSequence

log = logging.getLogger(__name__)

COMMIT_SECONDS = 0.05
"""The longest that a commit waits. A worker need not use all of the run-ahead that it is given."""

_SHORTEST_RUN = 3
"""Fewer rows of a sequence are judged faster one by one."""

_NO_SAMPLING = bytes(SAMPLING.itemsize)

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
    mask_digests: list[int]
    now: float


class Terms(NamedTuple):
    """What a Link has decided for one sequence."""

    id: int
    commit_after: int
    """A commit is urgent once it covers this many tokens."""
    grammar_runs_ahead: bool
    exclusive: bool
    grammar_drafts: bool = False


def draw_rows(
    cursors: "Sequence[Cursor | None]",
    epochs: list[int],
    positions: list[int],
    records: NDArray[np.void],
    totals: list[float],
    mask_digests: list[int],
    alternatives: Mapping[int, bytes],
) -> Rows:
    """Draw the binding token of every row. One whose sequence has left has no cursor."""
    settings = bytearray().join([each.sampling if each else _NO_SAMPLING for each in cursors])
    sampling = np.frombuffer(settings, SAMPLING)
    sampling["position"] = positions
    tokens, logprobs = choose(records, sampling)
    drawn = records["guess"].tolist(), tokens.tolist(), logprobs.tolist()
    now = time.monotonic()
    return Rows(epochs, positions, *drawn, alternatives, records, totals, mask_digests, now)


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
        start = sequence.start
        self.sampling = pack_sampling(
            start.noise_key, start.temperature, start.top_k, start.top_p, start.min_p
        )
        """The sequence's SAMPLING record, in which each row fills in the position."""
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
        sequence = self._sequence
        try:
            if tokens := self._plain_tokens(run, rows):
                sequence.accept_run(tokens, rows.now)
            elif self._take_each(run, rows):
                return True
        except ProtocolError:
            raise
        except Exception:
            log.exception("a reply failed at the token ids %s", [rows.tokens[row] for row in run])
            sequence.fail(ServerError(INTERNAL_ERROR))
        return sequence.length - self._committed >= self._commit_after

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

    def _plain_tokens(self, run: Sequence[int], rows: Rows) -> tuple[int, ...]:
        """Returns the rows' tokens, unless any of them needs more than to be accepted."""
        sequence, count = self._sequence, len(run)
        if count < _SHORTEST_RUN or self._masking or sequence.needs_logprobs or sequence.ended:
            return ()
        pick = itemgetter(*run)
        tokens: tuple[int, ...] = pick(rows.tokens)
        plain = (
            tokens == pick(rows.guesses)
            and NO_TOKEN not in tokens
            and pick(rows.epochs).count(self._epoch) == count
            and pick(rows.positions) == tuple(range(sequence.length, sequence.length + count))
        )
        return tokens if plain else ()

    def _take_each(self, run: Sequence[int], rows: Rows) -> bool:
        """Returns whether the worker is owed a rewind or a grammar's draft."""
        sequence, masking, urgent = self._sequence, self._masking, False
        epochs, positions, guesses, tokens, logprobs, alternatives, *_, now = rows
        records, totals, digests = rows.records, rows.totals, rows.mask_digests
        for row in run:
            guess, token = guesses[row], tokens[row]
            if epochs[row] != self._epoch or sequence.ended:
                if masking:
                    masking.skip()
                continue
            if positions[row] != sequence.length:
                raise ProtocolError(f"it proposed position {positions[row]} out of order")
            if guess == NO_TOKEN:
                sequence.fail(ServerError("the model's logits are not finite for this request"))
                continue
            if masking and not masking.holds(records[row], totals[row], token, digests[row]):
                self._epoch += 1
                self._metrics.grammar_misses.inc()
                masking.advance(now)
                continue
            if digests[row]:
                self._metrics.grammar_corrections.inc()
            top_logprobs = alternatives.get(row) if alternatives else None
            sequence.accept(token, logprobs[row], top_logprobs, now)
            if masking:
                masking.advance(now)
            if token != guess:
                self._epoch += 1
                self._overruled = urgent = True
                self._metrics.rewinds.inc()
        return urgent or bool(masking and masking.has_draft())
