"""Keeps a stream open to each worker, and says what is wrong while there is none."""

import asyncio
import enum
import logging
import time
import weakref
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ggufleet.errors import GgufleetError
from ggufleet.rpc.channel import FINISH_ON_DRAIN, KNOWS_POOLING
from ggufleet.v1 import worker_pb2 as wire
from ggufleet.v1.worker_pb2_grpc import WorkerServiceStub
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.crash_suspects import Disconnect
from ggufleet_coordinator.workers.cursor import ProtocolError
from ggufleet_coordinator.workers.departure import Departure
from ggufleet_coordinator.workers.dialer import Dialer
from ggufleet_coordinator.workers.intake import Inbox
from ggufleet_coordinator.workers.link import Link
from ggufleet_coordinator.workers.pooling_link import PoolingLink
from ggufleet_coordinator.workers.pools import Pool, Pools
from ggufleet_coordinator.workers.streams import GrpcStream, Stream

log = logging.getLogger(__name__)

_WORKER_SERVICE = wire.DESCRIPTOR.services_by_name["WorkerService"].full_name
_HEALTH_SECONDS = 5.0
_HELLO_SECONDS = 30.0
_DISMISS_SECONDS = 0.5
_SILENCE_CHECKS = 25
"""How often a stream is checked within the silence that it is allowed."""
_FIRST_RETRY_SECONDS = 0.02
_LAST_RETRY_SECONDS = 0.5
_LOADING = "is still loading"
_DRAINING = "is stopping"
_RETIRED = "is no longer wanted"


class State(enum.StrEnum):
    UNREACHABLE = enum.auto()
    LOADING = enum.auto()
    REFUSED = enum.auto()
    """The address answers, but with no worker that this coordinator can use."""
    ATTACHED = enum.auto()


STANDBY, LEAVING = "standby", "leaving"

_RETRY_SECONDS = {State.LOADING: 0.05, State.REFUSED: 5.0}


class Connection:
    """One worker's address, dialled again whenever its stream ends.

    `name` is the NAME:PORT that resolved to the address, if one did.
    """

    def __init__(
        self,
        address: str,
        name: str | None,
        dialer: Dialer,
        pools: Pools,
        settings: CoordinatorSettings,
        on_change: Callable[[], Awaitable[None]],
    ) -> None:
        self.address = address
        self.state = State.UNREACHABLE
        self.problem = "does not answer"
        self.attached: tuple[Pool, Link] | None = None
        self._name = name
        self._dialer = dialer
        self._pools = pools
        self._settings = settings
        self._on_change = on_change
        self._quiet = True
        self._logged = ""
        self._retired = False
        self._silent_checks = 0
        self._departure: Departure | None = None
        self._last_pool: Callable[[], Pool | None] = lambda: None
        self._parted = False
        """Whether the last stream ended by agreement."""
        self._has_socket = bool(settings.socket_prefix)
        """Whether the worker had a Unix socket when it was last ready, or else should get one."""

    @property
    def health(self) -> str:
        """Its State, or STANDBY or LEAVING for an attached worker that gets no new requests."""
        if not (attached := self.attached):
            return self.state
        pool, link = attached
        if link not in pool.links:
            return LEAVING
        return State.ATTACHED if pool.serving else STANDBY

    async def run(self) -> None:
        """Keep dialling until this is cancelled, or is retired and has no sequences left."""
        retry = _FIRST_RETRY_SECONDS
        while not self._retired or (self._is_missed() and not self._parted):
            began = time.monotonic()
            state, problem = await self._attempt()
            lasting = state is State.REFUSED or (
                state is State.UNREACHABLE and retry == _LAST_RETRY_SECONDS
            )
            if self.state is State.ATTACHED:
                if time.monotonic() - began > _LAST_RETRY_SECONDS:
                    retry = _FIRST_RETRY_SECONDS
                level = logging.INFO if problem in (_DRAINING, _RETIRED) else logging.WARNING
                log.log(level, "lost worker %s: it %s", self.address, problem)
                self._logged = problem
            elif lasting and not self._quiet and problem != self._logged:
                log.warning("worker %s %s", self.address, problem)
                self._logged = problem
            await self._set_state(state, problem)
            await asyncio.sleep(_RETRY_SECONDS.get(state, retry))
            retry = min(2 * retry, _LAST_RETRY_SECONDS)

    def start_logging(self, logged: str = "") -> None:
        """From now on, log each lasting problem once, but for one that is already `logged`."""
        self._quiet, self._logged = False, logged

    def retire(self) -> None:
        """Give the worker no more requests, and hang up once no stream needs it."""
        self._retired = True
        self._begin_departure(stopping=False)

    def _begin_departure(self, *, stopping: bool) -> None:
        if self.attached and self._departure:
            self._pools.retire(*self.attached)
            self._departure.begin(stopping=stopping)

    def _is_missed(self) -> bool:
        """Whether streams wait for a worker with the file that this one last had."""
        pool = self._last_pool()
        return pool is not None and pool.stranded

    async def _attempt(self) -> tuple[State, str]:
        # A new channel resolves the name again, and has no backoff of its own to wait out.
        async with self._dialer.open(self.address, self._name) as channel:
            unready = False
            try:
                request = health_pb2.HealthCheckRequest(service=_WORKER_SERVICE)
                check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
                reply = await check(request, timeout=_HEALTH_SECONDS)
                # A worker that is stopping is not ready either, but unlike one that loads it lets a
                # coordinator attach. One that has been let go is left to exit.
                unready = reply.status != health_pb2.HealthCheckResponse.SERVING
                if unready and self._parted and not self._is_missed():
                    return State.LOADING, _LOADING
                local = await self._dialer.open_local(self.address)
                if not unready:
                    self._has_socket = local is not None
                if local:
                    with closing(local):
                        return State.UNREACHABLE, await self._attach(local)
                if unready and self._has_socket:
                    # It could get ready during a gRPC call, and would then be left on gRPC.
                    return State.LOADING, _LOADING
                call = WorkerServiceStub(channel).Attach(
                    metadata=(*self._dialer.metadata, FINISH_ON_DRAIN, KNOWS_POOLING)
                )
                return State.UNREACHABLE, await self._attach(GrpcStream(call))
            except grpc.aio.AioRpcError as error:
                log.debug("worker %s: %s", self.address, error.details())
                if unready:
                    return State.LOADING, _LOADING
                if refusal := self._dialer.refusal(error):
                    return State.REFUSED, refusal
                return State.UNREACHABLE, self._dialer.absence(error)
            except ConnectionError:
                return State.UNREACHABLE, "does not answer"
            except TimeoutError:
                return State.UNREACHABLE, "does not introduce itself"
            except (GgufleetError, ProtocolError) as error:
                return State.REFUSED, f"cannot be used: {error}"
            except Exception:
                log.exception("the stream of worker %s failed", self.address)
                return State.REFUSED, "caused an internal error"

    async def _attach(self, stream: Stream) -> str:
        """Serve from the worker for as long as that can be done. Returns why it no longer can."""
        async with asyncio.timeout(_HELLO_SECONDS):
            first, second = await stream.read(), await stream.read()
        if not (first and second):
            return "closed its stream"
        if not (first.HasField("hello") and second.HasField("status")):
            raise ProtocolError("it did not begin with a Hello and a Status")
        if unfit := self._unfit(second.status):
            return unfit[1]
        await self._set_state(State.LOADING, _LOADING)
        pool = await self._pools.pool_for(first.hello)
        if self._retired and not pool.stranded:
            self._parted = True
            return _RETIRED
        link = (PoolingLink if first.hello.HasField("pooling") else self._pools.link_type)(
            self.address, first.hello, second.status, self._settings.run_ahead, pool.metrics
        )
        self.attached, self._last_pool = (pool, link), weakref.ref(pool)
        self._departure = departure = Departure(pool, link)
        if leaving := self._retired or second.status.finishing:
            departure.begin(stopping=second.status.finishing)
        self._pools.join(pool, link, retired=leaving)
        disconnect = Disconnect.AGREED  # if this is cancelled
        inbox = Inbox(link, self._pools.intake)
        ends = [
            asyncio.create_task(self._read(departure, inbox, stream)),
            asyncio.create_task(self._watch()),
            asyncio.create_task(_await_departure(departure)),
        ]
        sender = asyncio.create_task(_send_commands(link, stream))
        try:
            log.info("worker %s serves %s on %s", self.address, pool.name, link.device)
            await self._set_state(State.ATTACHED, "")
            await asyncio.wait([*ends, sender], return_when=asyncio.FIRST_COMPLETED)
            disconnect = Disconnect.FAULTY  # if the reader, the sender or the inbox raises
            if sender.done():
                sender.result()
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            inbox.finish()
            disconnect, problem = next(filter(asyncio.Task.done, ends)).result()
            return problem
        finally:
            self._parted = disconnect is Disconnect.AGREED
            try:
                if self._parted:
                    await _dismiss(stream)
            finally:
                for task in (*ends, sender):
                    task.cancel()
                inbox.drain()  # Its sequences are about to be another worker's.
                self.attached = self._departure = None
                self._pools.leave(pool, link, disconnect)

    async def _read(
        self, departure: Departure, inbox: Inbox, stream: Stream
    ) -> tuple[Disconnect, str]:
        try:
            while event := await stream.read():
                self._silent_checks = 0
                inbox.put(event)
                if not event.HasField("status"):
                    continue
                if unfit := self._unfit(event.status):
                    return unfit
                if event.status.finishing and not departure.stopping:
                    log.info("worker %s is stopping, and gets no more requests", self.address)
                    self._begin_departure(stopping=True)
                    await self._on_change()
        except (grpc.aio.AioRpcError, ConnectionError) as error:
            log.debug("worker %s: %s", self.address, error)
            return Disconnect.BROKEN, "does not answer"
        return Disconnect.BROKEN, "closed its stream"

    async def _watch(self) -> tuple[Disconnect, str]:
        """Returns when the worker has been silent for too long.

        It counts checks and not seconds, so that a stall of this process condemns no worker.
        """
        seconds = self._settings.silence_seconds
        self._silent_checks = 0
        while self._silent_checks < _SILENCE_CHECKS - 1:
            await asyncio.sleep(seconds / _SILENCE_CHECKS)
            self._silent_checks += 1
        return Disconnect.BROKEN, f"has been silent for {seconds:g} s"

    def _unfit(self, status: wire.Status) -> tuple[Disconnect, str] | None:
        seconds = self._settings.silence_seconds
        if status.draining:
            return Disconnect.AGREED, _DRAINING
        if status.stalled_seconds >= seconds * (_SILENCE_CHECKS - 1) / _SILENCE_CHECKS:
            return Disconnect.FAULTY, f"has made no progress for {seconds:g} s (--silence-seconds)"
        return None

    async def _set_state(self, state: State, problem: str) -> None:
        self.state, self.problem = state, problem
        await self._on_change()


async def _send_commands(link: Link, stream: Stream) -> None:
    while await stream.write(await link.next_commands()):
        pass


async def _await_departure(departure: Departure) -> tuple[Disconnect, str]:
    await departure.wait()
    return Disconnect.AGREED, _DRAINING if departure.stopping else _RETIRED


async def _dismiss(stream: Stream) -> None:
    """A worker would take a plain hang-up for a cut link, and wait for us before it stops."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_DISMISS_SECONDS):
            await stream.dismiss()
