"""JSON bodies, parsed at most once and never in a way that changes a value."""

import json
from typing import Any

import orjson

Document = dict[str, Any]

# Parsing blocks the event loop, and with it every other call's deadline: 30 MB takes 60 to 600 ms.
MAX_PARSED_BYTES = 1 << 20

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_BEYOND_64_BITS = b"0" * 19


def parse(raw: bytes) -> Document | None:
    """The JSON object in `raw`, or None if it holds anything else."""
    try:
        value = orjson.loads(raw)
        # orjson rounds integers beyond 64 bits to floats.
        if _BEYOND_64_BITS in raw.translate(_DIGITS_AS_ZEROS):
            value = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def dump(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # a huge integer, or nesting deeper than orjson writes
        return json.dumps(value, separators=(",", ":")).encode()


class Body:
    """A whole request body. Its document is shared, so edit a copy."""

    __slots__ = ("_document", "_parsed", "raw")

    def __init__(self, raw: bytes, document: Document | None = None, *, opaque: bool = False) -> None:
        self.raw = raw
        self._document = document
        self._parsed = opaque or document is not None

    @property
    def is_json(self) -> bool:
        return parse(b'{"": %b}' % self.raw) is not None

    @property
    def document(self) -> Document | None:
        if not self._parsed:
            self._document, self._parsed = _parse_editable(self.raw), True
        return self._document


def _parse_editable(raw: bytes) -> Document | None:
    document = parse(raw)
    # Nesting can be shallow enough to read and yet too deep to write back.
    if document is not None and raw.count(b"[") + raw.count(b"{") > 250:
        try:
            orjson.dumps(document)
        except TypeError:
            return None
    return document
