"""Triton's framing: a JSON head, which binary tensors may follow."""

import zlib
from typing import NamedTuple

from gateway.core import headers as h
from gateway.core.body import MAX_PARSED_BYTES, Body, Document, dump

JSON_LENGTH = b"inference-header-content-length"

_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS


class Frame(NamedTuple):
    head: Document
    binary: bytes | memoryview | None = None  # None if the body is all JSON

    def packed(self, headers: h.Headers) -> tuple[h.Headers, bytes]:
        head = dump(self.head)
        headers = h.without(headers, {*h.BODY_FINGERPRINTS, h.CONTENT_ENCODING, JSON_LENGTH})
        if self.binary is None:
            return headers, head
        return [*headers, (JSON_LENGTH, b"%d" % len(head))], b"".join((head, self.binary))


def json_part(headers: h.Headers, raw: bytes) -> bytes | None:
    """None if its stated length is not one, or is more than there is."""
    if (length := h.first(headers, JSON_LENGTH)) is None:
        return raw
    return raw[: int(length)] if length.isdigit() and len(length) < 12 and int(length) <= len(raw) else None


def unpack(headers: h.Headers, raw: bytes, most_json_bytes: int = MAX_PARSED_BYTES) -> Frame | None:
    text = json_part(headers, raw)
    head = Body(text).document if text is not None and len(text) <= most_json_bytes else None
    if text is None or head is None:
        return None
    return Frame(head, None if h.first(headers, JSON_LENGTH) is None else memoryview(raw)[len(text) :])


def inflated(headers: h.Headers, raw: bytes) -> bytes:
    """As much of a compressed body as may be read on the event loop, and a byte more if there is more."""
    if not h.is_compressed(headers):
        return raw
    try:
        return zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(raw, MAX_PARSED_BYTES + 1)
    except zlib.error:
        return b""
