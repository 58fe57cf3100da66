"""The circuit breaker: stops calling an upstream that keeps failing, and diverts from one that stays slow."""

import logging
from collections.abc import Callable
from functools import partial

from gateway.core import Call, Reply, Service, now
from gateway.core.failures import ErrorCode, Shed
from gateway.core.registry import Owner, Registry
from gateway.forecast.loop_lag import LoopLag
from gateway.layers.health_reporting import MonitoredCall
from gateway.layers.resilience.breaker_state import Breaker, Cause, Ticket
from gateway.layers.site import Site
from gateway.plan.compile import StageBudget
from gateway.upstreams.health_signal import HealthSignal

_notices = logging.getLogger("gateway")
_CODES: dict[Cause | None, ErrorCode] = {Cause.SLOW: "breaker_slow", Cause.STALLED: "breaker_stalled"}


class BreakerOpen(Shed):
    def __init__(self, open_for: Cause | None, cause: str, retry_after_s: float) -> None:
        super().__init__(_CODES.get(open_for, "breaker_failing"), cause, retry_after_s)
        self.open_for = open_for


def breaker(site: Site) -> Service:
    if (planned := site.stage.planned.breaker) is None:
        return site.inner()
    settings = planned.window_s, planned.min_calls, planned.open_s
    breakers = site.per_model("breaker", partial(Breaker, *settings, site.shared.dependencies.rng), settings)
    inner, live, loop_lag = site.inner(), site.budget, site.shared.dependencies.loop_lag
    upstream, members, queues = site.replica_set.name, site.replica_set.members, site.limiter is not None

    def describe(state: Breaker) -> str:
        late_ms = round(live.thresholds.late_s * 1000, 1)
        key = "slow_ms" if planned.slow_ms else "budget_ms"
        budget = f", against a {key} of {late_ms:g}" * (state.open_for is not Cause.FAILING)
        return f"upstream {upstream} is {state.open_for} ({state.evidence}{budget})"

    def report(state: Breaker, call: Call, ticket: Ticket, signal: HealthSignal) -> None:
        before = state.open_for
        state.report(ticket, signal, now())
        if state.open_for is not before:
            change = "opened" if state.open_for else "closed"
            reason = describe(state) if state.open_for else f"upstream {upstream} has recovered"
            call.trace.decide("breaker_opened" if state.open_for else "breaker_closed", reason)
            _notices.warning("The breaker of %s/%s %s: %s.", call.context.pipeline, call.context.stage, change, reason)

    async def guarded(call: Call) -> Reply:
        state = breakers.of(call.request)
        state.saw_recovery(members.recovered_at)
        is_fallback = call.branch.role == "fallback"
        # A call with too little time could only waste the one probe.
        may_probe = is_fallback or live.thresholds.is_fair(call.context.deadline_at - now())
        ticket = state.admit(now()) if state.open_for is None or may_probe or state.is_overdue(now()) else None
        is_useless = state.open_for is Cause.FAILING or (is_fallback and state.open_for is Cause.STALLED)
        if ticket is None and (is_useless or call.branch.may_divert):
            call.trace.decide("breaker_open", cause := f"The breaker is open: {describe(state)}.")
            raise BreakerOpen(state.open_for, cause, state.retry_after_s(now()))
        ticket = ticket or state.let_through()  # slow answers beat none
        if ticket.is_probe:
            call.trace.decide("breaker_probe", f"to see whether upstream {upstream} has recovered")
        guarded_call = _GuardedCall(call, live, loop_lag, ticket, partial(report, state), upstream if queues else None)
        return await guarded_call.run(inner)

    return guarded


def breakers_in(registry: Registry) -> list[tuple[Owner, list[Breaker]]]:
    """For each stage and upstream, its breakers: an open one first."""
    return [
        (owner, sorted(breakers.current(), key=lambda each: each.open_for is None))
        for owner, breakers in registry.all("breaker")
    ]


class _GuardedCall(MonitoredCall):
    def __init__(
        self,
        call: Call,
        budget: StageBudget,
        loop_lag: LoopLag,
        ticket: Ticket,
        report: Callable[[Call, Ticket, HealthSignal], None],
        queues_for: str | None,
    ) -> None:
        """`queues_for` names the upstream if a queue may hold the call back, which is not that upstream's time."""
        super().__init__(call, budget, loop_lag)
        self._ticket, self._report, self._queues_for = ticket, report, queues_for
        self._earlier_attempts = len(call.context.attempts)

    @property
    def sent_at(self) -> float:
        if self._queues_for is None:
            return super().sent_at
        attempts = self.call.context.attempts[self._earlier_attempts :]
        own = (each.started_at for each in attempts if each.upstream == self._queues_for)
        return max(next(own, self.call.context.deadline_at), self.call.request.upload.last_grew_at)

    def began(self, is_answer: bool) -> None:
        if self._ticket.is_probe:  # other calls wait for its result, and a stream may last minutes
            is_slow = now() - self.sent_at > self.thresholds.first_token_s
            self.report(HealthSignal.SLOW if is_slow else HealthSignal.GOOD)
        super().began(is_answer)

    def learn(self, signal: HealthSignal) -> None:
        self._report(self.call, self._ticket, signal)
