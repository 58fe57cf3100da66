"""Sends a second copy of a call that is taking unusually long, so that one straggler does not reach the user."""

from functools import partial

from gateway.core import Call, Outcome, Reply, Service, now
from gateway.core.call import unwrap
from gateway.forecast.forecast import WaitKind
from gateway.layers.admission.limiter import ConcurrencyLimiter
from gateway.layers.resilience.hedge_policy import HedgePolicy
from gateway.layers.resilience.race import Contender, Race
from gateway.layers.site import Site


def hedge(site: Site) -> Service:
    inner, forecasts, limiter = site.inner(), site.forecasts, site.limiter
    if (planned := site.stage.planned.hedge) is None:
        return inner
    settings = planned.after_ms and planned.after_ms / 1000, planned.quantile, planned.max_extra
    make = partial(HedgePolicy, site.budget, *settings)
    policies = site.per_model("hedge", lambda: {wait: make() for wait in WaitKind}, settings)

    async def hedged(call: Call) -> Reply:
        if not call.request.repeatable or call.context.saves_cpu:
            return await inner(call)
        policy = policies.of(call.request)[forecasts.of(call.request).wait_kind(call)]
        delay_s = policy.begin(call.context.deadline_at - now())
        is_early = delay_s is not None and delay_s < policy.delay_s
        async with Race() as race:
            first = race.start(inner, call)
            reply = await (race.until() if delay_s is None else race.until(first.started_at + delay_s))
            if race.running:
                waited = f"no answer after {(now() - first.started_at) * 1000:.0f} ms"
                if limiter is not None and not limiter.has_room(call.context.priority):
                    call.trace.decide("no_hedge", f"{waited}, but {limiter.name} has no free slot")
                elif policy.spend(is_early=is_early):
                    call.trace.decide("hedge", waited)
                    race.start(inner, call, "hedge")
                    _hold_a_second_slot(limiter, call, race)
                else:
                    why = "hedges have stopped winning" if policy.has_stood_down else "the hedge budget is spent"
                    call.trace.decide("no_hedge", f"{waited}, but {why}")
                reply = await race.until()
            _learn(policy, race, first, call, reply, is_early=is_early)
            return unwrap(reply or next(each.failure for each in race.contenders if each.failure is not None))

    return hedged


def _hold_a_second_slot(limiter: ConcurrencyLimiter | None, call: Call, race: Race) -> None:
    """Takes a slot for the copy, until one of the two copies ends. The call's own then covers the other."""
    if limiter is not None and (slot := limiter.take(call.context.priority, now(), call.context.tenant)) is not None:
        for contender in race.contenders:
            contender.task.add_done_callback(lambda _: limiter.release(slot, now()))


def _learn(
    policy: HedgePolicy, race: Race, first: Contender, call: Call, reply: Reply | None, *, is_early: bool
) -> None:
    timed_out = first.failure is not None and first.failure.outcome is Outcome.TIMEOUT and first.failure.sent
    ended_at = first.ready_at or first.lost_at or (now() if timed_out else None)
    # Errors tend to be quick, and so do the timeouts of callers with little time: neither is a sample.
    is_error = reply is not None and reply.is_error
    if ended_at is not None and not is_error and not (timed_out and ended_at - first.started_at < policy.delay_s):
        policy.saw_first_try(now(), ended_at - first.started_at)
    for copy in race.contenders[1:]:
        took_s = copy.ready_at - copy.started_at if copy is race.winner and copy.ready_at else None
        if not is_early:
            policy.saw_race(copy.started_at - first.started_at, took_s)
        if took_s is not None:
            call.trace.decide("hedge_won", f"the copy answered in {took_s * 1000:.0f} ms")
