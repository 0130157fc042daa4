"""What the service needs of an engine, whether its model generates or pools."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from ggufleet.v1.worker_pb2 import AttachRequest, AttachResponse, Hello, Status
from ggufleet_worker.telemetry.sensors import Sensors
from ggufleet_worker.telemetry.step_meter import StepTimer

Send = Callable[[AttachResponse], None]

LOGGED_ID_LENGTH = 128


class BaseEngine(ABC):
    """The worker's side of the protocol, with no gRPC in it.

    The thread that opened the back end calls `run`. Any thread may call the other methods, which
    only queue a call for that thread or read its counts.
    """

    meter: StepTimer

    def __init__(self, hello: Hello, sensors: Sensors, load_seconds: dict[str, float]) -> None:
        self.hello = hello
        self.sensors = sensors
        self.load_seconds = load_seconds
        self.idle = True  # whether it waits for commands, with nothing to compute
        self.rounds = 0  # of its loop, which the watchdog counts
        self.stalled_seconds = 0.0  # which the watchdog sets
        self.prompt_tokens = 0
        self.pooled_inputs = 0
        self._vocabulary_size = len(hello.vocabulary.tokens)
        self._stream_numbers = itertools.count()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopped = False

    def attach(self, send: Send) -> int:
        """Open a stream, and return its number. `run` calls `send`, which must never block."""
        number = next(self._stream_numbers)
        self._inbox.put(partial(self._open, number, send))
        return number

    def command(self, stream: int, request: AttachRequest) -> None:
        """Have `request` applied before the next step, unless the stream has been detached."""
        self._inbox.put(partial(self._apply, stream, request, time.monotonic()))

    def detach(self, stream: int) -> None:
        """End a stream, once, and free all that came over it."""
        self._inbox.put(partial(self._close, stream))

    def stop(self) -> None:
        """Make `run` return, for good."""
        self._inbox.put(self._stop)

    @abstractmethod
    def run(self) -> None:
        """Serve until `stop`. Whatever the back end raises ends the engine too."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def progress(self) -> object:
        """A value that changes as long as the work goes on."""

    @abstractmethod
    def _open(self, number: int, send: Send) -> None: ...

    @abstractmethod
    def _apply(self, number: int, request: AttachRequest, arrival: float) -> None: ...

    @abstractmethod
    def _close(self, number: int) -> None: ...

    def _apply_commands(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _stop(self) -> None:
        self._stopped = True
