"""Sends OpenTelemetry traces. Only this module needs the `tracing` extra.

A call's spans are made as it ends, from the times in its Usage, so tracing costs a token nothing.
"""

import time

from grpc import StatusCode
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from ggufleet_coordinator.requests.context import RequestContext
from ggufleet_coordinator.requests.usage import Usage

_EXPORT_SECONDS = 2
"""The last export holds up the process's exit, and this long at most if the collector is down."""

_FAULTS = {StatusCode.INTERNAL, StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED}


class Tracer:
    def __init__(self, endpoint: str) -> None:
        named = Resource.create({"service.name": "ggufleet"})
        resource = named.merge(OTELResourceDetector().detect())  # OTEL_SERVICE_NAME comes first.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("ggufleet")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, call: RequestContext) -> None:
        now, epoch_now = time.monotonic(), time.time_ns()

        def stamp(at: float) -> int:
            return epoch_now - round((now - at) * 1e9)

        parent = self._propagator.extract(call.trace_headers, Context())
        span = self._tracer.start_span(
            call.method, parent, trace.SpanKind.SERVER, start_time=stamp(call.arrival)
        )
        if span.is_recording():
            span.set_attributes(_attributes(call))
            if call.status in _FAULTS:
                span.set_status(trace.StatusCode.ERROR)
            inside = trace.set_span_in_context(span)
            for usage in call.usages:
                for name, began, ended in _phases(usage, now):
                    phase = self._tracer.start_span(name, inside, start_time=stamp(began))
                    phase.end(stamp(ended))
        span.end(epoch_now)

    def close(self) -> None:
        self._provider.shutdown()


def _phases(usage: Usage, now: float) -> list[tuple[str, float, float]]:
    """The phases that a request reached, each of which lasts until the next."""
    marks = {"queue": usage.arrival, "prompt": usage.placed_at, "decode": usage.first_token_at}
    reached = {name: at for name, at in marks.items() if at is not None}
    ends = [*reached.values(), now][1:]
    return [(name, at, end) for (name, at), end in zip(reached.items(), ends, strict=True)]


def _attributes(call: RequestContext) -> dict[str, AttributeValue]:
    attributes: dict[str, AttributeValue] = {
        "client.address": call.peer,
        "ggufleet.caller": call.caller,
        "ggufleet.request_id": call.request_id,
        "ggufleet.status": call.status.name,
    }
    if usages := call.usages:
        attributes |= {
            "gen_ai.response.model": usages[0].model,
            "gen_ai.usage.input_tokens": sum(each.prompt_tokens for each in usages),
            "gen_ai.usage.cache_read.input_tokens": sum(each.cached_tokens for each in usages),
            "gen_ai.usage.output_tokens": sum(each.completion_tokens for each in usages),
        }
    return attributes
