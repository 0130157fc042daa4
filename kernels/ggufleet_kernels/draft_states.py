"""The recurrent state of a draft model, which lies beside the model's in each sequence's slot."""

import numpy as np
from numpy.typing import NDArray

from ggufleet.step import NO_SLOT, STATE, Step


class DraftStates:
    """Makes the STATE records of a draft model's passes, in the order in which they run.

    A draft model reads each sequence from its start, so it takes no snapshots. It settles where the
    model does, or as far towards that as it has read. Its runs end before the model's, so its rings
    have room for whatever the model's do.
    """

    def __init__(self, slots: int) -> None:
        self._settled = np.zeros(slots, np.int32)

    def records(self, models: NDArray[np.void], draft_pass: Step) -> NDArray[np.void]:
        """`models` has the model's own record for each run of the pass."""
        slots, begun = models["slot"], draft_pass.starts > 0
        states = np.full(len(slots) * STATE.itemsize // 4, NO_SLOT, np.int32).view(STATE)
        states["source"], states["slot"] = np.where(begun, slots, NO_SLOT), slots
        states["position"] = self._settled[slots] * begun
        ends = draft_pass.starts + draft_pass.counts
        states["settle"] = self._settled[slots] = np.minimum(models["settle"], ends)
        return states
