"""The HTTP/1.1 framing that the listener and the upstream client share. httptools does all parsing."""

from gateway.core.http import headers as h

CHUNKED = b"transfer-encoding", b"chunked"
CLOSE = b"connection", b"close"
LAST_CHUNK = b"0\r\n\r\n"

_VERSIONS = ("1.1", "1.0")


class InvalidMessage(Exception):
    """Bytes that are not HTTP/1.1, or that two parsers might read differently."""


def head(start_line: bytes, headers: h.Headers) -> bytes:
    raw = b"\r\n".join([start_line, *map(b": ".join, headers), b"\r\n"])
    # Headers are checked as they come in. This is in case one path to here has been missed.
    if not raw.count(b"\n") == raw.count(b"\r") == len(headers) + 2:
        raise ValueError("A message's head holds a line break.")
    return raw


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def is_chunked(version: str, headers: h.Headers) -> bool:
    """Whether a body comes in chunks. Raises InvalidMessage for the doubtful framing that the parser lets through."""
    if version not in _VERSIONS:
        raise InvalidMessage(f"it is of HTTP/{version}")
    if h.first(headers, CHUNKED[0]) is None:
        return False
    if version == "1.0" or b",".join(h.every(headers, CHUNKED[0])).lower() != CHUNKED[1]:
        raise InvalidMessage("its Transfer-Encoding is not the plain `chunked` of HTTP/1.1")
    return True
