"""How a call ended, and how an upstream answered."""

from enum import Enum, StrEnum, auto


class Outcome(StrEnum):
    """As `X-Budget-Outcome`, the log and the metrics name it."""

    OK = "ok"
    PARTIAL = "partial"
    FALLBACK = "fallback"
    CACHED = "cached"
    STATIC = "static"
    SKIPPED = "skipped"
    FILTERED = "filtered"
    TIMEOUT = "timeout"
    SHED = "shed"
    ERROR = "error"
    REJECTED = "rejected"
    CANCELLED = "cancelled"


UNANSWERED = frozenset({Outcome.TIMEOUT, Outcome.SHED, Outcome.ERROR, Outcome.REJECTED, Outcome.CANCELLED})


class Classification(Enum):
    """What a reply says about its upstream. Layers go by this, and not by its status."""

    OK = auto()
    CALLER_ERROR = auto()
    TIMED_OUT = auto()  # the server gave up waiting for the request
    OVERLOADED = auto()
    FAILED = auto()

    @staticmethod
    def of(status: int) -> "Classification":
        if status < 400:
            return Classification.OK
        return _BY_STATUS.get(status) or (Classification.CALLER_ERROR if status < 500 else Classification.FAILED)


_BY_STATUS = {
    408: Classification.TIMED_OUT,
    424: Classification.FAILED,  # how TEI reports that its model failed
    429: Classification.OVERLOADED,
    503: Classification.OVERLOADED,
}
