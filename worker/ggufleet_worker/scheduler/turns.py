"""Has decoding sequences take turns, so that each stage of a split model has a step to work on.

A step that is fed a guess cannot enter the first stage until the step that draws it has left the
last. So consecutive steps overlap only if they have different sequences.
"""

from collections.abc import Collection
from operator import attrgetter

from ggufleet_worker.scheduler.sequence import Sequence

_LEAST_COHORT = 16
"""Fewer rows take about as long as these, since a step reads all its weights for any number."""

_last_step = attrgetter("last_step")


class Turns:
    """Call `choose` for each step, and `take` if it then has any rows."""

    def __init__(self, stages: int, places: int) -> None:
        self._stages = stages
        self._places = places  # for the guesses of one step
        self._lag = 1
        self.had_prompts = False  # whether the last step did

    def choose(
        self, number: int, ready: list[Sequence], decoding: int, prompts: bool
    ) -> list[Sequence]:
        """Returns those of `ready` whose turn it is, of so many that are `decoding`.

        With `prompts` to read, even a single cohort leaves the steps between its turns to those.
        """
        cohorts = max(min(decoding // _LEAST_COHORT, self._stages), 1)
        self._lag = self._stages if prompts else cohorts
        if self._lag == 1:
            return ready
        latest = number - self._lag
        due = [each for each in ready if each.last_step <= latest or each.tokens[-1] >= 0]
        due.sort(key=_last_step)
        return due[: -(-decoding // cohorts)]

    def take(
        self, number: int, decoding: list[Sequence], chunks: Collection[Sequence]
    ) -> tuple[int, int]:
        """Returns the step's Step.first_guess and its Batch.lag. Call it before `lay_out`."""
        for sequence in (*decoding, *chunks):
            sequence.last_step = number
        self.had_prompts = bool(chunks)
        # One that was preempted may be fed a guess out of turn.
        lag = 1 if any(each.tokens[-1] < 0 for each in chunks) else self._lag
        return number % (self._stages + 1) * self._places, lag
