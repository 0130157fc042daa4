"""Records each call as it ends: in the metrics, the logs and a trace. No record holds a prompt."""

import logging
import time

from grpc import StatusCode

from ggufleet.errors import GgufleetError
from ggufleet.rpc.status import STATUS_CODES
from ggufleet_coordinator.metrics import Metrics
from ggufleet_coordinator.requests.context import RequestContext
from ggufleet_coordinator.settings import CoordinatorSettings

log = logging.getLogger(__name__)
access_log = logging.getLogger("ggufleet_coordinator.access")

_REFUSALS = {
    StatusCode.UNAUTHENTICATED: "unauthenticated",
    StatusCode.RESOURCE_EXHAUSTED: "overloaded",
    StatusCode.INVALID_ARGUMENT: "invalid",
    StatusCode.NOT_FOUND: "not_found",
}
_ROUTINE = {StatusCode.OK, StatusCode.CANCELLED, StatusCode.UNIMPLEMENTED, *_REFUSALS}
"""Any caller can bring these about by the thousand, so they are logged only for debugging."""


class Accounting:
    """Making one raises GgufleetError if traces are asked for and OpenTelemetry is missing."""

    def __init__(self, settings: CoordinatorSettings, metrics: Metrics) -> None:
        self._metrics = metrics
        statuses = {*STATUS_CODES.values(), *_ROUTINE}
        self._ended = {each: metrics.requests.labels(each.name) for each in statuses}
        self._refused = {each: metrics.refusals.labels(why) for each, why in _REFUSALS.items()}
        self._logs_access = settings.access_log
        if settings.access_log:
            access_log.setLevel(logging.INFO)
        self._tracer = None
        if settings.otlp_traces_endpoint:
            try:
                from ggufleet_coordinator.api.tracing import Tracer
            except ImportError:
                raise GgufleetError(
                    "--otlp-traces-endpoint needs OpenTelemetry; install ggufleet with its tracing "
                    "extra"
                ) from None
            self._tracer = Tracer(settings.otlp_traces_endpoint)

    def record(self, call: RequestContext) -> None:
        seconds = time.monotonic() - call.arrival
        self._count(call)
        # An error's message may quote the request, so it stays out of the log.
        log.log(
            logging.DEBUG if call.status in _ROUTINE else logging.INFO,
            "%s from %s ended with %s after %.3f s",
            *(call.method, call.sharer, call.status.name, seconds),
            extra={"request_id": call.request_id},
        )
        if self._logs_access:
            extra = {"request_id": call.request_id, "fields": _fields(call, seconds)}
            access_log.info("access", extra=extra)
        if self._tracer and call.identified:
            self._tracer.record(call)

    def close(self) -> None:
        """Send the last traces."""
        if self._tracer:
            self._tracer.close()

    def _count(self, call: RequestContext) -> None:
        self._ended[call.status].inc()
        if call.status in self._refused:
            self._refused[call.status].inc()
        if call.identified:
            self._metrics.caller_requests.labels(call.caller, call.status.name).inc()
        for usage in call.usages:
            for kind, count in (
                ("prompt", usage.prompt_tokens),
                ("cached", usage.cached_tokens),
                ("generation", usage.completion_tokens),
            ):
                self._metrics.caller_tokens.labels(usage.model, call.caller, kind).inc(count)


def _fields(call: RequestContext, seconds: float) -> dict[str, object]:
    fields: dict[str, object] = {
        "method": call.method,
        "caller": call.caller,
        "peer": call.peer,
        "status": call.status.name,
        "seconds": round(seconds, 4),
    }
    if usages := call.usages:
        fields["model"] = usages[0].model
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            fields[name] = sum(getattr(usage, name) for usage in usages)
        first = usages[0]
        for name, at in (("queue", first.placed_at), ("first_token", first.first_token_at)):
            if at is not None:
                fields[f"{name}_seconds"] = round(at - call.arrival, 4)
    return fields
