"""A worker whose device is simulated. All the rest of it is real, from its scheduler to gRPC."""

import time
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from ggufleet.cache_layout import CacheLayout
from ggufleet.hub import resolve_model
from ggufleet.modelfile import read_model
from ggufleet.sampling import NO_TOKEN, PROPOSAL
from ggufleet.step import PAGE_TOKENS, Step
from ggufleet_kernels.backend import Capacity
from ggufleet_kernels.ops import Forward
from ggufleet_kernels.processor import Processor
from ggufleet_worker.server import WorkerSettings, run_worker
from tests.tiny import TOKENS, write_tiny_model

STEP_MS = {1: 2.1, 8: 2.3, 32: 2.8, 64: 3.9, 128: 6.3, 256: 11.1}
"""By rows: decode steps of an 8B model in Q4_K_M, as measured on an H100."""

MOST_ROWS = max(STEP_MS)

_LETTER = (ord("a"),)
_PROPOSALS = 4096


def step_seconds(rows: int) -> float:
    return float(np.interp(rows, list(STEP_MS), list(STEP_MS.values()))) / 1000


class SimulatedBackend:
    """Steps queue up as on a GPU and take as long. Each proposal is certain, and from `tokens`."""

    description = "simulated H100"
    processors = ((0, Processor("cuda", description)),)
    gpu_uuid = None

    def __init__(self, tokens: Sequence[int]) -> None:
        self._pending: deque[tuple[float, int]] = deque()  # (when it ends, proposals)
        self._free_at = 0.0
        self._seconds = [step_seconds(rows) for rows in range(MOST_ROWS + 1)]
        self._proposals = np.zeros(_PROPOSALS + MOST_ROWS, PROPOSAL)
        self._proposals["token"] = NO_TOKEN
        self._proposals["guess"] = np.random.default_rng().choice(tokens, len(self._proposals))
        self._proposals["token"][:, :2] = self._proposals["guess"][:, None]
        self._next = 0

    def compile(self, forward: Forward, capacity: Capacity, drafter: object = None) -> None:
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
        self._next = (self._next + count) % _PROPOSALS
        return self._proposals[self._next : self._next + count]

    def progress(self) -> object:
        return None

    def memory(self) -> dict[str, int]:
        return dict.fromkeys(["weights", "kv_cache", "workspace"], 0)

    def close(self) -> None:
        """It holds nothing."""


def serve_simulated(
    pipe: Connection, settings: WorkerSettings, tokens: Sequence[int] = _LETTER
) -> None:
    """Run a worker, and send its address. `max_batch_tokens` may be MOST_ROWS at most."""
    with patch(
        "ggufleet_worker.engine.startup.open_backend", return_value=SimulatedBackend(tokens)
    ):
        run_worker(settings, lambda addresses: pipe.send(addresses.grpc))


def write_model(path: Path, context: int, vocabulary: str) -> tuple[Path, Sequence[int]]:
    """Write a tiny model with any named model's vocabulary. Returns tokens to propose with it."""
    if not vocabulary:
        return write_tiny_model(path, context=context), _LETTER  # type: ignore[no-untyped-call]
    metadata = read_model(resolve_model(vocabulary)).metadata
    keys = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in metadata.items()
        if key.startswith("tokenizer.")
    }
    types = np.array(keys["tokenizer.ggml.token_type"])
    spare = len(types) - len(TOKENS)
    write_tiny_model(path, context=context, padding_rows=spare, metadata=keys)  # type: ignore[no-untyped-call]
    return path, np.flatnonzero(types == TokenType.NORMAL).tolist()
