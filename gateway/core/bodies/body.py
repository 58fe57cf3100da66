"""JSON bodies, parsed at most once and never in a way that changes a value."""

import json
from dataclasses import dataclass
from typing import Any

import orjson

from gateway.core.bodies.chunks import Data, chained

Document = dict[str, Any]

# Parsing blocks the event loop, and with it every other call's deadline: 30 MB takes 60 to 600 ms.
MAX_PARSED_BYTES = 1 << 20

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_BEYOND_64_BITS = b"0" * 19
_DEEPEST = 250  # orjson writes 254 levels


@dataclass(frozen=True, slots=True)
class Unparsed:
    """A request's top-level value that is too large or too odd to parse, such as messages with photos. It is sent on
    exactly as it came.
    """

    text: Data
    items: int  # how many it has, if it is a list; otherwise 0


class _Float(float):
    """A float that may be NaN or infinite. orjson would write those as null, but refuses a subclass."""


def parse(raw: bytes, *, strictly: bool = False) -> Document | None:
    """Return the JSON object in `raw`, or None if it holds anything else.

    Unless `strictly`, it also takes what a Python model server does and orjson does not: NaN, a BOM, UTF-16 and half a
    surrogate pair. That is several times slower.
    """
    try:
        try:
            value = orjson.loads(raw)
        except ValueError:
            value = None if strictly else json.loads(raw, parse_float=_Float, parse_constant=_Float)
        else:
            if _BEYOND_64_BITS in raw.translate(_DIGITS_AS_ZEROS):  # which orjson rounds to floats
                value = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def dump(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # it holds what only the standard parser reads, or nesting deeper than orjson writes
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def present(fields: Document) -> Document:
    """Return the fields whose value is not None."""
    return {key: value for key, value in fields.items() if value is not None}


def has_unparsed(document: Document) -> bool:
    return Unparsed in map(type, document.values())


def dump_request(document: Document) -> Data:
    """Serialise a request's document, which may have Unparsed values."""
    if not has_unparsed(document):
        return dump(document)
    pieces: list[Data] = []
    for key, value in document.items():
        pieces += b"," if pieces else b"{", dump(key), b":", value.text if isinstance(value, Unparsed) else dump(value)
    return chained(*pieces, b"}")


def short_name(value: object) -> str:
    """Make a caller's name for something safe to keep and show: bounded, and valid Unicode. A non-string is empty."""
    return value[:200].encode(errors="replace").decode() if isinstance(value, str) else ""


class Body:
    """A whole request body. Its document is shared, so edit a copy."""

    __slots__ = ("_document", "_parsed", "content", "raw")

    def __init__(self, raw: Data, document: Document | None = None, content: Data | None = None) -> None:
        self.raw = raw  # as it is sent
        self.content = raw if content is None else content  # decompressed; empty if it could not be
        self._document = document
        self._parsed = document is not None

    @property
    def is_malformed(self) -> bool:
        """Whether the body is known not to be strict JSON, which is all that llama-server and Triton take."""
        try:
            if self.content and isinstance(self.content, bytes):
                orjson.loads(self.content)
        except ValueError:
            return True
        return False

    @property
    def document(self) -> Document | None:
        if not self._parsed and isinstance(self.content, bytes):
            self._document, self._parsed = parse_editable(self.content), True
        return self._document


def parse_editable(raw: bytes, *, strictly: bool = False) -> Document | None:
    document = parse(raw, strictly=strictly)
    # Nesting can be shallow enough to read and yet too deep to write back.
    if document is not None and raw.count(b"[") + raw.count(b"{") > _DEEPEST:
        try:
            orjson.dumps(document)
        except TypeError:
            return None
    return document
