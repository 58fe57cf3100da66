"""JSON bodies, parsed at most once and never in a way that changes a value."""

import json
from dataclasses import dataclass
from typing import Any

import orjson

from gateway.core.chunks import Data, chained

Document = dict[str, Any]

# Parsing blocks the event loop, and with it every other call's deadline: 30 MB takes 60 to 600 ms.
MAX_PARSED_BYTES = 1 << 20

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_BEYOND_64_BITS = b"0" * 19
_DEEPEST = 250  # orjson writes 254 levels


@dataclass(frozen=True, slots=True)
class Unparsed:
    """A top-level value of a large request, such as its messages with their photos. It is sent on as it came."""

    text: Data
    items: int  # how many it has, if it is a list; otherwise 0


class _Float(float):
    """It may be NaN or infinite. orjson would write those as null, but refuses a subclass."""


def parse(raw: bytes) -> Document | None:
    """The JSON object in `raw`, as the standard parser, and so a Python model server, reads it; or else None."""
    try:
        value = _loads(raw)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _loads(raw: bytes) -> Any:
    """orjson is several times faster, but refuses NaN, a BOM and half a surrogate pair, and rounds huge integers."""
    try:
        value = orjson.loads(raw)
    except ValueError:
        return json.loads(raw, parse_float=_Float, parse_constant=_Float)
    return json.loads(raw) if _BEYOND_64_BITS in raw.translate(_DIGITS_AS_ZEROS) else value


def dump(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # it holds what only the standard parser reads, or nesting deeper than orjson writes
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def has_unparsed(document: Document) -> bool:
    return Unparsed in map(type, document.values())


def dump_request(document: Document) -> Data:
    """Like `dump`, for a document that may have Unparsed values."""
    if not has_unparsed(document):
        return dump(document)
    pieces: list[Data] = []
    for key, value in document.items():
        pieces += b"," if pieces else b"{", dump(key), b":", value.text if isinstance(value, Unparsed) else dump(value)
    return chained(*pieces, b"}")


def short_name(value: object) -> str:
    """A caller's name for something, made safe to keep and to show: bounded, and valid Unicode."""
    return str(value)[:200].encode(errors="replace").decode()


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
        """Whether it is known not to be JSON in the strict sense, which is all that llama-server and Triton take."""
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


def parse_editable(raw: bytes) -> Document | None:
    """None also for nesting that is shallow enough to read, and yet might be too deep to write back."""
    document = parse(raw)
    if document is not None and raw.count(b"[") + raw.count(b"{") > _DEEPEST and _is_too_deep(document):
        return None
    return document


def _is_too_deep(document: Document) -> bool:
    try:
        orjson.dumps(document)
    except TypeError:
        level: list[Any] = [document]
        for _ in range(_DEEPEST):
            children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
            level = [child for child in children if isinstance(child, dict | list)]
        return bool(level)
    return False
