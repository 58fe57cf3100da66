"""Converts between the library's metadata and headers. The value of a name that ends in -bin is any bytes."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from gateway.core.grpc.status import MESSAGE, STATUS
from gateway.core.http import headers as h

MAX_METADATA_BYTES = 64 << 10  # a memory bound, as on the head of an HTTP request

Metadata = tuple[tuple[str, str | bytes], ...]

_SET_BY_THE_LIBRARY = frozenset({STATUS, MESSAGE, h.CONTENT_LENGTH, h.CONTENT_TYPE, b"host", b"user-agent"})
_NAME, _UNPRINTABLE = re.compile(rb"[0-9a-z_.-]+"), re.compile(rb"[^ -~]+")


def as_headers(metadata: Iterable[Any] | None) -> h.Headers:
    return [(name.encode(), value.encode() if isinstance(value, str) else value) for name, value in metadata or ()]


def as_metadata(headers: h.Headers) -> Metadata:
    """The library would fail the whole call over what gRPC forbids, so such a value is escaped and a name left out."""
    return tuple(
        (name.decode(), value if name.endswith(b"-bin") else _UNPRINTABLE.sub(_escaped, value).decode())
        for name, value in headers
        if name not in _SET_BY_THE_LIBRARY and _NAME.fullmatch(name)
    )


def can_carry(name: bytes, value: bytes) -> bool:
    """Whether metadata can carry a header as it is."""
    return _NAME.fullmatch(name) is not None and _UNPRINTABLE.search(value) is None


def _escaped(found: re.Match[bytes]) -> bytes:
    return quote(found[0]).encode()
