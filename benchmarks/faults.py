"""A fleet of real processes on loopback, and the faults that can be done to it."""

import asyncio
import operator
import os
import random
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.relay import Relay
from benchmarks.servers import metric, ready
from ggufleet.errors import GgufleetError
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.child import Child
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_worker.settings import WorkerSettings

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
CUT_LINK = "cut link"
FRONT_END_KILL = "front-end kill"

_PATIENCE_SECONDS = 180
_LOGS = LogStyle("warning", stamped=True)  # which says why a coordinator gave up on a worker


class Fleet:
    """Every coordinator reaches every worker through that worker's relay.

    Only the first coordinator has the settings' `processes`. The others have one.
    """

    def __init__(
        self,
        workers: Sequence[WorkerSettings],
        coordinator: CoordinatorSettings,
        relays: list[Relay],
    ) -> None:
        self._settings, self._coordinator, self._relays = list(workers), coordinator, relays
        self.workers: dict[int, Child] = {}
        self.coordinators: dict[int, Child] = {}
        self._struck: dict[int, str] = {}
        self._spares: list[Child] = []

    @property
    def model(self) -> Path:
        """The file that workers are started on."""
        return self._settings[0].model

    async def start(self, coordinators: int) -> None:
        """Undo every fault, start whatever is missing, and wait until all are attached."""
        for index, kind in self._struck.items():
            if kind == CUT_LINK:
                self._relays[index].reset()
                self._relays[index].silent = False
            elif kind == "freeze":
                os.kill(self.workers[index].pid, signal.SIGCONT)
            else:
                await asyncio.to_thread(self.workers.pop(index).stop)
        self._struck.clear()

        for index in set(range(len(self._relays))) - set(self.workers):
            self.workers[index] = self._new_worker(index)
        for index, relay in enumerate(self._relays):
            relay.targets = [(await asyncio.to_thread(ready, self.workers[index])).grpc]
        for index in set(range(coordinators)) - set(self.coordinators):
            settings = replace(self._coordinator, processes=1) if index else self._coordinator
            self.coordinators[index] = Child(f"coordinator {index}", settings, _LOGS)
        for coordinator in self.coordinators.values():
            await asyncio.to_thread(ready, coordinator)
        await _until("every front end is back", self._front_ends_listen)
        await _until("every worker is attached", partial(self._attached, operator.eq))

    async def strike_worker(self, kind: str, rng: random.Random) -> int:
        """Inject a fault into a busy worker, and return how many streams failed over."""
        sound = [index for index in sorted(self.workers) if index not in self._struck]
        rng.shuffle(sound)
        abrupt = rng.random() < 0.5
        before = await self._failovers()
        for index in sound:
            if await read(self.workers[index], "num_requests_running"):
                break
        else:
            return 0
        self._struck[index] = kind
        if kind == CUT_LINK:
            self._relays[index].silent = True
            if abrupt:
                self._relays[index].reset()
        else:
            os.kill(self.workers[index].pid, SIGNALS[kind])
        await _until(f"the {kind} is noticed", partial(self._attached, operator.le))
        await _until("its streams have moved", self._none_is_leaving)
        return await self._failovers() - before

    async def load_spares(self, model: Path) -> None:
        """Have a new worker ready on `model` for each old one. No coordinator reaches them yet."""
        self._settings = [replace(each, model=model) for each in self._settings]
        self._spares = [self._new_worker(index) for index in sorted(self.workers)]
        for spare in self._spares:
            await asyncio.to_thread(ready, spare)

    async def replace_worker(self, index: int, mishap: str | None = None) -> int:
        """Stop a worker with SIGTERM and put a spare in its place. Returns its streams then.

        The `mishap` "freeze" or CUT_LINK has the coordinators lose it just as it is told to stop.
        With FRONT_END_KILL, some of its streams lose their front end.
        """
        old, relay = self.workers[index], self._relays[index]
        streams = await read(old, "num_requests_running")
        if mishap == CUT_LINK:
            relay.targets = []
            relay.reset()
        elif mishap == "freeze":
            os.kill(old.pid, SIGNALS[mishap])
        stop = partial(old.stop, self._settings[index].grace_seconds)
        stopped = asyncio.get_running_loop().run_in_executor(None, stop)
        if mishap == FRONT_END_KILL:
            await self.kill_front_end()
        elif mishap:
            await asyncio.sleep(1.25 * self._coordinator.silence_seconds)
            relay.targets = [ready(old).grpc]
            if mishap == "freeze":
                os.kill(old.pid, signal.SIGCONT)
        await stopped
        self.workers[index] = self._spares.pop(0)
        relay.targets = [ready(self.workers[index]).grpc]
        return streams

    def kill_coordinator(self, index: int) -> None:
        _kill(self.coordinators.pop(index))

    async def kill_front_end(self) -> int:
        """Kill the first coordinator's front end that has most connections. Returns its calls."""
        coordinator = self.coordinators[0]
        restarts = await read(coordinator, "front_end_restarts_total")
        before = await read(coordinator, "requests_total", status="UNAVAILABLE")
        port = int(ready(coordinator).grpc.rpartition(":")[2])
        max(self._front_ends(), key=lambda each: _count_sockets(each, port)).kill()

        async def noticed() -> bool:
            with suppress(OSError):  # It may have been the only one.
                return await read(coordinator, "front_end_restarts_total") > restarts
            return False

        await _until("the front end's death is noticed", noticed)
        return await read(coordinator, "requests_total", status="UNAVAILABLE") - before

    def close(self) -> None:
        for child in [*self.coordinators.values(), *self.workers.values(), *self._spares]:
            _kill(child)
        for relay in self._relays:
            relay.close()

    def _new_worker(self, index: int) -> Child:
        return Child(f"worker {index}", self._settings[index], _LOGS)

    def _front_ends(self) -> list[psutil.Process]:
        """A lone coordinator has none, and its children are the helpers of its grammars."""
        lone = self._coordinator.processes == 1
        return [] if lone else psutil.Process(self.coordinators[0].pid).children()

    async def _front_ends_listen(self) -> bool:
        port = int(ready(self.coordinators[0]).grpc.rpartition(":")[2])
        listening = sum(_count_sockets(each, port) > 0 for each in self._front_ends())
        return listening + 1 == self._coordinator.processes

    async def _failovers(self) -> int:
        return sum([await read(each, "failovers_total") for each in self.coordinators.values()])

    async def _none_is_leaving(self) -> bool:
        coordinators = self.coordinators.values()
        return not any([await read(each, "workers", state="leaving") for each in coordinators])

    async def _attached(self, compare: Callable[[int, int], bool]) -> bool:
        """Compare each coordinator's count of attached workers with the number of healthy ones."""
        sound = len(self.workers) - len(self._struck)
        for coordinator in self.coordinators.values():
            if not compare(await read(coordinator, "workers", state="attached"), sound):
                return False
        return True


@asynccontextmanager
async def open_fleet(
    workers: Sequence[WorkerSettings], processes: int, **coordinator: Any
) -> AsyncIterator[Fleet]:
    """Nothing runs until `start`. `coordinator` holds the other CoordinatorSettings."""
    relays = [Relay() for _ in workers]
    addresses = tuple(relay.address for relay in relays)
    fleet = Fleet(
        workers, CoordinatorSettings(addresses, processes=processes, **coordinator), relays
    )
    try:
        yield fleet
    finally:
        fleet.close()


async def read(server: Child, name: str, **labels: str) -> int:
    return int(await asyncio.to_thread(metric, server, name, **labels))


def _count_sockets(process: psutil.Process, port: int) -> int:
    return sum(bool(each.laddr and each.laddr.port == port) for each in process.net_connections())


def _kill(child: Child) -> None:
    os.kill(child.pid, signal.SIGKILL)
    child.stop()


async def _until(what: str, condition: Callable[[], Awaitable[bool]]) -> None:
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not await condition():
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise GgufleetError(f"waited in vain for {_PATIENCE_SECONDS} s until {what}") from None
