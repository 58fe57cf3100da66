"""Triton's framing: a JSON head, which binary tensors may follow."""

from typing import NamedTuple

from gateway.core.bodies.body import Body, Document, dump_request, parse_editable
from gateway.core.bodies.chunks import Data, chained
from gateway.core.http import headers as h

JSON_LENGTH = b"inference-header-content-length"


class Frame(NamedTuple):
    head: Document
    binary: Data | None = None  # None if the body is all JSON

    def packed(self, headers: h.Headers) -> tuple[h.Headers, Data]:
        head = dump_request(self.head)
        headers = h.without(headers, {*h.BODY_FINGERPRINTS, h.CONTENT_ENCODING, JSON_LENGTH})
        if self.binary is None:
            return headers, head
        return [*headers, (JSON_LENGTH, b"%d" % len(head))], chained(head, self.binary)


def json_part(headers: h.Headers, raw: Data) -> Data:
    """Return a body's JSON head. The result is empty if its stated length is invalid or longer than the body."""
    if (length := h.first(headers, JSON_LENGTH)) is None:
        return raw
    return raw[: int(length)] if length.isdigit() and len(length) < 12 and int(length) <= len(raw) else b""


def unpack(headers: h.Headers, body: Body) -> Frame | None:
    if h.first(headers, JSON_LENGTH) is None:
        return None if body.document is None else Frame(body.document)
    text = json_part(headers, body.content)
    head = parse_editable(text) if isinstance(text, bytes) else body.document
    return None if head is None else Frame(head, body.content[len(text) :])
