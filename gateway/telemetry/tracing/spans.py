"""Turns calls and runs into spans. Only ids are needed on the way in; the rest is read from the finished trace."""

import hashlib
from dataclasses import dataclass, field

from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    format_trace_id,
    get_current_span,
    set_span_in_context,
)

from gateway.core import Call, Outcome, Reply, Service, Trace
from gateway.core.attempt import AttemptRecord
from gateway.core.http import headers as h
from gateway.plan.schema.plan import Plan
from gateway.runs.run import Run
from gateway.telemetry.tracing import attributes

_FAILED = (Outcome.TIMEOUT, Outcome.SHED, Outcome.ERROR)


@dataclass(slots=True, eq=False)
class _Open:
    call: Call
    plan: Plan  # under which it began
    span: Span | None = None  # started once the call's run is known
    attempts: list[tuple[AttemptRecord, Call, Span]] = field(default_factory=list)


class _Ids(RandomIdGenerator):
    """An id generator that can be told its next ids, which is the SDK's only way to choose a span's."""

    chosen: tuple[int, int] | None = None

    def generate_trace_id(self) -> int:
        return self.chosen[0] if self.chosen else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return self.chosen[1] if self.chosen else super().generate_span_id()


class Spans:
    def __init__(self, plan: Plan, provider: TracerProvider) -> None:
        self.plan = plan
        self._ids = provider.id_generator = _Ids()
        self._sampler = provider.sampler
        self._tracer = provider.get_tracer("gateway")
        self._open: dict[Trace, _Open] = {}
        # Baggage passes through as it came, so it is neither read nor written again.
        self._fields = {name.lower().encode() for name in propagate.get_global_textmap().fields} - {b"baggage"}

    def around(self, transport: Service) -> Service:
        """Wrap a transport so that each attempt has a span, which the upstream gets as its parent."""

        async def traced(call: Call) -> Reply:
            trace = call.trace
            opened, attempt = self._open.get(trace), call.attempt.output.record
            if trace.context.is_side_call or opened is None or attempt is None:
                return await transport(call)
            name = "attempt" if attempt.role == "first" else f"attempt ({attempt.role})"
            span = self._child(opened, name, attempt.started_at, SpanKind.CLIENT)
            opened.attempts.append((attempt, call, span))
            carrier: dict[str, str] = {}
            propagate.inject(carrier, set_span_in_context(span, Context()))
            ours = [(key.lower().encode(), value.encode()) for key, value in carrier.items()]
            headers = h.without(call.request.headers, self._fields) + ours
            return await transport(call.with_request(call.request.with_headers(headers)))

        return traced

    def call_began(self, call: Call) -> None:
        self._open[call.trace] = _Open(call, self.plan)

    def call_ended(self, trace: Trace) -> None:
        opened = self._open.pop(trace, None)
        if opened is None or trace.context.is_side_call or not (span := self._span_of(opened)).is_recording():
            return
        assert trace.ended_at is not None
        self._end_children(opened, trace.ended_at)
        span.set_attributes(attributes.of_call(opened.call))
        answered = (sent for attempt, sent, _ in reversed(opened.attempts) if attempt is trace.output.record)
        span.set_attributes(attributes.of_inference(opened.plan, next(answered, opened.call)))
        if trace.outcome in _FAILED:
            span.set_status(StatusCode.ERROR, trace.error)
            span.set_attribute("error.type", trace.error or trace.outcome.value)
        span.end(_unix_ns(trace, trace.ended_at))

    def run_ended(self, run: Run) -> None:
        ids = _ids_of(run.pipeline, run.id, run.clock.started_at)
        calls = [*run.calls, run.entry] if run.entry else run.calls
        if not any(call.trace_id == format_trace_id(ids[0]) for call in calls):
            return
        self._ids.chosen = ids
        span = self._tracer.start_span(run.pipeline, Context(), start_time=int(run.clock.started_unix * 1e9))
        self._ids.chosen = None
        span.set_attributes(attributes.of_run(run))
        if run.missed:
            span.set_status(StatusCode.ERROR)
        last_answer_ns = int((run.clock.started_unix + run.elapsed_s + run.clock.paused_s) * 1e9)
        span.end(max(last_answer_ns, *(_unix_ns(call, call.ended_at or 0) for call in calls)))

    def _end_children(self, opened: _Open, ended_at: float) -> None:
        trace = opened.call.trace
        for attempt, sent, span in opened.attempts:
            span.set_attributes(attributes.of_attempt(attempt, sent))
            if error := attributes.error_of(attempt):
                span.set_status(StatusCode.ERROR)
                span.set_attribute("error.type", error)
            span.end(_unix_ns(trace, attempt.started_at + attempt.duration_s(ended_at)))
        sent_at = trace.context.attempts[0].started_at if trace.context.attempts else None
        phases = {
            "queue": (trace.read_at, sent_at or trace.left_queue_at),
            "first token": (sent_at, trace.first_token_at),
            "generation": (trace.first_token_at, ended_at),
        }
        for name, (start, end) in phases.items():
            if start is not None and end is not None:
                self._child(opened, name, start).end(_unix_ns(trace, end))

    def _child(self, opened: _Open, name: str, started_at: float, kind: SpanKind = SpanKind.INTERNAL) -> Span:
        parent = set_span_in_context(self._span_of(opened), Context())
        return self._tracer.start_span(name, parent, kind, start_time=_unix_ns(opened.call.trace, started_at))

    def _span_of(self, opened: _Open) -> Span:
        if opened.span is None:
            trace = opened.call.trace
            name, start = f"{trace.context.pipeline}/{trace.context.stage}", _unix_ns(trace, trace.context.started_at)
            opened.span = self._tracer.start_span(name, self._parent(opened.call), SpanKind.SERVER, start_time=start)
            if opened.span.is_recording():
                trace.trace_id = format_trace_id(opened.span.get_span_context().trace_id)
        return opened.span

    def _parent(self, call: Call) -> Context:
        """Return the caller's span. Without one, the calls of a run still share a trace, under a span for the run."""
        carrier: dict[str, list[str]] = {}
        for name, value in call.request.headers:
            if name in self._fields:
                carrier.setdefault(name.decode(), []).append(h.as_text(value))
        trace, callers = call.trace, propagate.extract(carrier, Context())
        if get_current_span(callers).get_span_context().is_valid or trace.run_started_at is None:
            return callers
        trace_id, span_id = _ids_of(trace.context.pipeline, trace.context.budget_id, trace.run_started_at)
        decision = self._sampler.should_sample(Context(), trace_id, trace.context.pipeline).decision
        flags = TraceFlags(TraceFlags.SAMPLED if decision is Decision.RECORD_AND_SAMPLE else TraceFlags.DEFAULT)
        return set_span_in_context(NonRecordingSpan(SpanContext(trace_id, span_id, False, flags)), Context())


def _ids_of(pipeline: str, run_id: str, started_at: float) -> tuple[int, int]:
    """Derive a run's trace and span ids, so that nothing has to be kept for it between its calls."""
    digest = hashlib.blake2b(f"{pipeline}/{started_at}/{run_id}".encode(), digest_size=24).digest()
    return int.from_bytes(digest[:16]), int.from_bytes(digest[16:])


def _unix_ns(trace: Trace, at: float) -> int:
    return int(trace.context.started_unix * 1e9) + round((at - trace.context.started_at) * 1e9)
