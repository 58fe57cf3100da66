"""HTTP headers as ASGI has them: ordered, repeatable byte pairs with lower-case names."""

from collections.abc import Container

Headers = list[tuple[bytes, bytes]]

REMAINING = b"x-remaining-budget-ms"
BUDGET_ID = b"x-budget-id"
OUTCOME = b"x-budget-outcome"
DECISIONS = b"x-budget-decisions"
CONTENT_TYPE = b"content-type"
CONTENT_LENGTH = b"content-length"
CONTENT_ENCODING = b"content-encoding"

# RFC 9110, 7.6.1. `Trailer` goes too, because trailers are not passed on.
HOP_BY_HOP = frozenset(
    {b"connection", b"proxy-connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)
# These describe a body's exact bytes, so they are wrong once it has been edited.
BODY_FINGERPRINTS = frozenset({CONTENT_LENGTH, b"content-md5", b"content-digest", b"digest", b"etag"})


def first(headers: Headers, name: bytes) -> bytes | None:
    for key, value in headers:
        if key == name:
            return value
    return None


def without(headers: Headers, names: Container[bytes]) -> Headers:
    return [pair for pair in headers if pair[0] not in names]


def replaced(headers: Headers, name: bytes, value: bytes) -> Headers:
    return [*without(headers, (name,)), (name, value)]


def end_to_end(headers: Headers) -> Headers:
    """Drop what concerns only one connection, including whatever `Connection` names."""
    named = [token.strip().lower() for key, value in headers if key == b"connection" for token in value.split(b",")]
    return without(headers, HOP_BY_HOP.union(named) if named else HOP_BY_HOP)


def media_type(headers: Headers) -> bytes:
    return (first(headers, CONTENT_TYPE) or b"").partition(b";")[0].strip().lower()


def is_compressed(headers: Headers) -> bool:
    return (first(headers, CONTENT_ENCODING) or b"identity").lower() != b"identity"


def as_text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")
