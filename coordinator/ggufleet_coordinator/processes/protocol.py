"""What a dispatcher and a front end say to each other. No text passes, but for logs.

A front end holds the truth of its sequences: it draws their tokens from the workers' proposals,
and decides when they end. The dispatcher has a copy of each, a few tokens behind, with which it
queues, routes and moves them. A front end that falls behind commits late, so workers wait for it,
and nothing piles up in between.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from prometheus_client import Metric

from ggufleet.errors import GgufleetError
from ggufleet.rpc.credentials import Keys
from ggufleet.rpc.policy import Policy
from ggufleet.rpc.server import Addresses
from ggufleet.sampling import SHORTLIST
from ggufleet.v1.fleet_pb2 import ListWorkersResponse
from ggufleet.v1.worker_pb2 import InputBatch, Scores
from ggufleet_coordinator.requests.batch_queue import BatchResults
from ggufleet_coordinator.requests.rates import Rates
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.cursor import Terms

ROW = np.dtype(
    [
        ("id", "<u8"),
        ("epoch", "<u4"),
        ("position", "<i4"),
        ("total", "<f4"),
        ("mask_digest", "<u8"),
        ("shortlist", SHORTLIST),
    ]
)
"""A row of a worker's Proposals."""

FileKey = tuple[str, str]
"""A model's name and its file's fingerprint."""


@dataclass(frozen=True)
class Setup:
    """What a front end reads from its standard input."""

    settings: CoordinatorSettings
    """Its ports are those that the dispatcher has reserved."""
    index: int
    count: int
    socket: int
    holdings: int
    """This and `socket` are file descriptors that it inherits."""
    log_levels: dict[str, int]


class FileState(NamedTuple):
    """The attributes of a ModelFile that change with its workers."""

    context: int
    devices: list[str]
    capabilities: frozenset[int]
    workers: int
    serving: bool


class NewSequence(NamedTuple):
    key: int
    """The front end's name for it, which lasts through every move."""
    start: bytes
    reply: list[int]
    prompt_logprobs_due: range


class DispatcherApi(Rates, Protocol):
    async def join(
        self, ticket: int, file: FileKey, caller: str, policy: Policy, arrival: float
    ) -> None:
        """Take a place in the file's queue. `submit` or `forget` follows, unless this raises."""

    def submit(self, ticket: int, prompt: "array[int]", choices: list[NewSequence]) -> None: ...

    def forget(self, ticket: int) -> None: ...

    def place(self, file: FileKey, prompt: "array[int]", sequence: NewSequence) -> None:
        """Start a sequence with no turn in the queue."""

    def progress(
        self,
        gains: list[tuple[int, list[int]]],
        commands: bytes,
        states: list[tuple[int, bool, bool]],
    ) -> None:
        """Take sequences' new tokens, what their workers must be told, and which of them changed.

        `commands` is an AttachRequest for any workers. A state is a key, `paused` and `ended`.
        """

    def caught_up(self, seat: int) -> None:
        """The sequence of this new seat has reported all its tokens."""

    def fault(self, seat: int, problem: str) -> None:
        """This seat's worker has broken the protocol."""

    async def pool(
        self, file: FileKey, caller: str, policy: Policy, batches: Sequence[InputBatch]
    ) -> BatchResults: ...

    async def list_workers(self) -> ListWorkersResponse: ...

    async def scrape(self) -> list[list[Metric]]:
        """Returns the metrics of every process."""

    async def ping(self) -> None:
        """Answer after the waits of a `join` and of a worker's proposals."""

    def log(self, record: dict[str, Any]) -> None: ...


class FrontEndApi(Protocol):
    async def load(self, hello: bytes) -> None:
        """Build a file's text side, or raise ModelError."""

    def set_files(self, files: dict[FileKey, FileState]) -> None: ...

    def set_keys(self, keys: Keys) -> None: ...

    async def listen(self) -> Addresses: ...

    def seat(self, key: int, terms: Terms, max_length: int, moved: bool) -> None:
        """A sequence has a new worker. One that has `moved` waits there until `caught_up`."""

    def unseat(self, key: int) -> None: ...

    def begin(self, key: int, cached_tokens: int) -> None: ...

    def count_drafts(self, key: int, position: int, drafted: int, accepted: int) -> None: ...

    def propose(self, rows: bytes, alternatives: dict[int, bytes]) -> None:
        """Take packed ROWs from one worker, and the top logprobs of some by their index."""

    def scores(self, key: int, scores: Scores) -> None: ...

    def fail(self, key: int, error: GgufleetError) -> None: ...

    async def collect(self) -> list[Metric]: ...

    def stop(self, at_once: bool) -> None:
        """Take no more calls, and exit when those under way have ended, or `at_once`."""
