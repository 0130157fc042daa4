"""Turns a step's Drafting into passes of the drafter, each a step of its own.

A back end keeps an array of guesses, into which a token `~i` points. The model's fill the first
Capacity.samples places, drafts as many after those, and a Lookahead's the other half. So no draft
has to reach the host before the next pass, or the model, reads it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import Drafting, Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.draft_states import DraftStates
from ggufleet_kernels.drafter import Drafter

Ints = NDArray[np.int32]
Runs = NDArray[np.intp]  # indexes into a step's sequences
Drawn = Mapping[tuple[int, int], list[int]]
"""The places of a run's first drafts, by its lane and the position of the token before them."""

NO_DRAFTS: Ints = np.empty(0, np.int32)


def guess_places(capacity: Capacity) -> int:
    return 4 * capacity.samples


def lanes_of(step: Step) -> Ints:
    """Returns each run's lane. A step that names none, such as the warm-up, takes the first."""
    if step.drafting and len(step.drafting.lanes):
        return step.drafting.lanes
    return np.arange(len(step.counts), dtype=np.int32)


def needs_passes(step: Step) -> bool:
    drafting = step.drafting
    return drafting is not None and bool(len(drafting.backlog) or drafting.counts.any())


class DraftPasses:
    """Pass j draws the j-th draft of each run that has so many. The first also reads any backlog.

    Passes are made one at a time, so that a device can run each while the host makes the next.
    A run leaves out those whose drafts the Lookahead of the step just before has `drawn`.
    """

    def __init__(
        self,
        step: Step,
        drafter: Drafter | None,
        first_draft: int,
        states: DraftStates,
        drawn: Drawn | None = None,
    ) -> None:
        assert step.drafting
        assert drafter, "a step asks for drafts, and no drafter was compiled"
        self._vocabulary = drafter.vocabulary
        self._states = states if drafter.recurrent else None
        self._step, self._drafting = step, step.drafting
        self._first_rows = step.counts.cumsum(dtype=np.int32) - step.counts
        self._first_draft = first_draft
        self._tokens = step.tokens.copy()
        self._drawn = np.zeros(len(step.counts), np.int32)  # how many drafts each run has
        if drawn:
            counts, lanes = step.drafting.counts, lanes_of(step)
            for run in counts.nonzero()[0].tolist():
                places = drawn.get((lanes[run], step.starts[run]), [])[: counts[run]]
                for row, place in enumerate(places, self._first_rows[run] + 1):
                    self._tokens[row] = ~place
                self._drawn[run] = len(places)

    def __iter__(self) -> Iterator[tuple[Step, int]]:
        """Yields each pass, with the place of its first guess."""
        step, counts = self._step, self._drafting.counts
        backlog = len(self._drafting.backlog)
        if not (backlog or np.count_nonzero(counts > self._drawn)):
            return
        proposals, lanes, place = proposals_of(step), lanes_of(step), self._first_draft
        for depth in range(max(counts.max(), 1)):
            (runs,) = ((self._drawn <= depth) & (depth < counts)).nonzero()
            if not (len(runs) or (depth == 0 and backlog)):
                continue
            rows = self._first_rows[runs] + depth
            each = Step(
                tokens=self._tokens[rows],
                counts=np.ones(len(runs), np.int32),
                starts=step.starts[runs] + depth,
                pages=step.pages,
                page_offsets=step.page_offsets[runs],
                sampled_rows=np.arange(len(runs), dtype=np.int32),
                sampling=for_a_pass(step.sampling[proposals[rows]]),
                adjustments=step.adjustments,
                masks=step.masks,
                drafting=Drafting(NO_DRAFTS, ~lanes[runs] if depth else lanes[runs]),
            )
            reading = runs
            if depth == 0 and backlog:
                each, reading = self._after_backlog(each, runs)
            if self._states:
                each = replace(each, states=self._states.records(step.states[reading], each))
            yield _clamped(each, self._vocabulary) if self._vocabulary else each, place
            self._tokens[rows + 1] = ~(place + np.arange(len(runs)))
            place += len(runs)

    def drafted_step(self) -> tuple[Step, Ints]:
        """Returns the model's step once all passes are made, and the places of its drafts."""
        places = ~self._tokens
        return replace(self._step, tokens=self._tokens), places[places >= self._first_draft]

    def _after_backlog(self, first: Step, drafting_runs: Runs) -> tuple[Step, Runs]:
        """Puts each sequence's backlog in the first pass. Returns that, and whose runs it has."""
        step, drafting = self._step, self._drafting
        behind = drafting.backlog_counts
        counts = behind + (drafting.counts > 0)
        (runs,) = counts.nonzero()
        return replace(
            first,
            tokens=np.insert(drafting.backlog, behind.cumsum()[drafting_runs], first.tokens),
            counts=counts[runs],
            starts=np.where(behind, drafting.backlog_starts, step.starts)[runs],
            page_offsets=step.page_offsets[runs],
            sampled_rows=counts.cumsum(dtype=np.int32)[drafting_runs] - 1,
            drafting=None,
        ), runs


def proposals_of(step: Step) -> Ints:
    """Returns the proposal of each row that is sampled."""
    proposals = np.empty(len(step.tokens), np.int32)
    proposals[step.sampled_rows] = np.arange(len(step.sampled_rows))
    return proposals


def for_a_pass(sampling: NDArray[np.void]) -> NDArray[np.void]:
    """Changes `sampling` in place. A pass lacks a row's earlier drafts, so penalties skip them."""
    np.minimum(sampling["input_in_reply"], 1, out=sampling["input_in_reply"])
    sampling["alternatives"] = 0
    return sampling


def _clamped(step: Step, vocabulary: int) -> Step:
    """Returns the step with the drafter's last token in place of any past it."""
    adjustments = step.adjustments.copy()
    adjustments["token"] = np.minimum(adjustments["token"], vocabulary - 1)
    return replace(step, tokens=np.minimum(step.tokens, vocabulary - 1), adjustments=adjustments)
