"""A call's request as it is sent."""

from collections.abc import Mapping, Sequence

from gateway.core import Call, now
from gateway.core.bodies.chunks import paced
from gateway.core.http import headers as h
from gateway.core.http import http1, websocket
from gateway.transport.http1.exchange import Pieces

_BODILESS_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE")


def framed(call: Call, target: str, host: bytes, *, closes: bool) -> tuple[Sequence[bytes], Pieces | None]:
    """What can be sent at once, and the rest if the body is large or still arriving."""
    request = call.request
    raw = None if request.body is None else request.body.raw
    size = request.upload.declared_size if raw is None else len(raw)
    own = call.context.time_left_header(now())
    if closes:
        own.update([http1.CLOSE])
    head = request_head(request.method, target, host, request.headers, size, own)
    if isinstance(raw, bytes):
        return (head, raw), None
    pieces = request.upload.flow() if raw is None else paced(raw.parts)
    return (head,), _in_chunks(pieces) if size is None else pieces


def handshake(call: Call, target: str, host: bytes) -> bytes:
    own = dict(websocket.UPGRADE) | call.context.time_left_header(now())
    return request_head("GET", target, host, call.request.headers, 0, own)


def request_head(
    method: str, target: str, host: bytes, headers: h.Headers, size: int | None, own: Mapping[bytes, bytes]
) -> bytes:
    """`own` replaces any `headers` of the same names, and their `Host` replaces `host`. No size means chunked."""
    sent = [(b"host", host)]
    for pair in headers:
        if (name := pair[0]) == b"host":
            sent[0] = pair
        elif name != h.CONTENT_LENGTH and name not in own:
            sent.append(pair)
    sent += own.items()
    if size is None:
        sent.append(http1.CHUNKED)
    elif size or method not in _BODILESS_METHODS:
        sent.append((h.CONTENT_LENGTH, b"%d" % size))
    return http1.head(f"{method} {target} HTTP/1.1".encode(), sent)


async def _in_chunks(pieces: Pieces) -> Pieces:
    async for piece in pieces:
        yield http1.chunk(bytes(piece))
    yield http1.LAST_CHUNK
