"""A coordinator and its workers as processes of this machine."""

import logging
import math
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ggufleet.errors import GgufleetError
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.child import Child
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_kernels.cpu.threads import count_threads
from ggufleet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ggufleet.rpc.server import Addresses

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_FIRST_BACKOFF_SECONDS = 0.25
_LAST_BACKOFF_SECONDS = 30.0
_STEADY_SECONDS = 60.0
"""A worker that served this long before it died is not failing over and over."""
_LAST_WORDS_SECONDS = 5.0


@dataclass(eq=False)
class _Place:
    """What stays the same while a worker dies and is started again."""

    name: str
    settings: WorkerSettings
    child: Child | None = None
    start_at: float = 0.0
    ready_at: float = math.inf
    backoff: float = _FIRST_BACKOFF_SECONDS


class LocalFleet:
    """Entering starts the processes, `wait_ready` waits for them, and leaving ends them.

    Workers listen on loopback, where a port of 0 becomes a free one that stays theirs. Those that
    name the same device divide `memory_fraction` between them, and on a CPU the cores too.
    `coordinator` holds the fields of CoordinatorSettings but for those about reaching workers.
    """

    def __init__(
        self, workers: Sequence[WorkerSettings], logs: LogStyle, **coordinator: Any
    ) -> None:
        self._places = [_Place(f"worker {index}", each) for index, each in enumerate(workers)]
        self._logs = logs
        # A step that the workers are told to put up with must not lose them their coordinator.
        patience = [CoordinatorSettings.silence_seconds, *(w.step_stall_seconds for w in workers)]
        self._coordinator_fields: dict[str, Any] = {"silence_seconds": max(patience)} | coordinator

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # Or a local user could get round the keys by calling a worker.
            token = _new_token(stack) if self._coordinator_fields.get("api_keys_file") else None
            for place in self._places:
                port, http_port = place.settings.port, place.settings.http_port
                place.settings = replace(
                    place.settings,
                    host=_LOOPBACK,
                    port=port or _reserve_port(stack),
                    http_port=_reserve_port(stack) if http_port == 0 else http_port,
                    worker_token_file=token,
                )
                stack.callback(_vacate, place)
            settings = CoordinatorSettings(
                workers=tuple(f"{_LOOPBACK}:{place.settings.port}" for place in self._places),
                startup_seconds=math.inf,  # A worker that fails is seen from here.
                worker_token_file=token,
                **self._coordinator_fields,
            )
            self._start_due()
            self._coordinator = Child("coordinator", settings, self._logs)
            stack.callback(self._coordinator.stop, settings.grace_seconds)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        from ggufleet.rpc.status import UnavailableError

        with self._stack:
            if isinstance(error, UnavailableError):  # The process that failed knows better why.
                for child in self._with_news(_LAST_WORDS_SECONDS):
                    child.hear()

    def wait_ready(self) -> "Addresses":
        """The coordinator's, once every worker serves it. Raises the first failure of any."""
        while not (self._coordinator.addresses and all(map(_is_ready, self._places))):
            for child in self._with_news(None):
                self._hear(child)
            self._start_due()
        return self._coordinator.addresses

    def supervise(self) -> NoReturn:
        """Start each worker that dies again, for as long as the coordinator lives."""
        while True:
            due = [place.start_at for place in self._places if self._may_start(place)]
            for child in self._with_news(min(due) - time.monotonic() if due else None):
                try:
                    self._hear(child)
                except GgufleetError as error:
                    if child is self._coordinator:
                        raise
                    _plan_restart(self._place_of(child), error)
            self._start_due()

    def _with_news(self, seconds: float | None) -> list[Child]:
        children = [*(place.child for place in self._places if place.child), self._coordinator]
        readable = wait([child.fileno() for child in children], seconds)
        return [child for child in children if child.fileno() in readable]

    def _hear(self, child: Child) -> None:
        child.hear()
        if child.addresses:
            log.info("%s (pid %d) %s", child.name, child.pid, describe(child.addresses))
        if child is not self._coordinator:
            self._place_of(child).ready_at = time.monotonic()

    def _place_of(self, child: Child) -> _Place:
        return next(place for place in self._places if place.child is child)

    def _sharing(self, place: _Place) -> list[_Place]:
        return [each for each in self._places if each.settings.device == place.settings.device]

    def _may_start(self, place: _Place) -> bool:
        """Workers load onto a GPU in turn, so that each knows how much the others hold."""
        loading = any(each.child and not _is_ready(each) for each in self._sharing(place))
        return not place.child and (place.settings.device == "cpu" or not loading)

    def _start_due(self) -> None:
        for place in self._places:
            if self._may_start(place) and place.start_at <= time.monotonic():
                sharing = self._sharing(place)
                # The host gives memory out as it is touched, so what others took still looks free.
                loaded = 0 if place.settings.device == "cpu" else sum(map(_is_ready, sharing))
                share = memory_share(place.settings.memory_fraction, len(sharing), loaded)
                settings = replace(place.settings, memory_fraction=share)
                if settings.device == "cpu" and not settings.threads:
                    settings = replace(
                        settings, threads=max(count_threads(None) // len(sharing), 1)
                    )
                place.child = Child(place.name, settings, self._logs)


def memory_share(fraction: float, workers: int, loaded: int) -> float:
    """What a worker may take of the memory that is free once `loaded` others hold their shares."""
    share = fraction / workers
    return min(share / (1 - loaded * share), 1.0)


def describe(addresses: "Addresses") -> str:
    """What a server logs when it is ready."""
    metrics = (
        f", with metrics at {addresses.scheme}://{addresses.http}/metrics" if addresses.http else ""
    )
    return f"listens on {addresses.grpc}{metrics}"


def _is_ready(place: _Place) -> bool:
    return place.child is not None and place.child.addresses is not None


def _vacate(place: _Place) -> None:
    if place.child:
        place.child.stop()
    place.child, place.ready_at = None, math.inf


def _plan_restart(place: _Place, error: GgufleetError) -> None:
    if time.monotonic() - place.ready_at > _STEADY_SECONDS:
        place.backoff = _FIRST_BACKOFF_SECONDS
    _vacate(place)
    log.warning("starting %s again in %g s: %s", place.name, place.backoff, error)
    place.start_at = time.monotonic() + place.backoff
    place.backoff = min(2 * place.backoff, _LAST_BACKOFF_SECONDS)


def _new_token(stack: ExitStack) -> Path:
    """A file that only this user can read."""
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ggufleet-")), "token")
    path.write_text(secrets.token_hex())
    return path


def _reserve_port(stack: ExitStack) -> int:
    """A free port. Linux lets a server bind it by number, but hands it to nobody else."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((_LOOPBACK, 0))
    port: int = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port
