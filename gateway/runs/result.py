"""What a call's ending means for its run."""

from enum import StrEnum

from gateway.core import UNANSWERED, Classification, Outcome, Trace

REFUSED = "refused"
_CALLERS_DOING = Outcome.CANCELLED, Outcome.REJECTED


class Result(StrEnum):
    WHOLE = "whole"
    SHORTENED = "shortened"
    FAILED = "failed"


def result_of(trace: Trace) -> Result:
    if trace.status == 101 and trace.outcome is Outcome.TIMEOUT:  # a WebSocket that one of its own limits has closed
        return Result.WHOLE
    if trace.outcome in UNANSWERED or trace.status >= 400 or trace.apologised:
        return Result.FAILED
    is_fresh_from_cache = trace.outcome is Outcome.CACHED and trace.error is None
    return Result.WHOLE if trace.outcome is Outcome.OK or is_fresh_from_cache else Result.SHORTENED


def service_of(trace: Trace) -> str | None:
    """As `result_of`, but without blame for what the caller did: None if it left, and `refused` for a bad request."""
    if trace.outcome in _CALLERS_DOING:
        return None
    is_callers_error = trace.status >= 400 and Classification.of(trace.status) is Classification.CALLER_ERROR
    return REFUSED if is_callers_error and trace.outcome is Outcome.OK else str(result_of(trace))
