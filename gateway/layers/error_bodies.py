"""Treats a 200 with an error for its body, or with no body, as the failure that it is."""

from gateway.core import headers as h
from gateway.core.body import parse
from gateway.core.call import Call, Service
from gateway.core.failures import Unexplained, UpstreamFailed
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.dialects import errors
from gateway.dialects.http import Dialect

_LARGEST_ERROR_BYTES = 64 << 10


def check_bodies(inner: Service, dialect: Dialect) -> Service:
    async def checked(call: Call) -> Reply:
        reply = await inner(call)
        body = reply.body
        if reply.status != 200 or reply.stream is not None or reply.has_events or len(body) > _LARGEST_ERROR_BYTES:
            return reply
        is_empty = not body or body.isspace()
        if not (is_empty or b'"error"' in body) or not dialect.always_answers(call):
            return reply
        document = parse(body) or {}
        if not (is_empty or errors.is_error(document)):
            return reply
        if call.trace.observed:
            reply.outcome, call.trace.error = Outcome.ERROR, "upstream_error"
            return reply
        if is_empty:
            raise Unexplained("upstream_error", "The upstream answered 200 with no body.")
        return with_true_status(reply, errors.status_of(document))

    return checked


def with_true_status(reply: Reply, status: int | None) -> Reply:
    """For a 200 whose body is an error. A 4xx is the upstream's answer; for anything else it raises Failure."""
    reply.status, reply.outcome = status or 502, Outcome.OK
    reply.headers = h.replaced(reply.headers, h.CONTENT_TYPE, b"application/json")
    if reply.status < 500:
        return reply
    failure = Unexplained if status is None else UpstreamFailed
    raise failure("upstream_error", "The upstream reported an error after answering 200.", answer=reply)
