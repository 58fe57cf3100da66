"""Follows a call to its end, whichever way that comes, and reports exactly one verdict."""

from collections.abc import Callable

from gateway.core.call import Branch, Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.core.trace import Output
from gateway.plan.compile import SlowThresholds
from gateway.upstreams.health_signal import TIMEOUTS, HealthSignal, signal_of_answer, signal_of_failure

_BY_THE_CLOCK = (HealthSignal.SLOW, *TIMEOUTS)
_LEAST_LAG_S, _LAG_SHARE = 0.005, 0.1  # of the stage's budget


def clock_start(call: Call, sent_at: float) -> float:
    """While the caller is still uploading, the wait is not the upstream's."""
    return max(sent_at, call.upload.last_grew_at)


def _is_our_own_lag(call: Call, thresholds: SlowThresholds) -> bool:
    """An answer may have lain unread while the gateway was busy."""
    lag_s = call.loop_lag.lag_s(now())
    if lag_s < max(_LEAST_LAG_S, _LAG_SHARE * thresholds.budget_s):
        return False
    if not call.trace.has_decided("own_lag"):
        call.trace.decide("own_lag", f"the gateway was up to {lag_s * 1000:.0f} ms behind, so no upstream is blamed")
    return True


async def judged(
    inner: Service,
    call: Call,
    thresholds: SlowThresholds,
    report: Callable[[HealthSignal], None],
    *,
    at_first_token: bool = False,
    queues_for: str | None = None,
) -> Reply:
    """`at_first_token` is for a verdict that others are waiting for, since a stream may last minutes.

    `queues_for` names the upstream if `inner` may hold the call back, which is not that upstream's time.
    """
    entered_at, branch, is_reported, earlier = now(), call.branch, False, len(call.trace.attempts)

    def started_at() -> float:
        if queues_for is None:
            return clock_start(call, entered_at)
        own = (each.started_at for each in call.trace.attempts[earlier:] if each.upstream == queues_for)
        return clock_start(call, next(own, call.deadline_at))

    def report_once(signal: HealthSignal) -> None:
        nonlocal is_reported
        if not is_reported:
            is_reported = True
            report(HealthSignal.IGNORED if signal in _BY_THE_CLOCK and _is_our_own_lag(call, thresholds) else signal)

    def began(is_answer: bool) -> None:
        report_once(HealthSignal.SLOW if now() - started_at() > thresholds.first_token_s else HealthSignal.GOOD)
        branch.on_begin(is_answer)

    try:
        reply = await inner(
            call._replace(branch=Branch(branch.role, began, branch.on_relapse)) if at_first_token else call
        )
    except Failure as failure:
        report_once(signal_of_failure(thresholds, failure, call.deadline_at - started_at()))
        raise
    except BaseException:
        is_slow = branch.was_overtaken and thresholds.shows_slowness(call.deadline_at - started_at())
        report_once(HealthSignal.SLOW if is_slow else HealthSignal.IGNORED)
        raise
    output = reply.output or Output()
    waited_s = (output.first_token_at or now()) - started_at()

    def ended(outcome: Outcome) -> None:
        status = output.refused_with or reply.status
        # A caller with its own key may only have used up its own quota.
        says_nothing = reply.is_secondhand or (status == 429 and output.has_callers_key)
        report_once(
            HealthSignal.IGNORED if says_nothing else signal_of_answer(thresholds, status, outcome, output, waited_s)
        )

    if reply.stream is None:
        ended(reply.outcome)
    else:
        reply.on_close(ended)
    return reply
