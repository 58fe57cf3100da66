"""What a JSON body too large to parse says, apart from its bulk: usually a few base64 images."""

from collections.abc import Iterable

from gateway.core.body import Body, Document

_LONGEST_KEPT_STRING = 4096
# These two bound the work, which is done on the event loop.
_MOST_QUOTES = 8192
_MOST_KEPT_BYTES = 1 << 19
_TAIL_BYTES = 64


def outline(chunks: Iterable[bytes]) -> Document | None:
    """The document with every long string emptied; None if even that is too much, or it is not JSON."""
    kept, quotes = bytearray(), 0
    string_began: int | None = None  # where in `kept` the open string's text starts
    length, tail = 0, b""
    for chunk in chunks:
        start = 0
        while start < len(chunk):
            quote = chunk.find(b'"', start)
            end = len(chunk) if quote < 0 else quote
            length += end - start
            if string_began is None or length <= _LONGEST_KEPT_STRING:
                kept += chunk[start : min(end, start + _MOST_KEPT_BYTES + 1)]
            tail = (tail + chunk[max(start, end - _TAIL_BYTES) : end])[-_TAIL_BYTES:]
            start = end + 1
            if len(kept) > _MOST_KEPT_BYTES or quotes > _MOST_QUOTES:
                return None
            if quote < 0:
                break
            is_escaped = (len(tail) - len(tail.rstrip(b"\\"))) % 2 == 1
            quotes, tail = quotes + 1, b""
            if string_began is not None and length > _LONGEST_KEPT_STRING:
                del kept[string_began:]
            kept += b'"'
            if not is_escaped:
                string_began, length = len(kept) if string_began is None else None, 0
    return Body(bytes(kept)).document
