"""What a worker needs from a device to serve an embedding or reranking model."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.pooling_ops import PoolingForward
from ggufleet_kernels.processor import Processors
from ggufleet_kernels.weights import Floats


@dataclass(frozen=True)
class PackedStep:
    """Whole inputs, laid end to end as rows with no padding. The back end trusts every index.

    It has up to `Capacity.sequences` inputs in up to `Capacity.batch_tokens` rows, or else one
    longer input, of up to `Capacity.context`.
    """

    tokens: NDArray[np.int32]  # [row]
    lengths: NDArray[np.int32]  # [input], each at least 1
    first_segment_lengths: NDArray[np.int32]  # [input]; later tokens are in segment 1

    @classmethod
    def warm_up(cls) -> "PackedStep":
        one = np.ones(1, np.int32)
        return cls(one - 1, one, one)

    @property
    def bounds(self) -> NDArray[np.int32]:
        """The first row of each input, and then the number of rows."""
        return np.append(0, self.lengths).cumsum(dtype=np.int32)

    def places(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Each row's position in its input, and its segment."""
        rows = np.arange(len(self.tokens), dtype=np.int32)
        positions = rows - self.bounds[:-1].repeat(self.lengths)
        segments = positions >= self.first_segment_lengths.repeat(self.lengths)
        return positions, segments.astype(np.int32)


class PoolingBackend(Protocol):
    """Runs one model on one device. Its calls and their order are those of backend.Backend."""

    @property
    def description(self) -> str: ...

    @property
    def processors(self) -> Processors: ...

    @property
    def gpu_uuid(self) -> str | None: ...

    def compile(self, forward: PoolingForward, capacity: Capacity) -> None: ...

    def upload(self) -> None: ...

    def warm_up(self) -> None:
        """Make the workspace, which is all the memory that steps need, and run the code once."""

    def submit(self, step: PackedStep) -> None:
        """Start a step. At most two may be uncollected."""

    def collect(self) -> Floats:
        """Wait for the oldest uncollected step, and return [input, element] of its results."""

    def progress(self) -> object: ...

    def memory(self) -> dict[str, int]: ...

    def close(self) -> None: ...
