"""A call's request as it is sent."""

import math

from gateway.core import Call, now
from gateway.core.bodies.chunks import paced
from gateway.core.http import headers as h
from gateway.core.http import http1
from gateway.transport.http1.exchange import Pieces

_BODILESS_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE")


def framed(call: Call, target: str, host: bytes, *, closes: bool) -> tuple[bytes, Pieces | None]:
    """What can be sent at once, and the rest if the body is large or still arriving."""
    request, context = call.request, call.context
    raw = None if request.body is None else request.body.raw
    size = request.upload.declared_size if raw is None else len(raw)
    headers = request.headers
    if context.deadline_at < math.inf:
        left_ms = (context.deadline_at - context.told_early_s - now()) * 1000
        headers = h.replaced(headers, h.REMAINING, b"%d" % max(left_ms, 0))
    head = request_head(request.method, target, host, [*headers, http1.CLOSE] if closes else headers, size)
    if isinstance(raw, bytes):
        return head + raw, None
    pieces = request.upload.flow() if raw is None else paced(raw.parts)
    return head, _in_chunks(pieces) if size is None else pieces


def request_head(method: str, target: str, host: bytes, headers: h.Headers, size: int | None) -> bytes:
    """A `Host` among the headers replaces `host`. With no size, the body is to be chunked."""
    sent = [(b"host", h.first(headers, b"host") or host), *h.without(headers, (b"host", h.CONTENT_LENGTH))]
    if size is None:
        sent.append(http1.CHUNKED)
    elif size or method not in _BODILESS_METHODS:
        sent.append((h.CONTENT_LENGTH, b"%d" % size))
    return http1.head(f"{method} {target} HTTP/1.1".encode(), sent)


async def _in_chunks(pieces: Pieces) -> Pieces:
    async for piece in pieces:
        yield http1.chunk(bytes(piece))
    yield http1.LAST_CHUNK
