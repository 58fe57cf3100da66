"""What a call's ending says about its upstream's health: its reply's classification, together with its timing."""

from enum import Enum, auto

from gateway.core import Classification, Outcome, Output, Reply
from gateway.core.failures import DeadlineExceeded, Failure, Fault, Stalled
from gateway.plan.compile import SlowThresholds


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


_BY_CLASSIFICATION = {Classification.FAILED: HealthSignal.FAILED, Classification.OVERLOADED: HealthSignal.OVERLOADED}


def signal_of_answer(limits: SlowThresholds, reply: Reply, outcome: Outcome, waited_s: float) -> HealthSignal:
    """`waited_s` is to its first token or byte, or to all of it if it came in one piece."""
    output = reply.output or Output()
    # A caller with its own key may only have used up its own quota.
    if reply.is_unscored or ((reply.error_status or reply.status) == 429 and output.has_callers_key):
        return HealthSignal.IGNORED
    if reply.is_error:
        return _BY_CLASSIFICATION.get(reply.classification, HealthSignal.IGNORED)
    if outcome is Outcome.ERROR:
        return HealthSignal.FAILED
    # A capped answer takes all of its budget by design, so its total time says nothing.
    limit_s = limits.first_token_s if output.has_tokens else limits.slow_s
    is_slow = (waited_s > limit_s and not output.is_whole_text) or output.longest_gap_s >= limits.token_gap_s
    return HealthSignal.SLOW if is_slow else HealthSignal.GOOD


def signal_of_failure(limits: SlowThresholds, failure: Failure, allowed_s: float) -> HealthSignal:
    if failure.fault is not Fault.UPSTREAM:
        return HealthSignal.IGNORED
    if failure.outcome is Outcome.ERROR:
        return _BY_CLASSIFICATION.get(failure.classification, HealthSignal.FAILED)
    if isinstance(failure, Stalled):
        return HealthSignal.SLOW
    if failure.output is not None and failure.output.has_tokens:  # it was writing; the answer was too long
        return HealthSignal.SLOW if failure.output.longest_gap_s >= limits.token_gap_s else HealthSignal.IGNORED
    if not isinstance(failure, DeadlineExceeded) or not limits.is_fair(allowed_s):
        return HealthSignal.IGNORED
    is_whole_text = failure.output is not None and failure.output.is_whole_text
    return HealthSignal.LATE if limits.shows_slowness(allowed_s) and not is_whole_text else HealthSignal.LATE_OR_LONG
