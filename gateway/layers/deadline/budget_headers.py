"""Parses the headers and baggage that state a call's remaining time, run and priority."""

import hashlib
import math
import re
from operator import itemgetter

from gateway.core import PRIORITIES, Call, Priority
from gateway.core.failures import Rejected
from gateway.core.http import baggage
from gateway.core.http import headers as h
from gateway.runs.pauses import Pauses

MAX_ID_BYTES = 200  # a memory bound

_OTHER_HEADERS, _NAME = frozenset({h.REMAINING, h.PRIORITY, h.BAGGAGE}), itemgetter(0)
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# Later versions may add fields.
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")


def says_only_its_id(headers: h.Headers) -> bool:
    """Whether no header states a time or a priority. This is the usual case, and saves parsing each."""
    return _OTHER_HEADERS.isdisjoint(map(_NAME, headers))


def time_left_s(call: Call, pauses: Pauses | None = None) -> float | None:
    """The least time that the request states. A header may be repeated, or joined with commas by a proxy.

    A deadline that was fixed before a pause of the run's clock is moved by that pause.
    """
    stated = [
        h.as_text(part).strip()
        for name, value in call.request.headers
        if name == h.REMAINING
        for part in value.split(b", ")
    ]
    for text in stated:
        if not _is_number(text):
            cause = f"X-Remaining-Budget-Ms must be a finite number of milliseconds, not {text[:40]!r}."
            raise Rejected(400, "invalid_budget_header", cause)
    since_header_s = since_baggage_s = 0.0
    if pauses is not None:
        age, at = h.as_text(h.first(call.request.headers, h.AGE) or b""), call.context.started_at
        since_header_s = pauses.between(at - float(age) / 1000, at) if _is_number(age) else 0
        since_baggage_s = pauses.between(-math.inf, at)
    # Baggage comes from afar, and a member that cannot be read is to be passed over.
    deadlines = filter(_is_number, baggage.values(call.request.headers, baggage.DEADLINE))
    left_s = [
        *(float(text) / 1000 + since_header_s for text in stated),
        *(float(text) / 1000 + since_baggage_s - call.context.started_unix for text in deadlines),
    ]
    return max(min(left_s), 0) if left_s else None


def _is_number(text: str) -> bool:
    return len(text) <= 64 and _DECIMAL.fullmatch(text) is not None and math.isfinite(float(text))


def run_id(headers: h.Headers) -> str:
    value = h.first(headers, h.BUDGET_ID) or b""
    if len(value) > MAX_ID_BYTES:
        raise Rejected(400, "invalid_budget_id", f"X-Budget-Id is longer than {MAX_ID_BYTES} bytes.")
    return h.as_text(value)


def baggage_id(headers: h.Headers) -> str:
    return _as_id(next(iter(baggage.values(headers, baggage.ID)), ""))


def correlated_id(headers: h.Headers, name: bytes | None) -> str:
    value = (name and h.first(headers, name)) or b""
    if name == h.TRACEPARENT:
        found = _TRACEPARENT.fullmatch(value)
        return found[1].decode() if found else ""
    return _as_id(h.as_text(value))


def _as_id(text: str) -> str:
    """Returns the text, or its hash if it would not fit in a header."""
    fits = len(text.encode()) <= MAX_ID_BYTES and text.isprintable()
    return text if fits else hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def priority(headers: h.Headers) -> Priority:
    """The lowest priority that the request asks for. Raises Rejected for an unknown one."""
    words = [
        h.as_text(word).strip().lower() for name, value in headers if name == h.PRIORITY for word in value.split(b",")
    ]
    for word in filter(None, words):
        if word not in PRIORITIES:
            cause = f"X-Budget-Priority must be high, normal or low, not {word[:40]!r}."
            raise Rejected(400, "invalid_priority", cause)
    words += baggage.values(headers, baggage.PRIORITY)
    return max((PRIORITIES[word] for word in words if word in PRIORITIES), default=Priority.HIGH)


def named_priority(headers: h.Headers) -> Priority | None:
    """The priority to log. It refuses nothing, since the pipeline may not act on priorities."""
    try:
        asked = priority(headers)
    except Rejected:
        return None
    return None if asked is Priority.HIGH else asked
