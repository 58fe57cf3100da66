"""The gateway's members of the W3C `baggage` header. Those of others pass as they are."""

from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote_plus

from gateway.core.http import headers as h

ID, DEADLINE, PRIORITY = "budget.id", "budget.deadline", "budget.priority"

# OpenTelemetry's limits: it drops the members past this count, and all of a header past this size.
_MAX_MEMBERS, _MAX_BYTES = 180, 8192


def values(headers: h.Headers, key: str) -> list[str]:
    pairs = (member.partition(b";")[0].partition(b"=") for member in _members(headers) if b"budget" in member)
    return [_decoded(value) for name, _, value in pairs if _decoded(name) == key]


def with_own(headers: h.Headers, own: Mapping[str, str]) -> h.Headers:
    """Put the gateway's members first in `baggage`, so that others cannot push them out, and drop the caller's own."""
    members = [f"{key}={quote(value, safe='')}".encode() for key, value in own.items()]
    size = sum(len(member) + 1 for member in members)
    for member in _members(headers):
        is_ours = _decoded(member.partition(b"=")[0]).lower().startswith("budget.")
        if not is_ours and len(members) < _MAX_MEMBERS and size + len(member) <= _MAX_BYTES:
            members.append(member)
            size += len(member) + 1
    return h.replaced(headers, h.BAGGAGE, b",".join(members))


def _members(headers: h.Headers) -> Iterator[bytes]:
    members = (member.strip() for name, value in headers if name == h.BAGGAGE for member in value.split(b","))
    return filter(None, members)


def _decoded(raw: bytes) -> str:
    # OpenTelemetry for Python writes a space as a plus.
    return unquote_plus(h.as_text(raw)).strip()
