"""Reduces a step's logits to proposals, by ggufleet.sampling and one native kernel."""

import numpy as np
from numpy.typing import NDArray

from ggufleet.sampling import PROPOSAL, propose
from ggufleet.step import Step
from ggufleet_kernels.cpu.native.instructions import InstructionSet
from ggufleet_kernels.cpu.native.screen import screen
from ggufleet_kernels.cpu.pool import Pool
from ggufleet_kernels.cpu.program import Call, load
from ggufleet_kernels.weights import Floats


class Proposer:
    """Divides the sampled rows among a pool's threads."""

    def __init__(self, pool: Pool, instructions: InstructionSet) -> None:
        self._pool = pool
        example = _screening(np.uint64(0), np.empty(0, np.float32), 0.0, np.empty(0, np.int32))
        self._screen = load(example.kernel, instructions)

    def propose(self, logits: Floats, step: Step, tokens: NDArray[np.int32]) -> NDArray[np.void]:
        """`tokens` has the input token of each of the step's rows."""
        proposals = np.empty(len(step.sampled_rows), PROPOSAL)
        shared = step.adjustments, step.masks, self.screen

        def propose_row(index: int) -> None:
            row = slice(index, index + 1)
            inputs = tokens[None, : step.sampled_rows[index] + 1]
            with np.errstate(all="ignore"):  # a row that stops being finite is reported as NO_TOKEN
                proposals[row] = propose(logits[row], step.sampling[row], inputs, *shared)

        self._pool.map(propose_row, len(proposals))
        return proposals

    def screen(self, key: np.uint64, weights: Floats, bound: float) -> NDArray[np.int32]:
        """A ggufleet.sampling.Screen."""
        out = np.empty(1 + len(weights), np.int32)
        call = _screening(key, weights, bound, out)
        self._screen(call.slots.ctypes.data, 0, 1, 0)
        return out[1 : 1 + out[0]]


def _screening(key: np.uint64, weights: Floats, bound: float, out: NDArray[np.int32]) -> Call:
    signed = int(key.view(np.int64))
    return Call(screen, key=signed, weights=weights, tokens=len(weights), bound=bound, out=out)
