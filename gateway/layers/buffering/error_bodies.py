"""Treats a 200 with an error for its body, or with no body, as the failure that it is."""

from gateway.core import Call, Outcome, Reply, Service, WireProtocol
from gateway.core.bodies.body import Document, parse
from gateway.core.bodies.compression import decompressed_start
from gateway.core.failures import Unexplained, UpstreamFailed
from gateway.core.http import headers as h
from gateway.layers.site import Site
from gateway.protocols import errors

_LARGEST_ERROR_BYTES, _LARGEST_COMPRESSED_BYTES = 64 << 10, 2 << 10  # chosen: errors are short, so no more is parsed


def reject_error_bodies(site: Site) -> Service:
    inner, protocol = site.inner(), site.protocol

    async def checked(call: Call) -> Reply:
        reply = await inner(call)
        if reply.status != 200 or reply.stream is not None or reply.is_token_stream:
            return reply
        if (error := _error_in(reply)) is None or not protocol.always_answers(call.request):
            return reply
        if call.context.observed:
            reply.outcome, call.trace.error = Outcome.ERROR, "upstream_error"
            return reply
        if not error:
            raise Unexplained("upstream_error", "The upstream answered 200 with no body, or with a web page.")
        return with_true_status(reply, errors.status_of(error))

    return inner if site.wire is WireProtocol.GRPC else checked


def _error_in(reply: Reply) -> Document | None:
    """The error in a body: empty if the body says nothing, and None if it may be a result."""
    body = reply.body
    if len(body) <= _LARGEST_COMPRESSED_BYTES and h.is_compressed(reply.headers):
        body = decompressed_start(body) or body
    if not body or body.isspace() or body.startswith((b"<!DOCTYPE", b"<!doctype", b"<html")):
        return {}
    may_be_one = len(body) <= _LARGEST_ERROR_BYTES and (b'"error"' in body or b'"detail"' in body)
    document = parse(body) if may_be_one else None
    return document if document is not None and errors.is_error(document) else None


def with_true_status(reply: Reply, status: int | None) -> Reply:
    """Gives a 200 the status of the error in its body. A 4xx is returned, and anything else raised as a Failure."""
    reply.set_status(status or 502)
    reply.outcome, reply.headers = Outcome.OK, h.replaced(reply.headers, h.CONTENT_TYPE, b"application/json")
    if reply.status < 500:
        return reply
    failure = Unexplained if status in (None, 500) else UpstreamFailed
    raise failure("upstream_error", "The upstream reported an error after answering 200.", answer=reply)
