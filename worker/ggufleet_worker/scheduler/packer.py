"""Decides which inputs each step of a pooling model computes. An input runs whole, and once."""

from bisect import insort
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


@dataclass(eq=False)
class PoolingJob:
    """One InputBatch of the worker protocol, on its way through one step or several."""

    stream: int
    id: int
    tokens: Ints
    bounds: Ints  # where each input begins in `tokens`, and then their end
    first_segment_lengths: Ints
    priority: int = 0
    request_id: str = ""
    packed: int = 0  # how many of its inputs have gone into steps
    results: list[bytes] = field(default_factory=list)  # of each Piece so far

    @property
    def inputs(self) -> int:
        return len(self.bounds) - 1


class Piece(NamedTuple):
    """The inputs of one job that are in one step."""

    job: PoolingJob
    first: int
    end: int

    @property
    def inputs(self) -> int:
        return self.end - self.first

    @property
    def arrays(self) -> tuple[Ints, Ints, Ints]:
        """Its tokens, and for each input its length and that of its first segment."""
        job, first, end = self
        bounds = job.bounds[first : end + 1]
        tokens = job.tokens[bounds[0] : bounds[-1]]
        return tokens, bounds[1:] - bounds[:-1], job.first_segment_lengths[first:end]


class Packer:
    """Serves jobs by priority and then by arrival. An input longer than a step runs alone."""

    def __init__(self, batch_tokens: int, batch_inputs: int) -> None:
        self._batch_tokens, self._batch_inputs = batch_tokens, batch_inputs
        self._queue: list[PoolingJob] = []
        self.waiting = 0  # inputs

    def add(self, job: PoolingJob) -> None:
        insort(self._queue, job, key=lambda each: -each.priority)
        self.waiting += job.inputs

    def remove(self, job: PoolingJob) -> None:
        """Drops those of the job's inputs that are in no step yet."""
        if job.packed < job.inputs:
            self._queue.remove(job)
            self.waiting -= job.inputs - job.packed

    def pack(self) -> list[Piece]:
        """The next step, which is empty only if nothing waits."""
        pieces: list[Piece] = []
        rows, inputs = self._batch_tokens, self._batch_inputs  # that the step has left
        while self._queue:
            job = self._queue[0]
            first, begin = job.packed, int(job.bounds[job.packed])
            end = min(int(job.bounds.searchsorted(begin + rows, "right")) - 1, first + inputs)
            if end <= first and pieces:
                break
            job.packed = end = max(end, first + 1)
            pieces.append(Piece(job, first, end))
            rows, inputs = rows - (int(job.bounds[end]) - begin), inputs - (end - first)
            self.waiting -= end - first
            if end == job.inputs:
                del self._queue[0]
        return pieces
