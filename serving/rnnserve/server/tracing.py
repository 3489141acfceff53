"""OpenTelemetry traces, sent as OTLP over HTTP. The standard OTEL_* variables configure them."""

import time

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from rnnserve.server.service import Call

_SERVER_FAULTS = ("INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED")


class Traces:
    def __init__(self) -> None:
        resource = Resource.create({"service.name": "rnnserve"})
        self._provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("rnnserve")

    def observe(self, call: Call) -> None:
        """Spans are made after the fact, so that nothing on the call's way knows of them."""
        end = time.time_ns()
        start = end - _nanoseconds(call.seconds)
        span = self._tracer.start_span(
            call.method, propagate.extract(call.headers), trace.SpanKind.SERVER, start_time=start
        )
        if span.is_recording():
            span.set_attributes(
                {
                    "rnnserve.model": call.model,
                    "rnnserve.version": call.version_id,
                    "rnnserve.code": call.code,
                    "rnnserve.texts": len(call.texts),
                    "rnnserve.source_tokens": call.source_tokens,
                    "rnnserve.output_tokens": call.output_tokens,
                }
            )
            if call.code in _SERVER_FAULTS:
                span.set_status(trace.StatusCode.ERROR)
            if call.translations:
                self._add_phases(span, call, start)
        span.end(end)

    def close(self) -> None:
        self._provider.shutdown()

    def _add_phases(self, span: trace.Span, call: Call, start: int) -> None:
        slowest = max(call.translations, key=lambda t: t.queue_seconds + t.compute_seconds)
        parent = trace.set_span_in_context(span)
        admitted = start + _nanoseconds(slowest.queue_seconds)
        finished = admitted + _nanoseconds(slowest.compute_seconds)
        self._tracer.start_span("queue", parent, start_time=start).end(admitted)
        self._tracer.start_span("compute", parent, start_time=admitted).end(finished)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
