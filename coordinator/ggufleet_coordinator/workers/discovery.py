"""The addresses of the workers: those that were listed, and those that names resolve to."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial

from ggufleet.errors import GgufleetError
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.connection import LEAVING, STANDBY, Connection, State
from ggufleet_coordinator.workers.dialer import Dialer
from ggufleet_coordinator.workers.pools import Pools

log = logging.getLogger(__name__)


class Discovery:
    """Keeps a Connection to each address. Raises GgufleetError for unreadable credentials."""

    def __init__(
        self,
        settings: CoordinatorSettings,
        pools: Pools,
        metrics: Metrics,
        on_change: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._settings = settings
        self._on_change = on_change
        self._ever_attached = False
        for health in (*State, STANDBY, LEAVING):
            metrics.workers.labels(health).set_function(partial(self._count, health))
        self._connect = partial(
            Connection,
            dialer=Dialer(settings),
            pools=pools,
            settings=settings,
            on_change=self._changed,
        )
        self._tasks = asyncio.TaskGroup()
        self._listed: dict[str, Connection] = {
            address: self._connect(address, None) for address in dict.fromkeys(settings.workers)
        }
        self._found: dict[str, Connection] = {}
        self._leaving: set[Connection] = set()
        self._started = False
        self._answers: dict[str, set[str]] = {}
        """For each name that has been looked up, its last addresses."""

    @property
    def connections(self) -> list[Connection]:
        return [*self._listed.values(), *self._found.values(), *self._leaving]

    async def run(self) -> None:
        """Dial the workers and look up their names until this is cancelled."""
        async with self._tasks:
            for connection in self._listed.values():
                self._tasks.create_task(connection.run())
            for name in set(self._settings.worker_dns):
                self._tasks.create_task(self._follow(name))
            await asyncio.Future()

    async def await_workers(self) -> None:
        """Wait until all are attached, or for `startup_seconds`.

        With only a list, it is a GgufleetError if none has been by then, and the time starts again
        for as long as one is loading and none has been attached.
        """
        seconds, names = self._settings.startup_seconds, set(self._settings.worker_dns)
        deadline = time.monotonic() + seconds
        while True:
            states = {connection.state for connection in self.connections}
            settled = states <= {State.ATTACHED, State.REFUSED} and names == self._answers.keys()
            if State.LOADING in states and not self._ever_attached and not names:
                deadline = time.monotonic() + seconds
            elif settled or time.monotonic() >= deadline:
                break
            await asyncio.sleep(0.01)
        absent = [each for each in self.connections if each.state is not State.ATTACHED]
        problems = "; ".join(f"{each.address} {each.problem}" for each in absent)
        if not self._ever_attached and not names:
            cure = "" if states == {State.REFUSED} else "; start one, or check its address"
            raise GgufleetError(f"no worker came up: {problems}{cure}")
        if problems:
            log.warning("serving without some workers, which will join when they can: %s", problems)
        for connection in self.connections:
            connection.start_logging(connection.problem)
        self._started = True

    def _count(self, health: str) -> int:
        return sum(connection.health == health for connection in self.connections)

    async def _changed(self) -> None:
        # From its first worker on, probes call the coordinator ready, so it must not give up.
        self._ever_attached = self._ever_attached or any(each.attached for each in self.connections)
        if self._on_change:
            await self._on_change()

    async def _follow(self, name: str) -> None:
        """Poll DNS. gRPC itself would look a name up again only once every address had failed."""
        failing = False
        while True:
            try:
                self._answers[name], failing = await asyncio.to_thread(resolve, name), False
            except (OSError, UnicodeError) as error:
                if not failing:
                    log.warning(
                        "cannot look up %s, so its workers stay as they are: %s", name, error
                    )
                failing = True
                self._answers.setdefault(name, set())
            self._reconcile()
            await self._changed()
            await asyncio.sleep(self._settings.dns_seconds)

    def _reconcile(self) -> None:
        wanted = {address: name for name, found in self._answers.items() for address in found}
        for address in self._found.keys() - wanted.keys():
            log.info("worker %s has left DNS, and gets no more requests", address)
            connection = self._found.pop(address)
            self._leaving.add(connection)
            connection.retire()
        for address in sorted(wanted.keys() - self._found.keys() - self._listed.keys()):
            connection = self._found[address] = self._connect(address, wanted[address])
            if self._started:
                connection.start_logging()
            self._tasks.create_task(self._keep(connection))

    async def _keep(self, connection: Connection) -> None:
        await connection.run()
        self._leaving.remove(connection)


def resolve(name: str) -> set[str]:
    """Returns the workers' addresses that NAME:PORT stands for. It may block for seconds."""
    host, _, port = name.rpartition(":")
    answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    hosts = {str(answer[4][0]) for answer in answers}
    # A worker with an address in each family would otherwise count twice.
    return {f"{each}:{port}" for each in hosts if ":" not in each} or {
        f"[{each}]:{port}" for each in hosts
    }
