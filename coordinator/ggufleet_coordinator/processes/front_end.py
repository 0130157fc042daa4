"""A process that answers on the coordinator's ports, and has the dispatcher run its sequences."""

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import signal
import socket
import sys

import uvloop
from prometheus_client import Metric

from ggufleet.rpc.credentials import Keys
from ggufleet.rpc.server import Addresses
from ggufleet.v1.worker_pb2 import Hello
from ggufleet_coordinator.api.auth import Ledger
from ggufleet_coordinator.api.limits import prepare_process
from ggufleet_coordinator.api.ports import Fleet, Ports
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.processes import shared_holdings
from ggufleet_coordinator.processes.channel import Channel
from ggufleet_coordinator.processes.merged_metrics import MergedMetrics
from ggufleet_coordinator.processes.protocol import DispatcherApi, FileKey, FileState, Setup
from ggufleet_coordinator.processes.remote_dispatch import RemoteCatalog, RemoteDispatch
from ggufleet_coordinator.processes.remote_sequences import RemoteSequences
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.tasks import first


class FrontEnd(RemoteSequences):
    """Answers the FrontEndApi."""

    def __init__(self, setup: Setup, dispatcher: DispatcherApi) -> None:
        super().__init__(dispatcher)
        self._setup = setup
        self._metrics = Metrics(f"front end {setup.index}")
        self._dispatch = RemoteDispatch(dispatcher, self)
        self._catalog = RemoteCatalog(setup.settings, self._metrics, self._dispatch)
        self._api_keys = Keys({})
        self._ports: Ports | None = None
        self._frozen = False
        self._stack = contextlib.AsyncExitStack()
        self._reports: set[asyncio.Task[None]] = set()
        self._stopping, self._hurried = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        """Returns once it has been told to stop, and has done so."""
        async with self._stack:
            await self._stopping.wait()
            if self._ports:
                await first(self._ports.drain(), self._hurried.wait())

    async def load(self, hello: bytes) -> None:
        await self._catalog.load(Hello.FromString(hello))
        if not self._frozen:
            self._frozen = True
            gc.freeze()  # Each full collection would otherwise walk every module and vocabulary.

    def set_files(self, files: dict[FileKey, FileState]) -> None:
        self._catalog.update(files)
        if self._ports:
            self._reports.add(task := asyncio.create_task(self._ports.report_health()))
            task.add_done_callback(self._reports.discard)

    def set_keys(self, keys: Keys) -> None:
        self._api_keys = keys

    async def listen(self) -> Addresses:
        setup, dispatcher = self._setup, self._dispatcher
        inference = Inference(self._catalog, self._dispatch, self._catalog.texts, setup.settings)
        fleet = Fleet(inference, dispatcher.list_workers, self._scrape, dispatcher.ping)
        holdings = shared_holdings.attach(setup.holdings, setup.count, setup.index)
        ledger = Ledger(lambda: self._api_keys, dispatcher, *holdings)
        self._ports = Ports(setup.settings, self._metrics, fleet, ledger)
        return await self._stack.enter_async_context(self._ports.open())

    async def collect(self) -> list[Metric]:
        return list(self._metrics.registry.collect())

    def stop(self, at_once: bool) -> None:
        self._stopping.set()
        if at_once:
            self._hurried.set()

    async def _scrape(self) -> MergedMetrics:
        return MergedMetrics(await self._dispatcher.scrape())


class _LogRelay(logging.Handler):
    """Hands records to the dispatcher, whose program has set up the logs. Any thread may log."""

    def __init__(self, dispatcher: DispatcherApi) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self.format(record)  # This sets `message` and `exc_text`.
        fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
        self._loop.call_soon_threadsafe(self._dispatcher.log, fields)


async def _serve(setup: Setup) -> None:
    channel = Channel()
    dispatcher: DispatcherApi = channel.proxy(DispatcherApi)
    logging.root.addHandler(_LogRelay(dispatcher))
    logging.captureWarnings(True)
    for name, level in setup.log_levels.items():
        logging.getLogger(name).setLevel(level)
    front_end = FrontEnd(setup, dispatcher)
    # A service manager may signal every process. That is no second signal to the coordinator.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, front_end.stop, False)
    await channel.open(socket.socket(fileno=setup.socket), front_end)

    async def end_with_dispatcher() -> None:
        await channel.closed.wait()
        os._exit(1)  # Its connections break at once, so that their streams resume elsewhere.

    await first(front_end.run(), end_with_dispatcher())
    await channel.finish()
    os._exit(0)


if __name__ == "__main__":
    prepare_process()
    uvloop.run(_serve(pickle.load(sys.stdin.buffer)))
