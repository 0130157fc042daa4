"""The coordinator as a process: its ports, its start and its end."""

import asyncio
import contextlib
import gc
import signal
import sys
from collections.abc import Awaitable, Callable

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ggufleet.rpc.credentials import server_credentials
from ggufleet.rpc.server import SERVER_OPTIONS, Addresses, bind
from ggufleet_coordinator.api.auth import Gate
from ggufleet_coordinator.api.grpc.fleet_service import SERVICE_NAME as FLEET_SERVICE_NAME
from ggufleet_coordinator.api.grpc.fleet_service import FleetService
from ggufleet_coordinator.api.grpc.handling import RpcHandlers
from ggufleet_coordinator.api.grpc.inference_service import SERVICE_NAME, InferenceService
from ggufleet_coordinator.api.grpc.session_service import SERVICE_NAME as SESSION_SERVICE_NAME
from ggufleet_coordinator.api.grpc.session_service import SessionService
from ggufleet_coordinator.api.limits import grpc_options, raise_file_limit
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.requests.dispatch import LocalDispatch
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.requests.model_text import ModelTexts
from ggufleet_coordinator.sessions.location import open_store
from ggufleet_coordinator.sessions.monitored import MonitoredStore
from ggufleet_coordinator.sessions.responses import ResponseStore
from ggufleet_coordinator.sessions.sessions import Sessions
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.discovery import Discovery
from ggufleet_coordinator.workers.pools import Pools

__all__ = ["CoordinatorSettings", "run_coordinator"]

_FLUSH_SECONDS = 0.5
"""The last replies and statuses get this long to leave, once their handlers have returned."""

_SWITCH_SECONDS = 0.0002
"""A thread that renders a long chat would otherwise keep the GIL for 5 ms at each write."""


def run_coordinator(settings: CoordinatorSettings, on_ready: Callable[[Addresses], None]) -> None:
    """Serve until SIGTERM or SIGINT. A second signal cuts the grace period short.

    Call it on the main thread. Raises GgufleetError if a port is busy or no worker comes up.
    """
    sys.setswitchinterval(_SWITCH_SECONDS)
    raise_file_limit()
    uvloop.run(_serve(settings, on_ready))


async def _serve(settings: CoordinatorSettings, on_ready: Callable[[Addresses], None]) -> None:
    signals = asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    metrics = Metrics()
    gate = Gate(settings, metrics)
    credentials = server_credentials(settings.tls_cert, settings.tls_key)
    texts = ModelTexts()
    pools = Pools(settings, metrics, texts.load)
    dispatch = LocalDispatch(settings.max_waiting)
    inference = Inference(pools, dispatch, texts, settings)
    store = MonitoredStore(open_store(settings.sessions), metrics.session_store_errors)
    sessions = Sessions(inference, store, settings, metrics)
    rpc = RpcHandlers(gate)
    checks = health.aio.HealthServicer()
    server = grpc.aio.server(interceptors=[rpc], options=(*SERVER_OPTIONS, *grpc_options()))
    InferenceService(inference).add_to(server, rpc)
    SessionService(sessions).add_to(server, rpc)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = SERVICE_NAME, SESSION_SERVICE_NAME, FLEET_SERVICE_NAME, health.SERVICE_NAME
    reflection.enable_server_reflection((*names, reflection.SERVICE_NAME), server)

    async def report_health() -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", SERVICE_NAME, SESSION_SERVICE_NAME):
            await checks.set(name, statuses.SERVING if pools.attached() else statuses.NOT_SERVING)

    discovery = Discovery(settings, pools, metrics, report_health)
    FleetService(discovery, pools, dispatch).add_to(server, rpc)

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(gate.accounting.close)
        stack.push_async_callback(store.close)
        stack.push_async_callback(sessions.close)
        http = None
        if settings.http_port is not None:
            from ggufleet_coordinator.api.http.server import serve_http  # slow to import

            http = await stack.enter_async_context(
                serve_http(inference, ResponseStore(store), gate, metrics.registry, settings)
            )
        address = bind(server, settings.host, settings.port, credentials)
        scheme = "https" if credentials else "http"
        addresses = Addresses(address, http.address if http else None, scheme)
        await report_health()
        await server.start()
        stack.push_async_callback(_cancel, asyncio.create_task(discovery.run()))
        stack.push_async_callback(server.stop, _FLUSH_SECONDS)

        async def start() -> None:
            await discovery.await_workers()
            gc.freeze()  # Each full collection would otherwise walk every module and vocabulary.
            on_ready(addresses)
            await asyncio.Future()

        await _first(start(), signals.get())
        await checks.enter_graceful_shutdown()
        # The server alone would also wait for health watches, which never end.
        stopping = asyncio.shield(server.stop(settings.grace_seconds))

        async def drain() -> None:
            if http:
                await http.drain()
            await _first(stopping, rpc.idle.wait())

        await _first(drain(), asyncio.sleep(settings.grace_seconds), signals.get())


async def _first(*work: Awaitable[object]) -> None:
    """Wait until one of `work` returns or raises, and cancel the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        await _cancel(task)
    for task in done:
        task.result()


async def _cancel(task: asyncio.Future[object]) -> None:
    task.cancel()
    await asyncio.wait([task])
