"""Mishaps for a worker on any back end. A worker's prelude calls them before it starts."""

import itertools
import os
import signal
import time
from collections import deque
from dataclasses import replace

import numpy as np

from ggufleet_worker.engine.engine import Engine

WRONG_TOKEN = 65
WRONG_EVERY = 7  # positions


def guess_wrongly():
    """The worker will guess wrongly now and then, and run ahead on that guess."""
    _before_serving(_spoil_guesses)


def die_after(steps):
    """The worker will be killed as it starts the step after that many."""

    def doom(backend):
        submit, numbers = backend.submit, itertools.count()

        def fatal_submit(step):
            if next(numbers) == steps:
                signal.raise_signal(signal.SIGKILL)
            submit(step)

        backend.submit = fatal_submit

    _before_serving(doom)


def hold_after(steps, flag):
    """The worker's later steps will seem to go on for as long as the file `flag` exists."""

    def slow_down(backend):
        submit, numbers = backend.submit, itertools.count()

        def held_submit(step):
            while next(numbers) >= steps and os.path.exists(flag):
                time.sleep(0.01)
            submit(step)

        backend.submit, backend.progress = held_submit, time.monotonic

    _before_serving(slow_down)


def _before_serving(change):
    run = Engine.run

    def changed_run(engine):
        change(engine.backend)
        run(engine)

    Engine.run = changed_run


def _spoil_guesses(backend):
    submit, collect, steps = backend.submit, backend.collect, deque()

    def spoiled_submit(step):
        first_rows = step.counts.cumsum() - step.counts
        positions = np.arange(len(step.tokens)) + (step.starts - first_rows).repeat(step.counts)
        wrong = (step.tokens < 0) & (positions % WRONG_EVERY == 0)
        steps.append(step)
        submit(replace(step, tokens=np.where(wrong, np.int32(WRONG_TOKEN), step.tokens)))

    def spoiled_collect():
        sampling, proposals = steps.popleft().sampling, collect().copy()
        wrong = (sampling["position"] % WRONG_EVERY == 0) & (sampling["forced"] == 0)
        proposals["guess"][wrong] = WRONG_TOKEN
        return proposals

    backend.submit, backend.collect = spoiled_submit, spoiled_collect
