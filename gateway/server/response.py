"""The head of what the caller gets: the upstream's own headers, and what the gateway did."""

import math

from gateway.core import Outcome, Reply, Trace, WireProtocol
from gateway.core.failures import Failure, Shed
from gateway.core.http import headers as h
from gateway.protocols.http.protocol import HttpProtocol

BODILESS = (204, 304)

_OURS = frozenset({h.REMAINING, h.BUDGET_ID, h.OUTCOME, h.DECISIONS, h.UNTIL})
_OURS_AND_LENGTH = _OURS | {h.CONTENT_LENGTH}
_SHOULD_RETRY = b"x-should-retry"


def reply_for(failure: Failure, protocol: HttpProtocol, route: str, trace: Trace, now: float) -> Reply:
    reply = failure.answer or protocol.error(route, failure.status, failure.code, trace.describe(failure, now))
    reply.outcome = failure.outcome
    if isinstance(failure, Shed) and failure.retry_after_s is not None:
        fields = reply.trailers if trace.context.wire is WireProtocol.GRPC else reply.headers  # where its client looks
        fields.append((b"retry-after", b"%d" % max(math.ceil(failure.retry_after_s), 1)))
    if failure.code == "invalid_key":
        reply.headers.append((b"www-authenticate", b"X-Gateway-Key"))
    return reply


def response_headers(reply: Reply, trace: Trace, method: str, now: float) -> h.Headers:
    context = trace.context
    if reply.status in BODILESS:  # some clients would wait for a body of the stated length
        headers = h.without(reply.headers, _OURS_AND_LENGTH)
    elif reply.stream is None and (method != "HEAD" or reply.body):
        headers = h.without(reply.headers, _OURS_AND_LENGTH)
        headers.append((h.CONTENT_LENGTH, b"%d" % len(reply.body)))
    else:
        headers = h.without(reply.headers, _OURS)
    headers.append((h.OUTCOME, reply.reported_outcome.encode()))
    if context.budget_id:
        left_ms = (context.started_at + context.remaining_s - now) * 1000
        headers += [(h.BUDGET_ID, context.budget_id.encode()), (h.REMAINING, b"%d" % max(left_ms, 0))]
    if context.stops_run_clock and reply.stream is not None:
        headers.append((h.UNTIL, b"first_token"))
    if trace.decisions:
        headers.append((h.DECISIONS, ", ".join(decision.action for decision in trace.decisions).encode()))
    if reply.is_error and _is_final(reply.outcome, trace):
        headers = h.replaced(headers, _SHOULD_RETRY, b"false")
    queue_ms, upstream_ms = (trace.queue_s or 0) * 1000, _time_upstream_s(trace, now) * 1000
    gateway_ms = max((now - context.started_at) * 1000 - queue_ms - upstream_ms, 0)
    timing = b"queue;dur=%.10g, upstream;dur=%.1f, gateway;dur=%.1f" % (round(queue_ms, 1), upstream_ms, gateway_ms)
    headers.append((b"server-timing", timing))
    return headers


def _is_final(outcome: Outcome, trace: Trace) -> bool:
    """Otherwise the SDKs would spend the rest of the budget, and more, on two further tries."""
    was_repeated = any(decision.action in ("resend", "retry", "hedge", "fallback") for decision in trace.decisions)
    is_guards = trace.error == "no_verdict"  # each try would be a whole generation
    return was_repeated or is_guards or outcome in (Outcome.TIMEOUT, Outcome.SHED, Outcome.STATIC)


def _time_upstream_s(trace: Trace, now: float) -> float:
    """With attempts that overlap counted once."""
    total_s, counted_until = 0.0, trace.context.started_at
    for attempt in trace.context.attempts:
        ended_at = attempt.started_at + attempt.duration_s(now)
        total_s += max(ended_at - max(attempt.started_at, counted_until), 0)
        counted_until = max(counted_until, ended_at)
    return total_s
