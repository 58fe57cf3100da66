"""A plain HTTP request's parameters, and whether they ask for a page after the first."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from gateway.core import Request
from gateway.core.bodies.body import Document
from gateway.core.http import headers as h

Path = tuple[str, ...]

# Every API has its own name for a place in the results, but makes it of these words. `price_from` has another.
_SKIPS = frozenset({"offset", "from", "skip", "start", "page", "pageno", "pagenum", "p"})
_CURSORS = frozenset({"cursor", "after", "before", "next", "scroll", "continuation", "marker"})
_FILLERS = frozenset(
    {"index", "at", "number", "num", "no", "current", "row", "record", "result", "results", "id", "key", "token"}
    | {"search", "starting", "ending", "params", "options", "paging", "pagination", "query", "request", "variables"}
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_DEEPEST = 8  # chosen: bounds the recursion, and is deeper than usual paging fields


def is_form(request: Request) -> bool:
    """Return whether a body is a URL-encoded form, and not JSON, to which curl gives that type too."""
    return h.media_type(request.headers) == b"application/x-www-form-urlencoded" and request.document is None


def form_of(request: Request) -> str:
    return bytes(request.body.content).decode("latin-1") if request.body is not None and is_form(request) else ""


def parameters_of(request: Request) -> dict[Path, Any]:
    pairs = [*parse_qsl(request.query), *parse_qsl(form_of(request))]
    return {tuple(key.split(".")): value for key, value in pairs} | dict(leaves(request.document or {}))


def asks_for_later_page(path: Path, value: object) -> bool:
    if not value:
        return False
    words = {word.lower() for word in _WORD.findall(" ".join(path)[:200])}
    if not words <= _SKIPS | _CURSORS | _FILLERS:
        return False
    is_cursor = bool(words & _CURSORS) or {"page", "token"} <= words
    return str(value) not in ("0", "false") if is_cursor else bool(words & _SKIPS and count(value))


def count(stated: object) -> int | None:
    text = str(stated).removesuffix(".0")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def leaves(block: Document, above: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in block.items():
        if isinstance(value, dict) and len(above) < _DEEPEST:
            yield from leaves(value, (*above, key))
        else:
            yield (*above, key), value
