"""What a worker needs from a device."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout, PageGroup
from ggufleet.sampling import make_sampling
from ggufleet.step import NO_SLOT, STATE, Step
from ggufleet_kernels.drafter import Drafter
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.processor import Processors
from ggufleet_kernels.weights import Floats

KvType = Literal["f16", "q8_0"]
"""How keys and values are stored.

With q8_0, every 32 elements of a head share an fp16 `d = max(abs(x)) / 127`. An element is stored
as the int8 nearest to `x / d`, and read as `d` times that. Heads must be a multiple of 32 wide.
"""


@dataclass(frozen=True)
class Capacity:
    """The most that a back end will be asked for. It sizes every buffer from this, once."""

    context: int  # tokens in a sequence
    batch_tokens: int  # rows in a step
    sequences: int  # runs in a step
    kv_tokens: int | None = None  # None: as many as could be used and `memory_fraction` allows
    memory_fraction: float = 0.9  # of the memory that was free at the start
    kv_type: KvType = "f16"
    least_kv_tokens: int = 1  # with room for fewer, `compile` may refuse the model at once
    state_slots: int | None = None  # of recurrent state; None: as CacheShape.within decides
    drafts: int = 0  # in a run, up to ggufleet.step.MAX_DRAFTS
    stages: int = 1  # that the model is split into
    groups: tuple[PageGroup, ...] | None = None  # the whole model's, if this is for one stage

    @property
    def flights(self) -> int:
        """Steps that may be uncollected: one for each stage to work on, and the next."""
        return self.stages + 1

    @property
    def samples(self) -> int:
        """Sampled rows in a step: one for each run, or all those of one run with drafts."""
        return min(max(self.sequences, self.drafts + 1), self.batch_tokens)


class Backend(Protocol):
    """Runs one model. The thread that opened it makes the calls, but where noted.

    Call `compile`, `upload` and `warm_up` once each, in that order. Failures are DeviceErrors.
    """

    @property
    def description(self) -> str:
        """The device in words, for people to read."""

    @property
    def processors(self) -> Processors:
        """What it computes on. This is known once it has compiled."""

    @property
    def gpu_uuid(self) -> str | None:
        """As nvidia-smi gives it, less the prefix. None on a CPU."""

    def compile(self, forward: Forward, capacity: Capacity, drafter: Drafter | None = None) -> None:
        """Learn the weights and shapes of the model and any drafter, and build their code."""

    def upload(self) -> None:
        """Put the weights where the code reads them."""

    def warm_up(self) -> CacheLayout:
        """Make the KV cache and any recurrent state, and run the code once."""

    def submit(self, step: Step) -> None:
        """Start a step. At most Capacity.flights may be uncollected."""

    def collect(self) -> NDArray[np.void]:
        """Wait for the oldest uncollected step, and return its PROPOSAL records."""

    def drafts(self) -> NDArray[np.int32]:
        """The tokens that the drafter put in the step last collected, in the order of its rows."""

    def progress(self) -> object:
        """A value that changes with every layer, where a step may be slow. Any thread may ask."""

    def logits(self) -> Floats:
        """[proposal, token] of the last step, once every step is collected.

        After a step with an MTP block's drafts, they may be the block's own.
        """

    def memory(self) -> dict[str, int]:
        """Bytes by purpose: weights, kv_cache, workspace and, if there is any, recurrent_state.

        Any thread may ask, and it never waits for a step.
        """

    def close(self) -> None:
        """Give back all memory."""


def warm_up_step(layout: CacheLayout) -> Step:
    """One token of one sequence. Its groups share page 0, since nothing reads the result."""
    zero = np.zeros(1, np.int32)
    states = np.zeros(min(layout.state_slots, 1), STATE)
    states["source"] = states["snapshots"]["slot"] = NO_SLOT
    states["settle"] = 1
    return Step(zero, zero + 1, zero, zero, zero, zero, make_sampling(), states=states)
