"""gRPC's statuses. Layers go by HTTP's, so each reply also has the HTTP status that means the same."""

import re
from enum import IntEnum

from gateway.core.http import headers as h

STATUS, MESSAGE = b"grpc-status", b"grpc-message"  # among a reply's trailers, where the message is not percent-encoded

_TOO_LARGE = re.compile(r"larger than max|exceeds maximum size|too large")  # C++ and Go, Java, and Rust


class Code(IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


# As in google.rpc.Code, except where noted. Any other is 500.
_HTTP_STATUSES = {
    Code.OK: 200,
    Code.CANCELLED: 502,  # the gateway did not cancel it, so the server did
    Code.INVALID_ARGUMENT: 400,
    Code.DEADLINE_EXCEEDED: 504,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.PERMISSION_DENIED: 403,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.FAILED_PRECONDITION: 400,
    Code.ABORTED: 409,
    Code.OUT_OF_RANGE: 400,
    Code.UNIMPLEMENTED: 404,  # like an unknown route, it must not open a breaker
    Code.UNAVAILABLE: 503,
    Code.UNAUTHENTICATED: 401,
}
_CODES = {
    401: Code.UNAUTHENTICATED,
    403: Code.PERMISSION_DENIED,
    413: Code.RESOURCE_EXHAUSTED,
    429: Code.RESOURCE_EXHAUSTED,
    504: Code.DEADLINE_EXCEEDED,
}


def http_status(code: Code, message: str) -> int:
    if code is Code.RESOURCE_EXHAUSTED and _TOO_LARGE.search(message):  # the caller's fault, and no overload
        return 413
    return _HTTP_STATUSES.get(code, 500)


def code_for(status: int) -> Code:
    """The code for an error of the gateway's own. It is never NOT_FOUND, which a client would take to be about data."""
    return _CODES.get(status, Code.INVALID_ARGUMENT if status < 500 else Code.UNAVAILABLE)


def status_trailers(code: Code, message: str) -> h.Headers:
    return [(STATUS, b"%d" % code), (MESSAGE, message.encode(errors="backslashreplace"))]


def code_in(trailers: h.Headers) -> Code:
    """An answer that the gateway has made itself, such as a `skip`, has no trailers, and is OK."""
    return Code(int(h.first(trailers, STATUS) or 0))


def message_in(trailers: h.Headers) -> str:
    return (h.first(trailers, MESSAGE) or b"").decode()
