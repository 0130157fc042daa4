"""The public ports and all that answers on them, in a lone process or in a front end."""

import asyncio
import contextlib
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ggufleet.rpc.credentials import server_credentials
from ggufleet.rpc.server import CHANNEL_OPTIONS, SERVER_OPTIONS, Addresses, bind
from ggufleet_coordinator.api.auth import Gate, Ledger
from ggufleet_coordinator.api.grpc.fleet_service import SERVICE_NAME as FLEET_SERVICE_NAME
from ggufleet_coordinator.api.grpc.fleet_service import FleetService, ListWorkers
from ggufleet_coordinator.api.grpc.handling import RpcHandlers
from ggufleet_coordinator.api.grpc.inference_service import SERVICE_NAME, InferenceService
from ggufleet_coordinator.api.grpc.session_service import SERVICE_NAME as SESSION_SERVICE_NAME
from ggufleet_coordinator.api.grpc.session_service import SessionService
from ggufleet_coordinator.api.limits import grpc_options
from ggufleet_coordinator.metrics import Metrics, Scrape
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.sessions.location import open_store
from ggufleet_coordinator.sessions.monitored import MonitoredStore
from ggufleet_coordinator.sessions.responses import ResponseStore
from ggufleet_coordinator.sessions.sessions import Sessions
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.tasks import cancel, first

_FLUSH_SECONDS = 0.5
"""The last replies and statuses get this long to leave, once their handlers have returned."""


@dataclass(frozen=True)
class Fleet:
    """What lies behind the ports."""

    inference: Inference
    list_workers: ListWorkers
    scrape: Scrape
    ping: Callable[[], Awaitable[object]]
    """Waits as a call's first token does, in the process that holds the workers' streams."""


class Ports:
    """Raises GgufleetError for unusable settings. With a `ledger`, the ports are shared."""

    def __init__(
        self,
        settings: CoordinatorSettings,
        metrics: Metrics,
        fleet: Fleet,
        ledger: Ledger | None = None,
    ) -> None:
        self._settings, self._metrics, self._fleet = settings, metrics, fleet
        self._shared = ledger is not None
        self._gate = Gate(settings, metrics, ledger)
        self._credentials = server_credentials(settings.tls_cert, settings.tls_key)
        self._rpc = RpcHandlers(self._gate)
        self._checks = health.aio.HealthServicer()
        options = dict((*SERVER_OPTIONS, *grpc_options(), ("grpc.so_reuseport", int(self._shared))))
        self._server = grpc.aio.server(interceptors=[self._rpc], options=list(options.items()))
        self._drain_http: Callable[[], Awaitable[None]] | None = None

    async def report_health(self) -> None:
        """Call this whenever a model may have gained its first worker or lost its last."""
        statuses = health_pb2.HealthCheckResponse
        status = statuses.SERVING if self._fleet.inference.models() else statuses.NOT_SERVING
        for name in ("", SERVICE_NAME, SESSION_SERVICE_NAME):
            await self._checks.set(name, status)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Addresses]:
        """Raises GgufleetError if a port is busy."""
        settings, fleet, server = self._settings, self._fleet, self._server
        store = MonitoredStore(open_store(settings.sessions), self._metrics.session_store_errors)
        sessions = Sessions(fleet.inference, store, settings, self._metrics)
        self._add_services(sessions)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._gate.accounting.close)
            stack.push_async_callback(store.close)
            stack.push_async_callback(sessions.close)
            http_address = None
            if settings.http_port is not None:
                from ggufleet_coordinator.api.http.server import serve_http  # slow to import

                behind = fleet.inference, ResponseStore(store), self._gate, fleet.scrape
                http = await stack.enter_async_context(
                    serve_http(*behind, settings, shared=self._shared)
                )
                http_address, self._drain_http = http.address, http.drain
            address = bind(
                server, settings.host, settings.port, self._credentials, shared=self._shared
            )
            # Only Linux has sockets that leave no file behind.
            own = f"unix-abstract:ggufleet-probe-{secrets.token_hex(8)}" * (sys.platform == "linux")
            if own:
                server.add_insecure_port(own)
            await self.report_health()
            await server.start()
            stack.push_async_callback(server.stop, _FLUSH_SECONDS)
            stack.push_async_callback(cancel, asyncio.create_task(self._watch_saturation(own)))
            yield Addresses(address, http_address, "https" if self._credentials else "http")

    async def drain(self) -> None:
        """Take no more calls, and give those under way their grace period."""
        await self._checks.enter_graceful_shutdown()
        # The server alone would also wait for health watches, which never end.
        stopping = asyncio.shield(self._server.stop(self._settings.grace_seconds))

        async def finish() -> None:
            if self._drain_http:
                await self._drain_http()
            await first(stopping, self._rpc.idle.wait())

        await first(finish(), asyncio.sleep(self._settings.grace_seconds))

    def _add_services(self, sessions: Sessions) -> None:
        server, rpc = self._server, self._rpc
        InferenceService(self._fleet.inference).add_to(server, rpc)
        SessionService(sessions).add_to(server, rpc)
        FleetService(self._fleet.list_workers).add_to(server, rpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._checks, server)
        names = SERVICE_NAME, SESSION_SERVICE_NAME, FLEET_SERVICE_NAME, health.SERVICE_NAME
        reflection.enable_server_reflection((*names, reflection.SERVICE_NAME), server)

    async def _watch_saturation(self, own_address: str) -> None:
        if not own_address:
            return
        async with grpc.aio.insecure_channel(own_address, CHANNEL_OPTIONS) as channel:
            call = channel.unary_unary(self._rpc.probe_method, bytes, bytes)

            async def probe() -> None:
                with contextlib.suppress(grpc.RpcError):  # The server may be stopping.
                    await call(b"")
                await self._fleet.ping()

            await self._gate.saturation.watch(probe, self._fleet.inference.pacer.delay)
