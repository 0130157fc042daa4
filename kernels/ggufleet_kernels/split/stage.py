"""What a pipeline needs from each of its devices."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.step import Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.cache_shape import CacheShape
from ggufleet_kernels.processor import Processors
from ggufleet_kernels.split.parts import Part
from ggufleet_kernels.split.placement import Needs
from ggufleet_kernels.weights import Floats

if TYPE_CHECKING:
    from ggufleet_kernels.cuda.program import Target


@dataclass(frozen=True)
class Peer:
    index: int
    context: int  # CUDA's handle


@dataclass(frozen=True)
class Inbox:
    """Where a stage finds the rows that the stage before it sent: [flight, row] of Crossing.row."""

    address: int
    rows: NDArray[np.void] | None = None  # the same memory, if it is the host's
    peer: Peer | None = None  # or else the GPU that has it


@dataclass(frozen=True)
class Ports:
    """What a stage shares with those before it."""

    inbox: Inbox | None
    guesses: NDArray[np.int32]  # which the last stage writes and the first reads: see Step.tokens


class Signal(Protocol):
    """Says that a stage is done with a step. Another GPU can wait for one without the host."""

    def wait(self) -> None: ...


class Stage(Protocol):
    """Runs one part of a model. Its calls are made in this order, and failures are DeviceErrors.

    A step's `flight` is below Capacity.flights, and names the buffers that it has until it is
    finished. Where a method has the name of one of Backend's, it has its meaning.
    """

    @property
    def device(self) -> str:
        """As Share has it."""

    @property
    def description(self) -> str: ...

    @property
    def processors(self) -> Processors: ...

    @property
    def gpu_uuid(self) -> str | None: ...

    @property
    def target(self) -> "Target | None":
        """None on a CPU, where `start` computes the step before it returns."""

    def free_memory(self) -> int:
        """The bytes that its device has free."""

    def prepare(self, part: Part, capacity: Capacity) -> Needs:
        """Learns the part's weights and shapes, and takes no memory."""

    def allowance(self, needs: Needs, whole: CacheShape) -> int:
        """The bytes that its device's stages may take, if together they have these needs."""

    def compile(self, layout: CacheLayout) -> None: ...

    def upload(self) -> None: ...

    def connect(self, sender: str | None, following: Ports | None) -> Ports:
        """Makes its cache and buffers, last stage first. `sender` is the device before it."""

    def start(self, step: Step, flight: int, after: Signal | None) -> Signal | None:
        """Runs a step, once `after` has come. Calls may be on another thread, but never overlap."""

    def finish(self, flight: int) -> None:
        """Waits for a step that it has started."""

    def proposals(self, flight: int, count: int) -> NDArray[np.void]:
        """Those of a step that the last stage has finished."""

    def progress(self) -> object: ...

    def logits(self) -> Floats: ...

    def memory(self) -> dict[str, int]: ...

    def close(self) -> None: ...
