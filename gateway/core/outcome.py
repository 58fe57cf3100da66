"""How a call ended, as `X-Budget-Outcome`, the log and the metrics name it."""

from enum import StrEnum


class Outcome(StrEnum):
    OK = "ok"
    PARTIAL = "partial"
    FALLBACK = "fallback"
    CACHED = "cached"
    STATIC = "static"
    SKIPPED = "skipped"
    TIMEOUT = "timeout"
    SHED = "shed"
    ERROR = "error"
    REJECTED = "rejected"
    CANCELLED = "cancelled"


UNANSWERED = frozenset({Outcome.TIMEOUT, Outcome.SHED, Outcome.ERROR, Outcome.REJECTED, Outcome.CANCELLED})
