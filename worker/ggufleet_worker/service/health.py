"""The worker's liveness and readiness, for probes over gRPC and HTTP alike."""

from grpc_health.v1 import health, health_pb2

from ggufleet.v1 import worker_pb2

SERVICE_NAME = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"].full_name

_LIVENESS = "liveness"
_READINESS = "", SERVICE_NAME  # the first stands for the whole server
_Response = health_pb2.HealthCheckResponse


class Health:
    """Live from the start, however long the load takes. Ready only while it takes work."""

    def __init__(self) -> None:
        self.servicer = health.HealthServicer()
        self.live = True
        self.servicer.set(_LIVENESS, _Response.SERVING)
        self.set_ready(False)

    def set_ready(self, ready: bool) -> None:
        self.ready = ready
        for name in _READINESS:
            self.servicer.set(name, _Response.SERVING if ready else _Response.NOT_SERVING)

    def end(self) -> None:
        self.live = self.ready = False
        self.servicer.enter_graceful_shutdown()
