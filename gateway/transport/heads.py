"""A request's head as it is sent, and a response's as it is passed on."""

import math
import re
from collections.abc import Iterable

from gateway.core import Call, Request, now
from gateway.core.http import headers as h

_BODILESS_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_TOKEN = re.compile(rb"[\w!#$%&'*+.^`|~-]+")


def is_chunked(request: Request) -> bool:
    return request.body is None and request.upload.declared_size is None


def request_head(call: Call, target: str, host: bytes, *, closes: bool) -> bytes:
    request, context = call.request, call.context
    lines = [f"{request.method} {target} HTTP/1.1".encode(), b""]
    has_deadline = context.deadline_at < math.inf
    for name, value in request.headers:
        if name == b"host":
            host = value
        elif name != h.CONTENT_LENGTH and not (has_deadline and name == h.REMAINING):
            lines.append(name + b": " + value)
    lines[1] = b"host: " + host
    size = request.upload.declared_size if request.body is None else len(request.body.raw)
    if size is None:
        lines.append(b"transfer-encoding: chunked")
    elif size or request.method not in _BODILESS_METHODS:
        lines.append(b"content-length: %d" % size)
    if has_deadline:
        lines.append(b"x-remaining-budget-ms: %d" % max((context.deadline_at - context.told_early_s - now()) * 1000, 0))
    if closes:
        lines.append(b"connection: close")
    head = b"\r\n".join(lines)
    # Callers' headers and the plan's are checked as they come in. This is in case one path to here has been missed.
    if not head.count(b"\n") == head.count(b"\r") == len(lines) - 1:
        raise ValueError("A request's head holds a line break.")
    return head + b"\r\n\r\n"


def response_headers(raw: Iterable[tuple[bytes, bytes]]) -> h.Headers:
    headers = [
        (name.lower(), value) for name, value in raw if _TOKEN.fullmatch(name) and not _CONTROL_CHARACTER.search(value)
    ]
    if h.first(headers, b"transfer-encoding"):
        headers = h.without(headers, (h.CONTENT_LENGTH,))
    return h.end_to_end(headers)
