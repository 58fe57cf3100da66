"""Sets the OpenTelemetry SDK up so that a slow or absent collector costs spans, and never a deadline."""

import contextlib
import logging
import math
import os
import sys
import threading
from collections.abc import Iterator

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from gateway.plan.schema.plan import Plan
from gateway.telemetry.tracing import Destination
from gateway.telemetry.tracing.spans import Spans
from gateway.version import NAME, VERSION

# A batch is encoded in Python, under the lock that the event loop needs too. The SDK's own size is 512.
_BATCH_SIZE = 32
_LAST_EXPORT_S = 3.0  # chosen: a dead collector delays shutdown only briefly
_REPEAT_NOTICE_S = 600  # chosen: a lasting fault stays visible without filling the log


@contextlib.contextmanager
def exporting(plan: Plan, destination: Destination) -> Iterator[Spans]:
    _quieten_the_sdk(destination)
    own = Resource.create({"service.name": NAME, "service.version": VERSION})
    provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    batch_size = None if os.environ.get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "").strip().isdecimal() else _BATCH_SIZE
    provider.add_span_processor(BatchSpanProcessor(_exporter(destination), max_export_batch_size=batch_size))
    try:
        yield Spans(plan, provider)
    finally:
        # The SDK would go on trying a dead collector for half a minute.
        last_export = threading.Thread(target=provider.shutdown, daemon=True)
        last_export.start()
        last_export.join(_LAST_EXPORT_S)


def _exporter(destination: Destination) -> SpanExporter:
    if destination.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _quieten_the_sdk(destination: Destination) -> None:
    logger = logging.getLogger("opentelemetry")
    logger.handlers, logger.propagate = [_Notices(destination)], False
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.CRITICAL)  # it quotes callers' invalid headers


class _Notices(logging.Handler):
    """Throttles and rewords the SDK's log, which reports every dropped span and quotes a bad header's secret."""

    def __init__(self, destination: Destination) -> None:
        super().__init__(logging.WARNING)
        self._destination = destination
        self._said_at: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.created - self._said_at.get(record.name, -math.inf) < _REPEAT_NOTICE_S:
            return
        self._said_at[record.name] = record.created
        mentions_export = "export" in str(record.msg).lower().replace("exporter", "")
        if record.name == "opentelemetry.util.re":
            message = "OTEL_EXPORTER_OTLP_HEADERS has an entry that is not name=value; it is left out."
        elif record.name.startswith("opentelemetry.exporter") and mentions_export:
            message = f"spans cannot be delivered, and may be dropped. Calls are not affected. {record.getMessage()}"
        else:
            message = record.getMessage()
        print(f"Traces to {self._destination.host}: {message}", file=sys.stderr)
