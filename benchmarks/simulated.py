"""A worker whose device is simulated. All the rest of it is real, from its scheduler to gRPC."""

import time
from collections import deque
from collections.abc import Callable
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.rpc.server import Addresses
from ggufleet.sampling import NO_TOKEN, PROPOSAL
from ggufleet.step import PAGE_TOKENS, Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.ops import Forward
from ggufleet_worker.server import WorkerSettings, run_worker

STEP_MS = {1: 2.1, 8: 2.3, 32: 2.8, 64: 3.9, 128: 6.3, 256: 11.1}
"""By rows: decode steps of an 8B model in Q4_K_M, as measured on an H100."""

MOST_ROWS = max(STEP_MS)


def step_seconds(rows: int) -> float:
    return float(np.interp(rows, list(STEP_MS), list(STEP_MS.values()))) / 1000


class SimulatedBackend:
    """Steps queue up as on a GPU and take as long. Every proposal is one certain letter."""

    description = "simulated H100"
    gpu_uuid = None

    def __init__(self) -> None:
        self._pending: deque[tuple[float, int]] = deque()  # (when it ends, proposals)
        self._free_at = 0.0
        self._seconds = [step_seconds(rows) for rows in range(MOST_ROWS + 1)]
        self._proposals = np.zeros(MOST_ROWS, PROPOSAL)
        self._proposals["token"] = NO_TOKEN
        self._proposals["token"][:, :2] = self._proposals["guess"] = ord("a")

    def compile(self, forward: Forward, capacity: Capacity) -> None:
        self._pages = capacity.sequences * capacity.context // PAGE_TOKENS

    def upload(self) -> None:
        """It reads no weights."""

    def warm_up(self) -> CacheLayout:
        return CacheLayout(self._pages)

    def submit(self, step: Step) -> None:
        self._free_at = max(self._free_at, time.perf_counter()) + self._seconds[len(step.tokens)]
        self._pending.append((self._free_at, len(step.sampled_rows)))

    def collect(self) -> NDArray[np.void]:
        end, count = self._pending.popleft()
        time.sleep(max(end - time.perf_counter(), 0))
        return self._proposals[:count]

    def progress(self) -> object:
        return None

    def memory(self) -> dict[str, int]:
        return dict.fromkeys(["weights", "kv_cache", "workspace"], 0)

    def close(self) -> None:
        """It holds nothing."""


def run_simulated_worker(settings: WorkerSettings, on_ready: Callable[[Addresses], None]) -> None:
    """Like `run_worker`. `max_batch_tokens` may be MOST_ROWS at most."""
    with patch("ggufleet_worker.engine.startup.open_backend", return_value=SimulatedBackend()):
        run_worker(settings, on_ready)
