"""The pinned memory through which a GPU has the CPU run a layer's routed experts.

The GPU writes each row's `inputs` and router `logits`, and adds one to `asked`. The CPU writes the
weighted sum of each row's experts to `results`, and adds one to `answered`. Both sides poll, so a
step stays one graph, and no Python runs between its layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggufleet_kernels.weights import Experts

ROW_MULTIPLE = 32  # floats, to which a row is padded, as the CPU's kernels want it


@dataclass(frozen=True)
class Mailbox:
    mixtures: Sequence[Experts]  # those that use it, in the order of their layers
    rows: int

    @property
    def dtype(self) -> np.dtype[np.void]:
        """It begins with the Signals of cuda/src/mailbox.cuh, each on cache lines of its own."""
        signals = [(name, np.uint32, ROW_MULTIPLE) for name in ("asked", "answered", "abandoned")]
        width = max(experts.gate.columns for experts in self.mixtures)
        count = max(experts.count for experts in self.mixtures)
        sizes = {"inputs": width, "logits": count, "results": width}
        arrays = [
            (name, np.float32, self.rows * (n + -n % ROW_MULTIPLE)) for name, n in sizes.items()
        ]
        return np.dtype(signals + arrays)

    def offset(self, field: str) -> int:
        fields = self.dtype.fields
        assert fields
        return fields[field][1]
