"""The one classification of how a call went, shared by the balancer, ejection and the breaker."""

from enum import Enum, auto

from gateway.core.failures import Failure, Fault
from gateway.core.outcome import Outcome
from gateway.core.trace import Output
from gateway.plan.compile import SlowThresholds

_OVERLOAD_STATUSES = (429, 503)
_FAILED_DEPENDENCY = 424  # how TEI reports that its model failed


class HealthSignal(Enum):
    GOOD = auto()
    SLOW = auto()  # it answered late, or stalled, or its fallback overtook it
    LATE = auto()  # nothing came in a fair allowance
    LATE_OR_LONG = auto()  # the same, but a good answer may just have needed longer
    FAILED = auto()
    OVERLOADED = auto()
    IGNORED = auto()  # it says nothing about the upstream


ERRORS = (HealthSignal.FAILED, HealthSignal.OVERLOADED)
TIMEOUTS = (HealthSignal.LATE, HealthSignal.LATE_OR_LONG)


def signal_of_answer(
    limits: SlowThresholds, status: int, outcome: Outcome, output: Output, waited_s: float
) -> HealthSignal:
    """`waited_s` is to its first token or byte, or to all of it if it came in one piece."""
    if (outcome is Outcome.ERROR and not 400 <= status < 500) or status == _FAILED_DEPENDENCY:
        return HealthSignal.FAILED
    if status >= 400:
        return HealthSignal.OVERLOADED if status in _OVERLOAD_STATUSES else HealthSignal.IGNORED
    # A capped answer takes all of its budget by design, so its total time says nothing.
    limit_s = limits.first_token_s if output.has_tokens else limits.slow_s
    is_slow = (waited_s > limit_s and not output.is_whole_text) or output.longest_gap_s >= limits.token_gap_s
    return HealthSignal.SLOW if is_slow else HealthSignal.GOOD


def signal_of_failure(limits: SlowThresholds, failure: Failure, allowed_s: float) -> HealthSignal:
    if failure.fault is not Fault.UPSTREAM:
        return HealthSignal.IGNORED
    if failure.outcome is Outcome.ERROR:
        return HealthSignal.OVERLOADED if failure.status in _OVERLOAD_STATUSES else HealthSignal.FAILED
    if failure.code in ("first_token_exceeded", "idle_exceeded"):
        return HealthSignal.SLOW
    if failure.output is not None and failure.output.has_tokens:  # it was writing; the answer was too long
        return HealthSignal.SLOW if failure.output.longest_gap_s >= limits.token_gap_s else HealthSignal.IGNORED
    if failure.code != "deadline_exceeded" or not limits.is_fair(allowed_s):
        return HealthSignal.IGNORED
    is_whole_text = failure.output is not None and failure.output.is_whole_text
    return HealthSignal.LATE if limits.shows_slowness(allowed_s) and not is_whole_text else HealthSignal.LATE_OR_LONG
