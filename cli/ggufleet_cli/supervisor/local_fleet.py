"""A coordinator and its workers as processes of this machine."""

import logging
import math
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ggufleet.errors import GgufleetError
from ggufleet_cli.interrupts import signals_deferred
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.child import Child
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_kernels.cpu.threads import count_threads
from ggufleet_kernels.devices import stage_devices
from ggufleet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ggufleet.rpc.server import Addresses

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_FIRST_BACKOFF_SECONDS = 0.25
_LAST_BACKOFF_SECONDS = 30.0
_STEADY_SECONDS = 60.0
"""A worker that served this long before it died is not failing over and over."""
_ERROR_WAIT_SECONDS = 5.0


@dataclass(eq=False)
class _Slot:
    """A worker's name, settings and restart schedule, which outlast each of its processes."""

    name: str
    settings: WorkerSettings
    claim: float
    child: Child | None = None
    start_at: float = 0.0
    ready_at: float = math.inf
    backoff: float = _FIRST_BACKOFF_SECONDS


class LocalFleet:
    """Entering starts the processes, `wait_ready` waits for them, and leaving ends them.

    Workers listen on loopback, where a port of 0 becomes a free one that stays theirs. Those that
    name the same device divide `memory_fraction` in proportion to their files' `claims`, which are
    1 by default. A claim of 0 is for a model that takes a fixed amount, and so is loaded first.
    On a CPU each model's workers divide the cores, since different models mostly work by turns.
    `coordinator` holds the fields of CoordinatorSettings but for those about reaching workers.
    """

    def __init__(
        self,
        workers: Sequence[WorkerSettings],
        logs: LogStyle,
        claims: Mapping[Path, float] | None = None,
        **coordinator: Any,
    ) -> None:
        self._slots = [
            _Slot(f"worker {index}", each, (claims or {}).get(each.model, 1))
            for index, each in enumerate(workers)
        ]
        self._slots.sort(key=lambda slot: slot.claim > 0)
        self._logs = logs
        # A step that the workers are told to put up with must not lose them their coordinator.
        patience = [CoordinatorSettings.silence_seconds, *(w.step_stall_seconds for w in workers)]
        self._coordinator_fields: dict[str, Any] = {"silence_seconds": max(patience)} | coordinator

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # Without a token, a local user could get round the keys by calling a worker.
            token = _new_token(stack) if self._coordinator_fields.get("api_keys_file") else None
            prefix = f"ggufleet-{secrets.token_hex(8)}" if sys.platform == "linux" else None
            for slot in self._slots:
                port, http_port = slot.settings.port, slot.settings.http_port
                slot.settings = replace(
                    slot.settings,
                    host=_LOOPBACK,
                    port=port or _reserve_port(stack),
                    http_port=_reserve_port(stack) if http_port == 0 else http_port,
                    worker_token_file=token,
                    socket_prefix=prefix,
                )
                stack.callback(_stop_worker, slot)
            settings = CoordinatorSettings(
                workers=tuple(f"{_LOOPBACK}:{slot.settings.port}" for slot in self._slots),
                startup_seconds=math.inf,  # A worker that fails is seen from here.
                worker_token_file=token,
                socket_prefix=prefix,
                **self._coordinator_fields,
            )
            self._start_due()
            with signals_deferred():  # Nothing would stop a child that is not yet recorded.
                self._coordinator = Child("coordinator", settings, self._logs)
                stack.callback(self._coordinator.stop, settings.grace_seconds)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._stack:
            if not isinstance(error, GgufleetError):
                return  # After Ctrl-C, the children should not wait for gRPC to be imported.
            from ggufleet.rpc.status import UnavailableError

            if isinstance(error, UnavailableError):  # The process that failed knows better why.
                for child in self._readable(_ERROR_WAIT_SECONDS):
                    child.receive()

    def wait_ready(self) -> "Addresses":
        """Return the coordinator's addresses once every worker serves, or raise any's failure."""
        while not (self._coordinator.addresses and all(map(_is_ready, self._slots))):
            for child in self._readable(None):
                self._receive(child)
            self._start_due()
        return self._coordinator.addresses

    def supervise(self) -> NoReturn:
        """Start each worker that dies again, for as long as the coordinator lives."""
        while True:
            due = [slot.start_at for slot in self._slots if self._may_start(slot)]
            self.tend(min(due) - time.monotonic() if due else None)

    def tend(self, seconds: float | None) -> None:
        """Do one round of `supervise`, waiting at most `seconds` for a process to report."""
        for child in self._readable(seconds):
            try:
                self._receive(child)
            except GgufleetError as error:
                if child is self._coordinator:
                    raise
                _plan_restart(self._slot_of(child), error)
        self._start_due()

    def _readable(self, seconds: float | None) -> list[Child]:
        children = [*(slot.child for slot in self._slots if slot.child), self._coordinator]
        readable = wait([child.fileno() for child in children], seconds)
        return [child for child in children if child.fileno() in readable]

    def _receive(self, child: Child) -> None:
        child.receive()
        if child.addresses:
            log.info("%s (pid %d) %s", child.name, child.pid, describe(child.addresses))
        if child is not self._coordinator:
            self._slot_of(child).ready_at = time.monotonic()

    def _slot_of(self, child: Child) -> _Slot:
        return next(slot for slot in self._slots if slot.child is child)

    def _sharing(self, slot: _Slot) -> list[_Slot]:
        own = set(stage_devices(slot.settings.device))
        return [each for each in self._slots if own & set(stage_devices(each.settings.device))]

    def _may_start(self, slot: _Slot) -> bool:
        """Workers load onto a GPU in turn, so that each knows how much the others hold.

        So do those that keep a part of their weights in the host's memory. On a CPU, a worker that
        sizes a KV cache waits only for those that take a fixed amount.
        """
        rivals = self._sharing(slot) + list(filter(_uses_cpu, self._slots)) * _uses_cpu(slot)
        if slot.settings.device == "cpu":
            rivals = [each for each in rivals if slot.claim and not each.claim]
        return not (slot.child or any(each.child and not _is_ready(each) for each in rivals))

    def _start_due(self) -> None:
        for slot in self._slots:
            if self._may_start(slot) and slot.start_at <= time.monotonic():
                settings = self._with_shares(slot)
                with signals_deferred():
                    slot.child = Child(slot.name, settings, self._logs)

    def _with_shares(self, slot: _Slot) -> WorkerSettings:
        settings, sharing = slot.settings, self._sharing(slot)
        on_cpu = settings.device == "cpu"
        if slot.claim:
            total = sum(each.claim for each in sharing) / slot.claim
            # The host gives memory out as it is touched, so what others took still looks free.
            held = 0 if on_cpu else sum(each.claim for each in sharing if _is_ready(each))
            share = memory_share(settings.memory_fraction, total, held / slot.claim)
            settings = replace(settings, memory_fraction=share)
        if _uses_cpu(slot) and not settings.threads:
            others = filter(_uses_cpu, self._slots)
            alike = sum(each.settings.model == settings.model for each in others)
            settings = replace(settings, threads=max(count_threads(None) // alike, 1))
        return settings


def memory_share(fraction: float, workers: float, loaded: float) -> float:
    """What a worker may take of the memory that is free once `loaded` others hold their shares.

    Each is counted by its claim, as a multiple of this worker's.
    """
    share = fraction / workers
    return min(share / (1 - loaded * share), 1.0)


def describe(addresses: "Addresses") -> str:
    """What a server logs when it is ready."""
    metrics = (
        f", with metrics at {addresses.scheme}://{addresses.http}/metrics" if addresses.http else ""
    )
    return f"listens on {addresses.grpc}{metrics}"


def _uses_cpu(slot: _Slot) -> bool:
    settings = slot.settings
    return settings.device == "cpu" or settings.cpu_experts or settings.gpu_layers is not None


def _is_ready(slot: _Slot) -> bool:
    return slot.child is not None and slot.child.addresses is not None


def _stop_worker(slot: _Slot) -> None:
    if slot.child:
        slot.child.stop()
    slot.child, slot.ready_at = None, math.inf


def _plan_restart(slot: _Slot, error: GgufleetError) -> None:
    if time.monotonic() - slot.ready_at > _STEADY_SECONDS:
        slot.backoff = _FIRST_BACKOFF_SECONDS
    _stop_worker(slot)
    log.warning("starting %s again in %g s: %s", slot.name, slot.backoff, error)
    slot.start_at = time.monotonic() + slot.backoff
    slot.backoff = min(2 * slot.backoff, _LAST_BACKOFF_SECONDS)


def _new_token(stack: ExitStack) -> Path:
    """Write a random token to a file that only this user can read."""
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ggufleet-")), "token")
    path.write_text(secrets.token_hex())
    return path


def _reserve_port(stack: ExitStack) -> int:
    """Hold a free port. Linux lets a server bind it by number, but hands it to nobody else."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((_LOOPBACK, 0))
    port: int = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port
