"""HTTP headers as ordered, repeatable byte pairs with lower-case names."""

import re
from collections.abc import Container

Headers = list[tuple[bytes, bytes]]

REMAINING = b"x-remaining-budget-ms"
BUDGET_ID = b"x-budget-id"
AGE = b"x-budget-age-ms"
UNTIL = b"x-budget-until"
PRIORITY = b"x-budget-priority"
ENTRY = b"x-budget-entry"
STAGE = b"x-budget-stage"
GATEWAY_KEY = b"x-gateway-key"
FORWARDED_PREFIX = b"x-forwarded-prefix"
BAGGAGE = b"baggage"
TRACEPARENT = b"traceparent"
OUTCOME = b"x-budget-outcome"
DECISIONS = b"x-budget-decisions"
CACHE_CONTROL = b"cache-control"
CONTENT_TYPE = b"content-type"
CONTENT_LENGTH = b"content-length"
CONTENT_ENCODING = b"content-encoding"

# RFC 9110, 7.6.1. `Trailer` goes too, because trailers are not passed on.
HOP_BY_HOP = frozenset(
    {b"connection", b"proxy-connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)
# These describe a body's exact bytes, so they are wrong once it has been edited.
BODY_FINGERPRINTS = frozenset({CONTENT_LENGTH, b"content-md5", b"content-digest", b"digest", b"etag"})
_DIRECTIVE = re.compile(rb"[\w-]+(?:=\d+)?")
# Any header might be a credential or name a tenant, so `identity` leaves out only those known to differ by call.
_PER_CALL = re.compile(
    rb"x-(remaining-budget-ms|budget-.*|stainless-.*|b3-.*|datadog-.*|request-id|correlation-id|amzn-trace-id"
    rb"|envoy-(expected-rq-timeout-ms|attempt-count))|trace(parent|state)|b3|sentry-trace|uber-trace-id"
    rb"|inference-header-content-length|content-(length|md5|digest)|digest|cache-control|pragma|date|via|user-agent"
    rb"|grpc-(trace-bin|previous-rpc-attempts)|client-request-(id|unixmsec)"  # the last two are pymilvus's
)


def first(headers: Headers, name: bytes) -> bytes | None:
    for key, value in headers:
        if key == name:
            return value
    return None


def every(headers: Headers, name: bytes) -> list[bytes]:
    return [value for key, value in headers if key == name]


def without(headers: Headers, names: Container[bytes]) -> Headers:
    return [pair for pair in headers if pair[0] not in names]


def replaced(headers: Headers, name: bytes, value: bytes) -> Headers:
    return [*without(headers, (name,)), (name, value)]


def end_to_end(headers: Headers, dropped: frozenset[bytes] = HOP_BY_HOP) -> Headers:
    """Drop the hop-by-hop headers, including those that `Connection` names. `dropped` may list more."""
    kept = without(headers, dropped)
    if first(headers, b"connection") is None:
        return kept
    return without(kept, {token.strip().lower() for token in b",".join(every(headers, b"connection")).split(b",")})


def media_type(headers: Headers) -> bytes:
    return (first(headers, CONTENT_TYPE) or b"").partition(b";")[0].strip().lower()


def is_compressed(headers: Headers) -> bool:
    return (first(headers, CONTENT_ENCODING) or b"identity").lower() != b"identity"


def cache_directives(headers: Headers) -> set[bytes]:
    """Return the directives of every Cache-Control line. Only numeric values are kept: `private="x"` is `private`."""
    return set(_DIRECTIVE.findall(b",".join(every(headers, CACHE_CONTROL)).lower()))


def is_preflight(method: str, headers: Headers) -> bool:
    """Return whether a request is a CORS preflight."""
    return method == "OPTIONS" and all(first(headers, name) for name in (b"origin", b"access-control-request-method"))


def as_text(value: bytes) -> str:
    """Decode a header value as UTF-8. Any other byte becomes an escape, so that ids which differ in one stay apart."""
    return value.decode(errors="backslashreplace")


def identity(headers: Headers) -> Headers:
    """Return the headers that must be equal for calls to share an answer or a request."""
    kept = (_without_own_baggage(name, value) for name, value in headers if not _PER_CALL.fullmatch(name))
    return sorted((pair for pair in kept if pair != (BAGGAGE, b"")), key=lambda pair: pair[0])


def _without_own_baggage(name: bytes, value: bytes) -> tuple[bytes, bytes]:
    if name != BAGGAGE:
        return name, value
    members = (member.strip() for member in value.split(b","))
    return name, b",".join(member for member in members if not member.startswith((b"budget.", b"sentry-")))
