"""Stops calling an upstream that keeps failing, and diverts from one that stays slow."""

import logging

from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.failures import Shed
from gateway.core.reply import Reply
from gateway.layers.health_reporting import judged
from gateway.layers.resilience.breaker_state import Breaker, Cause
from gateway.plan.compile import SlowThresholds
from gateway.upstreams.health_signal import HealthSignal
from gateway.upstreams.membership import Membership

_notices = logging.getLogger("gateway")


def breaker(
    inner: Service, state: Breaker, thresholds: SlowThresholds, upstream: str, members: Membership, *, queues: bool
) -> Service:
    def finding() -> str:
        key = "budget_ms" if thresholds.slow_s == thresholds.budget_s else "slow_ms"
        budget = f", against a {key} of {thresholds.slow_s * 1000:g}" * (state.open_for is not Cause.FAILING)
        return f"upstream {upstream} is {state.open_for} ({state.evidence}{budget})"

    async def guarded(call: Call) -> Reply:
        state.saw_recovery(members.recovered_at)
        # A call with too little time could only waste the one probe.
        may_probe = call.branch.role == "fallback" or thresholds.is_fair(call.deadline_at - now())
        ticket = state.admit(now()) if state.open_for is None or may_probe or state.is_overdue(now()) else None
        is_useless_spare = call.branch.role == "fallback" and state.open_for is Cause.STALLED
        if ticket is None and not (state.open_for is Cause.FAILING or call.may_divert or is_useless_spare):
            ticket = state.let_through()  # slow answers beat none
        if ticket is None:
            cause = f"The breaker is open: {finding()}."
            call.trace.decide("breaker_open", cause)
            raise Shed(f"breaker_{state.open_for}", cause, state.retry_after_s(now()))
        if ticket.is_probe:
            call.trace.decide("breaker_probe", f"to see whether upstream {upstream} has recovered")

        def report(signal: HealthSignal) -> None:
            before = state.open_for
            state.report(ticket, signal, now())
            if state.open_for is not before:
                change = "closed" if state.open_for is None else "opened"
                reason = f"upstream {upstream} has recovered" if state.open_for is None else finding()
                call.trace.decide(f"breaker_{change}", reason)
                _notices.warning("The breaker of %s/%s %s: %s.", call.trace.pipeline, call.trace.stage, change, reason)

        return await judged(
            inner, call, thresholds, report, at_first_token=ticket.is_probe, queues_for=upstream if queues else None
        )

    return guarded
