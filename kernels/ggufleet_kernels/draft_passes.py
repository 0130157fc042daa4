"""Turns a step's Drafting into passes of the drafter, each a step of its own.

A back end keeps an array of guesses, into which a token `~i` points. The model's fill the first
Capacity.samples places and drafts the places after those, so no draft has to reach the host before
the next pass, or the model, reads it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import Drafting, Step
from ggufleet_kernels.drafter import Drafter

Ints = NDArray[np.int32]

NO_DRAFTS: Ints = np.empty(0, np.int32)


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
    """

    def __init__(self, step: Step, drafter: Drafter | None, first_draft: int) -> None:
        assert step.drafting
        assert drafter, "a step asks for drafts, and no drafter was compiled"
        self._vocabulary = drafter.vocabulary
        self._step, self._drafting = step, step.drafting
        self._first_rows = step.counts.cumsum(dtype=np.int32) - step.counts
        self._first_draft = first_draft
        self._tokens = step.tokens.copy()

    def __iter__(self) -> Iterator[tuple[Step, int]]:
        """Yields each pass, with the place of its first guess."""
        step, counts = self._step, self._drafting.counts
        proposals = np.empty(len(step.tokens), np.intp)
        proposals[step.sampled_rows] = np.arange(len(step.sampled_rows))
        place = self._first_draft
        for depth in range(max(counts.max(), 1)):
            (runs,) = (counts > depth).nonzero()
            rows = self._first_rows[runs] + depth
            sampling = step.sampling[proposals[rows]]
            # The rows before this one in a pass are another sequence's, so penalties skip them.
            np.minimum(sampling["input_in_reply"], 1, out=sampling["input_in_reply"])
            sampling["alternatives"] = 0
            each = Step(
                tokens=self._tokens[rows],
                counts=np.ones(len(runs), np.int32),
                starts=step.starts[runs] + depth,
                pages=step.pages,
                page_offsets=step.page_offsets[runs],
                sampled_rows=np.arange(len(runs), dtype=np.int32),
                sampling=sampling,
                adjustments=step.adjustments,
                masks=step.masks,
                drafting=Drafting(NO_DRAFTS, lanes_of(step)[runs]),
            )
            if depth == 0 and len(self._drafting.backlog):
                each = self._after_backlog(each, runs)
            yield _clamped(each, self._vocabulary) if self._vocabulary else each, place
            self._tokens[rows + 1] = ~(place + np.arange(len(runs)))
            place += len(runs)

    def drafted_step(self) -> tuple[Step, Ints]:
        """Returns the model's step once all passes are made, and the places of its drafts."""
        places = ~self._tokens
        return replace(self._step, tokens=self._tokens), places[places >= self._first_draft]

    def _after_backlog(self, first: Step, drafting_runs: NDArray[np.intp]) -> Step:
        """Returns the first pass, with each sequence's backlog before any row that it has there."""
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
        )


def _clamped(step: Step, vocabulary: int) -> Step:
    """Returns the step with the drafter's last token in place of any past it."""
    adjustments = step.adjustments.copy()
    adjustments["token"] = np.minimum(adjustments["token"], vocabulary - 1)
    return replace(step, tokens=np.minimum(step.tokens, vocabulary - 1), adjustments=adjustments)
