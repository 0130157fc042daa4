"""Runs a worker process: its ports, its health and its engine."""

import gc
import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry

from ggufleet.errors import GgufleetError
from ggufleet.modelfile import read_model
from ggufleet.modelfile.pooling import pooling_type
from ggufleet.rpc.credentials import check_exposure, read_token, server_credentials
from ggufleet.rpc.local import socket_name
from ggufleet.rpc.server import SERVER_OPTIONS, Addresses, bind, start_metrics
from ggufleet.v1 import worker_pb2_grpc
from ggufleet_worker.engine.base import BaseEngine
from ggufleet_worker.engine.pooling_startup import open_pooling_engine
from ggufleet_worker.engine.startup import open_engine
from ggufleet_worker.service.attach import WorkerService
from ggufleet_worker.service.health import SERVICE_NAME, Health
from ggufleet_worker.service.local import LocalServer
from ggufleet_worker.service.metrics import EngineMetrics
from ggufleet_worker.service.signals import until_signalled
from ggufleet_worker.service.watchdog import watched
from ggufleet_worker.settings import WorkerSettings

__all__ = ["WorkerSettings", "run_worker"]

log = logging.getLogger(__name__)

_MAX_CALLS = 1024  # each attached coordinator keeps a thread, and threads are made on demand
_GRACE_SECONDS = 0.1  # for the last health update to reach its watchers
_DRAIN_SECONDS = 1.5  # for coordinators to hear that this is no death
_SWITCH_SECONDS = 0.0002  # by default a gRPC thread may keep the GIL for 5 ms, or seven steps


def run_worker(settings: WorkerSettings, on_ready: Callable[[Addresses], None]) -> None:
    """Serve until SIGTERM or SIGINT. Raises a GgufleetError if the worker cannot start or go on.

    A second signal cuts the grace period short.

    Call it on the main thread, which becomes the engine's: a signal then cuts short a load or a
    step, and the device is freed by the thread that owns it.
    """
    token = read_token(settings.worker_token_file) if settings.worker_token_file else None
    credentials = server_credentials(settings.tls_cert, settings.tls_key, settings.tls_ca)
    check_exposure(
        settings.host,
        guarded=bool(token or settings.tls_ca),
        insecure=settings.insecure,
        cure="--worker-token-file or --tls-ca",
    )
    service, probes, registry = WorkerService(token), Health(), CollectorRegistry()
    local = LocalServer(service)

    def drain() -> None:
        probes.set_ready(False)
        service.drain(settings.grace_seconds)

    def stop_serving() -> None:
        if draining := service.draining:
            service.drain(0)
        seconds = _DRAIN_SECONDS if draining else _GRACE_SECONDS
        stopped = server.stop(seconds)
        local.stop(seconds)
        stopped.wait()

    # The ports open first, so that a busy one fails at once, and they close first too.
    with until_signalled(drain, service.finishing), ExitStack() as device, ExitStack() as ports:
        http_address = None
        if settings.http_port is not None:
            metrics = start_metrics(
                registry,
                settings.host,
                settings.http_port,
                live=lambda: probes.live,
                ready=lambda: probes.ready,
            )
            ports.callback(metrics.close)
            http_address = metrics.address
        server = _grpc_server(service, probes.servicer)
        grpc_address = bind(server, settings.host, settings.port, credentials)
        server.start()
        ports.callback(stop_serving)
        ports.callback(probes.end)

        engine = device.enter_context(_open_engine(settings))
        gc.freeze()  # or a full collection would walk every module and table between two steps
        sys.setswitchinterval(_SWITCH_SECONDS)
        registry.register(EngineMetrics(engine))
        service.engine = engine
        if settings.socket_prefix:
            local.start(socket_name(settings.socket_prefix, grpc_address))
        probes.set_ready(True)
        on_ready(Addresses(grpc_address, http_address))
        try:
            with watched(engine, settings.step_stall_seconds, ports.close):
                engine.run()
        except GgufleetError:
            raise
        except Exception as error:
            log.exception("the engine failed")
            raise GgufleetError(f"the engine failed with {error!r}; restart the worker") from error


def _open_engine(settings: WorkerSettings) -> AbstractContextManager[BaseEngine]:
    file = read_model(settings.model)
    return (open_pooling_engine if pooling_type(file) else open_engine)(settings, file)


def _grpc_server(service: WorkerService, status: health.HealthServicer) -> grpc.Server:
    server = grpc.server(
        ThreadPoolExecutor(_MAX_CALLS), options=SERVER_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS
    )
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    return server
