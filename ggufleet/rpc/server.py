"""What the coordinator and the worker share as servers: gRPC options, ports, metrics, probes."""

import logging
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

import grpc
import prometheus_client

from ggufleet.errors import GgufleetError
from ggufleet.rpc.channel import CHANNEL_OPTIONS, MAX_MESSAGE_BYTES

__all__ = [
    "CHANNEL_OPTIONS",
    "LATENCY_BUCKETS",
    "SERVER_OPTIONS",
    "Addresses",
    "MetricsServer",
    "bind",
    "listen",
    "reserve",
    "start_metrics",
]

log = logging.getLogger(__name__)

SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # gRPC's default lets a second server share the port and take half of the calls.
    ("grpc.so_reuseport", 0),
    # Ping silent peers, so that what a vanished one held is freed.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A call may be silent for minutes in a queue. Never hang up on a peer for pinging meanwhile.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
)

LATENCY_BUCKETS = (
    *(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0),
)
"""Histogram bounds in seconds. prometheus-client's start at 5 ms, which is several decode steps."""


@dataclass(frozen=True)
class Addresses:
    """Where a server listens, each as host:port."""

    grpc: str
    http: str | None
    scheme: str = "http"
    """The scheme of the `http` address: "http" or "https"."""


@dataclass(frozen=True)
class MetricsServer:
    """A running endpoint for /metrics, /healthz and /readyz."""

    address: str
    close: Callable[[], None]


class _QuietHandler(WSGIRequestHandler):
    timeout = 30  # for a peer that connects and says nothing

    def log_message(self, format: str, *arguments: Any) -> None:
        """Log nothing, because probes and scrapes would drown the log."""


class _HttpServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, family: socket.AddressFamily, address: Any) -> None:
        self.address_family = family
        super().__init__(address, _QuietHandler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("an HTTP connection failed", exc_info=True)


def bind(
    server: grpc.Server | grpc.aio.Server,
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None = None,
    *,
    shared: bool = False,
) -> str:
    """Make `server` listen, on any free port if `port` is 0. Returns host:port.

    A `shared` port is one from `reserve`, and needs a server with the option grpc.so_reuseport.
    """
    try:
        # gRPC hides the cause of a failure and logs a page of its own, so try the port first.
        _try_port(host, port, shared)
        if credentials:
            return _join(host, server.add_secure_port(_join(host, port), credentials))
        return _join(host, server.add_insecure_port(_join(host, port)))
    except (OSError, RuntimeError) as error:
        raise _cannot_listen(host, port, error) from None


def listen(host: str, port: int, *, shared: bool = False) -> tuple[socket.socket, str]:
    """A listening socket, on any free port if `port` is 0, and its host:port."""
    try:
        family, address = _try_port(host, port, shared)
        listener = socket.create_server(
            address, family=family, reuse_port=shared, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return listener, _join(host, listener.getsockname()[1])


@contextmanager
def reserve(host: str, port: int) -> Iterator[int]:
    """Hold a port, or any free one, for processes that will share it. Only Linux can."""
    with ExitStack() as stack:
        try:
            family, address = _try_port(host, port)
            holder = stack.enter_context(socket.socket(family))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
            port = holder.getsockname()[1]
            # Until one of those listens, another server could reserve the port too, and join them.
            lock = stack.enter_context(socket.socket(socket.AF_UNIX))
            lock.bind(f"\0ggufleet-{_join(address[0], port)}")
        except OSError as error:
            raise _cannot_listen(host, port, error) from None
        yield port


def start_metrics(
    registry: prometheus_client.CollectorRegistry,
    host: str,
    port: int,
    *,
    live: Callable[[], bool] = lambda: True,
    ready: Callable[[], bool] = lambda: True,
) -> MetricsServer:
    """Serve /metrics, /healthz and /readyz from threads of their own. Port 0 is any free one."""
    scrape = prometheus_client.make_wsgi_app(registry)
    probes = {"/healthz": live, "/readyz": ready}

    def answer(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path = request["PATH_INFO"]
        if path == "/metrics":
            body: Iterable[bytes] = scrape(request, respond)
            return body
        if path in probes:
            status = "200 OK" if probes[path]() else "503 Service Unavailable"
        else:
            status = "404 Not Found"
        respond(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    try:
        server = _HttpServer(*_try_port(host, port))
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    server.set_app(answer)
    thread = threading.Thread(target=server.serve_forever, args=[0.1], name="http", daemon=True)
    thread.start()

    def close() -> None:
        server.shutdown()
        server.server_close()
        thread.join()

    return MetricsServer(_join(host, server.server_port), close)


def _try_port(host: str, port: int, shared: bool = False) -> tuple[socket.AddressFamily, Any]:
    if not 0 <= port <= 65535:
        raise GgufleetError(f"port is {port}; it must be from 1 to 65535, or 0 for any free port")
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        probe.bind(address)
    return family, address


def _cannot_listen(host: str, port: int, error: Exception) -> GgufleetError:
    cause = error.strerror if isinstance(error, OSError) else "gRPC could not bind it"
    return GgufleetError(
        f"cannot listen on {_join(host, port)}: {cause}; choose another port or host"
    )


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
