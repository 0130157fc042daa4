"""Measures steps: their size, their time and the bytes that they read."""

import time
from collections import Counter
from collections.abc import Sequence

from prometheus_client import Histogram

from ggufleet.rpc.server import LATENCY_BUCKETS
from ggufleet.step import Step
from ggufleet_kernels.backend import KvType
from ggufleet_kernels.inventory import Inventory
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.split.holdings import Holding
from ggufleet_worker.model.weight_reads import WeightReads

_KV_BITS = {"f16": 16, "q8_0": 8.5}
_ROW_BUCKETS = tuple(2**power for power in range(14))


class StepTimer:
    """Measures the size and the time of any model's steps."""

    def __init__(self, model: str) -> None:
        self.mark = 0.0
        """When the last step was read, or the device last got work after having none."""
        self.histograms = [
            Histogram(f"ggufleet_{name}", meaning, ["model_name"], buckets=buckets, registry=None)
            for name, meaning, buckets in (
                ("iteration_tokens", "Tokens in a step.", _ROW_BUCKETS),
                ("step_seconds", "From a step's start to its result.", LATENCY_BUCKETS),
                (
                    "time_to_first_token_seconds",
                    "From a sequence's arrival at the worker to its first proposal.",
                    LATENCY_BUCKETS,
                ),
            )
        ]
        self.count_rows, self._observe_seconds, self.observe_first_token = (
            histogram.labels(model).observe for histogram in self.histograms
        )

    def restart(self) -> None:
        self.mark = time.perf_counter()

    def end_step(self, now: float) -> None:
        """Steps queue on the device, so each is taken to begin when the one before it ends."""
        self._observe_seconds(now - self.mark)
        self.mark = now


class StepMeter(StepTimer):
    """`holdings` are those of a split model's devices."""

    def __init__(
        self, model: str, forward: Forward, kv_type: KvType, holdings: Sequence[Holding] = ()
    ) -> None:
        super().__init__(model)
        whole = Inventory()
        forward(whole)
        inventories = {each.device: each.inventory for each in holdings} or {"": whole}
        self._reads = {device: _Reads(each, kv_type) for device, each in inventories.items()}
        self.bytes_read = dict.fromkeys(inventories, 0)
        """By device, whose name is empty unless the model is split."""

    def count(self, step: Step) -> None:
        rows, starts = len(step.tokens), step.starts.tolist()
        self.count_rows(rows)
        for device, reads in self._reads.items():
            self.bytes_read[device] += reads.nbytes(rows, starts)


class _Reads:
    """The least that a step must read: each matrix, and each sequence's KV and state."""

    def __init__(self, inventory: Inventory, kv_type: KvType) -> None:
        self._weights = WeightReads(inventory)
        self._state_bytes = sum(4 * d.heads * d.head_size**2 for d in inventory.delta_nets)
        self._position_bytes = Counter[int | None]()  # of all the layers that have one window
        for layer in inventory.attentions:
            elements = layer.k.rows + layer.v.rows
            self._position_bytes[layer.window] += int(elements * _KV_BITS[kv_type]) // 8

    def nbytes(self, rows: int, starts: list[int]) -> int:
        read = self._weights.nbytes(rows) + len(starts) * self._state_bytes
        for window, size in self._position_bytes.items():
            earlier = [min(start, window - 1) for start in starts] if window else starts
            read += (sum(earlier) + rows) * size
        return read
