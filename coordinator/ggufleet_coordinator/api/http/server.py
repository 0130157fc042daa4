"""Runs uvicorn within the coordinator's event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial

import uvicorn

from ggufleet.rpc.credentials import server_context
from ggufleet.rpc.reloading import Reloading
from ggufleet.rpc.server import listen
from ggufleet_coordinator.api.auth import Gate
from ggufleet_coordinator.api.http.app import make_app
from ggufleet_coordinator.api.http.connections import Connections
from ggufleet_coordinator.api.http.cors import allow_origins
from ggufleet_coordinator.api.http.exchange import InFlight
from ggufleet_coordinator.api.http.gate import Gated
from ggufleet_coordinator.api.limits import http_connections
from ggufleet_coordinator.metrics import Scrape
from ggufleet_coordinator.requests.inference import Inference
from ggufleet_coordinator.sessions.responses import ResponseStore
from ggufleet_coordinator.settings import CoordinatorSettings

_IDLE_SECONDS = 120
"""Clients and proxies drop an idle connection sooner, so none is closed as they reuse it."""

_FLUSH_SECONDS = 0.5
"""At shutdown, the last answers get this long to leave."""


@dataclass(frozen=True)
class HttpServer:
    address: str
    drain: Callable[[], Awaitable[None]]
    """Refuses new requests and waits for the rest. Probes and /metrics still answer."""


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The coordinator handles signals itself.


@contextlib.asynccontextmanager
async def serve_http(
    inference: Inference,
    store: ResponseStore,
    gate: Gate,
    scrape: Scrape,
    settings: CoordinatorSettings,
    *,
    shared: bool,
) -> AsyncIterator[HttpServer]:
    """Listen on the settings' `http_port`. Raises GgufleetError if it is busy."""
    assert settings.http_port is not None
    in_flight, limit = InFlight(), http_connections()
    app = Gated(make_app(inference, store, scrape, in_flight), gate, limit)
    config = uvicorn.Config(
        allow_origins(app, settings.cors_origins),
        http="h11",  # httptools would take headers of any size
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    server = _EmbeddedServer(config)
    tls = None
    if (cert := settings.tls_cert) and (key := settings.tls_key):
        tls = Reloading(partial(server_context, cert, key), cert, key).get
    connections = Connections(config, server.server_state, limit, tls)
    listener, address = listen(settings.host, settings.http_port, shared=shared)
    serving = asyncio.create_task(server.serve([]))  # Connections does the accepting.
    accepting = asyncio.create_task(connections.serve(listener))
    try:
        yield HttpServer(address, in_flight.drain)
    finally:
        accepting.cancel()
        server.should_exit = True
        await asyncio.wait([accepting, serving], timeout=_FLUSH_SECONDS)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
