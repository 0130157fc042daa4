"""The process that holds the workers' links and the queues, and keeps its front ends running."""

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import Metric

from ggufleet.errors import GgufleetError
from ggufleet.rpc.credentials import read_keys
from ggufleet.rpc.reloading import Reloading
from ggufleet.rpc.server import Addresses, reserve
from ggufleet.v1.fleet_pb2 import ListWorkersResponse
from ggufleet.v1.worker_pb2 import Hello
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.processes import shared_holdings
from ggufleet_coordinator.processes.channel import Channel, PeerLostError
from ggufleet_coordinator.processes.front_end_requests import FrontEndRequests
from ggufleet_coordinator.processes.merged_metrics import MergedMetrics, lasting
from ggufleet_coordinator.processes.protocol import FileState, FrontEndApi, Setup
from ggufleet_coordinator.processes.relay import Owner, RelayLink
from ggufleet_coordinator.requests.dispatch import LocalDispatch
from ggufleet_coordinator.requests.fleet_status import fleet_status
from ggufleet_coordinator.requests.rates import LocalRates
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.tasks import cancel, first, stop_signals
from ggufleet_coordinator.workers.discovery import Discovery
from ggufleet_coordinator.workers.pools import Pool, Pools

log = logging.getLogger(__name__)

_FRONT_END = "ggufleet_coordinator.processes.front_end"

_COLLECT_SECONDS = 2.0
"""How often a front end's metrics are saved against its death, and how long a scrape waits."""

_KEYS_SECONDS = 0.25
_EXIT_SECONDS = 4.0
_FIRST_BACKOFF_SECONDS = 0.25
_LAST_BACKOFF_SECONDS = 10.0


async def serve_front_ends(
    settings: CoordinatorSettings, count: int, on_ready: Callable[[Addresses], None]
) -> None:
    if sys.platform != "linux":
        raise GgufleetError("only on Linux can processes share a port; give --processes 1")
    signals = stop_signals()
    async with contextlib.AsyncExitStack() as stack:

        def hold(port: int) -> int:
            return stack.enter_context(reserve(settings.host, port))

        http_port = None if settings.http_port is None else hold(settings.http_port)
        settings = replace(settings, port=hold(settings.port), http_port=http_port)
        dispatcher = Dispatcher(settings, count)
        stack.push_async_callback(cancel, asyncio.create_task(dispatcher.discovery.run()))
        stack.push_async_callback(cancel, asyncio.create_task(dispatcher.follow_keys()))
        keepers = [asyncio.create_task(dispatcher.keep(index)) for index in range(count)]
        for keeper in keepers:
            stack.push_async_callback(cancel, keeper)

        async def start() -> None:
            addresses = await dispatcher.await_ready()
            gc.freeze()  # Each full collection would otherwise walk every module.
            on_ready(addresses)
            await asyncio.Future()

        await first(start(), signals.get(), *map(asyncio.shield, keepers))
        dispatcher.stop(at_once=False)
        patience = settings.grace_seconds + _EXIT_SECONDS
        await first(asyncio.wait(keepers, timeout=patience), signals.get())
        dispatcher.stop(at_once=True)
        await asyncio.wait(keepers, timeout=_EXIT_SECONDS)


class FrontEnd(FrontEndRequests):
    """The dispatcher's side of one front end, which answers its DispatcherApi."""

    def __init__(self, dispatcher: "Dispatcher", index: int) -> None:
        self.channel = Channel()
        self.api: FrontEndApi = self.channel.proxy(FrontEndApi)
        owner = Owner(index, self.api, self.channel.proxy(FrontEndApi, hurried=False))
        super().__init__(owner, dispatcher.pools, dispatcher.dispatch)
        self.admit, self.spend = dispatcher.rates.admit, dispatcher.rates.spend
        self.list_workers, self.scrape = dispatcher.list_workers, dispatcher.scrape
        self.ping = dispatcher.pools.intake.await_round
        self.addresses: Addresses | None = None
        """This is set once it listens."""
        self.metrics: list[Metric] = []
        """Those that it last sent."""

    def log(self, record: dict[str, Any]) -> None:
        logging.getLogger(record["name"]).handle(logging.makeLogRecord(record))

    async def collect(self) -> None:
        with contextlib.suppress(PeerLostError, TimeoutError):
            async with asyncio.timeout(_COLLECT_SECONDS):
                self.metrics = await self.api.collect()


class Dispatcher:
    """Making one raises GgufleetError if the keys or the workers' credentials cannot be read."""

    def __init__(self, settings: CoordinatorSettings, count: int) -> None:
        self._settings, self._count = settings, count
        self._metrics = Metrics("dispatcher")
        self.pools = Pools(settings, self._metrics, self._load, RelayLink)
        self.pools.on_change = self._send_files
        self.dispatch = LocalDispatch(settings.max_waiting)
        self.rates = LocalRates()
        self.discovery = Discovery(settings, self.pools, self._metrics)
        path = settings.api_keys_file
        self._keys = Reloading(partial(read_keys, path), path) if path else None
        self._holdings = shared_holdings.create(count)
        self._front_ends: dict[int, FrontEnd] = {}
        self._hellos = WeakKeyDictionary[Pool, bytes]()
        """What a new front end must load."""
        self._loading = asyncio.Lock()
        self._of_the_dead: list[Metric] = []
        self._ready = self._stopping = False

    async def await_ready(self) -> Addresses:
        """Wait until every front end listens, and knows of the workers that came up."""
        await self.discovery.await_workers()
        while sum(bool(each.addresses) for each in self._front_ends.values()) < self._count:
            await asyncio.sleep(0.01)
        await self.scrape()  # An answer follows all that was sent before.
        self._ready = True
        return next(each.addresses for each in self._front_ends.values() if each.addresses)

    async def keep(self, index: int) -> None:
        """Run a front end, and again whenever it dies. Raises if it fails at the very start."""
        backoff = 0.0
        while not self._stopping:
            began = time.monotonic()
            problem = await self._run(index)
            if self._stopping:
                return
            if not self._ready:
                raise problem
            if time.monotonic() - began > _LAST_BACKOFF_SECONDS:
                backoff = 0.0
            log.warning("starting front end %d again: %s", index, problem)
            self._metrics.front_end_restarts.inc()
            again_at = time.monotonic() + backoff
            while time.monotonic() < again_at and not self._stopping:
                await asyncio.sleep(_FIRST_BACKOFF_SECONDS)
            backoff = min(max(2 * backoff, _FIRST_BACKOFF_SECONDS), _LAST_BACKOFF_SECONDS)

    async def follow_keys(self) -> None:
        """One reader gives all front ends the same keys, and a new one the last that were good."""
        while self._keys:
            earlier = self._keys.get()
            await asyncio.sleep(_KEYS_SECONDS)
            self._keys.reload()
            if (keys := self._keys.get()) is not earlier:
                for each in self._front_ends.values():
                    each.api.set_keys(keys)

    def stop(self, *, at_once: bool) -> None:
        self._stopping = True
        for each in self._front_ends.values():
            each.api.stop(at_once)

    async def list_workers(self) -> ListWorkersResponse:
        return fleet_status(self.discovery, self.pools, self.dispatch)

    async def scrape(self) -> list[list[Metric]]:
        await asyncio.gather(
            *(each.collect() for each in self._front_ends.values() if each.addresses)
        )
        living = [each.metrics for each in self._front_ends.values()]
        return [list(self._metrics.registry.collect()), self._of_the_dead, *living]

    async def _run(self, index: int) -> GgufleetError:
        """Run one process of a front end to its end, and return why it ended."""
        front_end, (ours, theirs) = FrontEnd(self, index), socket.socketpair()
        try:
            with theirs:
                process = self._spawn(index, theirs.fileno())
        except OSError as error:
            ours.close()
            return GgufleetError(f"cannot start a front end: {error.strerror}")
        try:
            await front_end.channel.open(ours, front_end)
            self._front_ends[index] = front_end
            with contextlib.suppress(PeerLostError):
                await first(self._serve(front_end), front_end.channel.closed.wait())
        except GgufleetError as error:
            return error
        finally:
            process.kill()  # It has closed its channel, has fallen silent or is not wanted.
            self._bury(index, front_end)
            status = await asyncio.to_thread(process.wait)
            self._free_holdings(index)
        ending = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
        if front_end.channel.fell_silent:
            ending = "stopped answering, and was killed"
        return GgufleetError(f"a front end (pid {process.pid}) {ending}")

    def _spawn(self, index: int, connection: int) -> "subprocess.Popen[bytes]":
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        levels = {name: getattr(each, "level", 0) for name, each in loggers.items()}
        setup = Setup(self._settings, index, self._count, connection, self._holdings, levels)
        # A new interpreter, because gRPC does not survive a fork. It gets a session of its own, so
        # that Ctrl-C reaches the dispatcher alone.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", _FRONT_END],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=(connection, self._holdings),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        assert process.stdin
        with process.stdin:
            pickle.dump(setup, process.stdin)
        return process

    async def _serve(self, front_end: FrontEnd) -> None:
        if self._stopping:
            return
        if self._keys:
            front_end.api.set_keys(self._keys.get())
        front_end.api.set_files(self._files())
        await asyncio.gather(*map(front_end.api.load, list(self._hellos.values())))
        front_end.addresses = await front_end.api.listen()
        while True:
            await asyncio.sleep(_COLLECT_SECONDS)
            await front_end.collect()

    def _bury(self, index: int, front_end: FrontEnd) -> None:
        self._front_ends.pop(index, None)
        front_end.drop_requests()
        self._of_the_dead = MergedMetrics([self._of_the_dead, lasting(front_end.metrics)]).collect()

    def _free_holdings(self, index: int) -> None:
        """Call this only once the process is gone, since a later write of its own would last."""
        calls, waiting_bytes = shared_holdings.attach(self._holdings, self._count, index)
        self._metrics.requests.labels("UNAVAILABLE").inc(calls.clear())
        waiting_bytes.clear()

    async def _load(self, pool: Pool, hello: Hello) -> None:
        """Have every front end build the file's text side, before its first worker joins."""
        async with self._loading:
            if pool in self._hellos:
                return
            self._send_files()
            data, loaded = hello.SerializeToString(), set[FrontEnd]()
            # A front end may die or be born meanwhile.
            while (left := set(self._front_ends.values()) - loaded) or not loaded:
                outcomes = await asyncio.gather(*(_lives(each.api.load(data)) for each in left))
                loaded |= {each for each, lives in zip(left, outcomes, strict=True) if lives}
                if not any(outcomes):
                    await asyncio.sleep(0.01)
            self._hellos[pool] = data

    def _files(self) -> dict[tuple[str, str], FileState]:
        return {
            (pool.name, pool.fingerprint): FileState(
                pool.context, pool.devices, pool.capabilities, pool.workers, pool.serving
            )
            for pool in self.pools.files()
        }

    def _send_files(self) -> None:
        files = self._files()
        for each in self._front_ends.values():
            each.api.set_files(files)


async def _lives(call: Awaitable[None]) -> bool:
    try:
        await call
    except PeerLostError:
        return False
    return True
