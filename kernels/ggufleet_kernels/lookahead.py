"""Passes of an MTP block that keep a GPU busy while the host reads a step and makes the next."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from ggufleet.step import MAX_DRAFTS, PAGE_TOKENS, Drafting, Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.draft_passes import NO_DRAFTS, Ints, for_a_pass, lanes_of, proposals_of
from ggufleet_kernels.drafter import Drafter

_MOST_ROWS = 32  # A pass of more takes longer than the host does.
_MOST_PASSES = 3  # These outlast the host, and the next step may not want more drafts.


class LaterPass(NamedTuple):
    rows: Ints  # of Lookahead.later
    tokens: Ints  # that they read
    first_guess: int


class _Run(NamedTuple):
    """A run with drafts, and the positions at which its Lookahead has rows."""

    number: int  # among the step's
    lane: int
    proposal: int  # its first
    drafts: int
    first: range
    later: range


class Lookahead:
    """Draws the drafts of the step after one with drafts, before the scheduler asks for them.

    A run goes on from one of its guesses, and which is known only once the step has ended. A pass
    takes as long for a few rows as for one, so the `first` draws a draft after each guess, and is
    queued behind the step. Later passes would overwrite each other's keys that way. So `later` has
    a row for each position that they may reach, to be laid out while the step runs, and
    `later_passes` has only to pick from those.

    If the next step starts elsewhere or has fewer drafts, that costs time and nothing else.
    """

    def __init__(self, step: Step, capacity: Capacity) -> None:
        self._step, self._runs = step, list(_runs(step, capacity.context))
        guesses = [run.proposal + i for run in self._runs for i in range(len(run.first))]
        self.first = self._pass([(run, run.first) for run in self._runs], guesses)
        self.first_guess, self._later_guess = 2 * capacity.samples, 3 * capacity.samples
        rows = [(run, range(at, at + 1)) for run in self._runs for at in run.later]
        self.later = self._pass(rows, None) if rows else None
        self.drawn: dict[tuple[int, int], list[int]] = {}
        """For DraftPasses, once `later_passes` has ended."""

    @staticmethod
    def pays(step: Step, drafter: Drafter | None) -> bool:
        if not (drafter and drafter.follows and step.drafting):
            return False
        counts = step.drafting.counts
        return bool(0 < counts.sum() + np.count_nonzero(counts) <= _MOST_ROWS)

    def later_passes(self, guesses: list[int], drafts: list[int]) -> Iterator[LaterPass]:
        """Takes the step's results: the guess of each proposal, and Backend.drafts."""
        going, unread = [], iter(drafts)
        place, row = self.first_guess, 0
        for run in self._runs:
            own, accepted = [*islice(unread, run.drafts)], 0
            while accepted < run.drafts and own[accepted] == guesses[run.proposal + accepted]:
                accepted += 1
            if accepted < len(run.first):
                places = self.drawn[run.lane, run.first[accepted]] = [place + accepted]
                # Accepted tokens are not committed yet, so they use up room for drafts.
                depth = min(run.drafts, _MOST_PASSES, MAX_DRAFTS - accepted)
                going.append(
                    (places, range(row, row + len(run.later))[accepted:][: max(depth - 1, 0)])
                )
            place, row = place + len(run.first), row + len(run.later)

        place = self._later_guess
        while going := [(places, rows) for places, rows in going if len(places) <= len(rows)]:
            picked = np.array([rows[len(places) - 1] for places, rows in going], np.int32)
            yield LaterPass(picked, np.array([~places[-1] for places, _ in going], np.int32), place)
            for places, _ in going:
                places.append(place)
                place += 1

    def _pass(self, runs: list[tuple[_Run, range]], guesses: list[int] | None) -> Step:
        """With `guesses` it reads those and the model's hidden states, and else the block's own."""
        step = self._step
        positions = [position for _, own in runs for position in own]
        last_rows = [run.proposal + run.drafts for run, own in runs for _ in own]
        sampling = for_a_pass(step.sampling[last_rows])
        sampling["position"] = np.add(positions, 1)
        lanes = np.array([run.lane for run, _ in runs], np.int32)
        return Step(
            tokens=~np.array(guesses or [~0] * len(positions), np.int32),
            counts=np.array([len(own) for _, own in runs], np.int32),
            starts=np.array([own.start for _, own in runs], np.int32),
            pages=step.pages,
            page_offsets=step.page_offsets[[run.number for run, _ in runs]],
            sampled_rows=np.arange(len(positions), dtype=np.int32),
            sampling=sampling,
            adjustments=step.adjustments,
            masks=step.masks,
            drafting=Drafting(NO_DRAFTS, lanes if guesses else ~lanes),
        )


def _runs(step: Step, context: int) -> Iterator[_Run]:
    assert step.drafting
    (numbers,) = step.drafting.counts.nonzero()
    proposals = proposals_of(step)[(step.counts.cumsum() - step.counts)[numbers]]
    columns = lanes_of(step)[numbers], step.drafting.counts[numbers], step.starts[numbers]
    for number, proposal, lane, drafts, start in np.array(
        (numbers, proposals, *columns)
    ).T.tolist():
        end = start + 1 + drafts
        paged = min(end + -end % PAGE_TOKENS, context)  # Its page table goes no further.
        passes = min(drafts, _MOST_PASSES)
        later = range(start + 2, min(end + passes, paged)) if passes > 1 else range(0)
        yield _Run(number, lane, proposal, drafts, range(start + 1, min(end + 1, paged)), later)
