"""Sends a second copy of a call that is taking unusually long, so that one straggler does not reach the user."""

from collections.abc import Mapping

from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.forecast.forecast import Forecast, WaitKind
from gateway.layers.admission.limiter import ConcurrencyLimiter
from gateway.layers.resilience.hedge_policy import HedgePolicy
from gateway.layers.resilience.race import Race, Runner


def hedge(
    inner: Service, policies: Mapping[WaitKind, HedgePolicy], forecast: Forecast, limiter: ConcurrencyLimiter | None
) -> Service:
    async def hedged(call: Call) -> Reply:
        if not call.repeatable or call.saves_cpu:
            return await inner(call)
        policy = policies[forecast.wait_kind(call)]
        delay_s = policy.begin(call.deadline_at - now())
        is_early = delay_s is not None and delay_s < policy.delay_s
        async with Race(call) as race:
            first = race.start(inner, call)
            reply = await (race.until() if delay_s is None else race.until(first.started_at + delay_s))
            if race.is_running:
                waited = f"no answer after {(now() - first.started_at) * 1000:.0f} ms"
                if limiter is not None and not limiter.has_room(call.trace.priority):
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
            if reply is None:
                failures = [runner.failure for runner in race.runners if runner.failure is not None]
                raise failures[0]
            return reply

    return hedged


def _hold_a_second_slot(limiter: ConcurrencyLimiter | None, call: Call, race: Race) -> None:
    """Until one of the two copies ends. The call's own slot then covers the other."""
    if limiter is not None and (slot := limiter.take(call.trace.priority, now())) is not None:
        for runner in race.runners:
            runner.task.add_done_callback(lambda _: limiter.release(slot, now()))


def _learn(policy: HedgePolicy, race: Race, first: Runner, call: Call, reply: Reply | None, *, is_early: bool) -> None:
    timed_out = first.failure is not None and first.failure.outcome is Outcome.TIMEOUT and first.failure.sent
    ended_at = first.ready_at or first.lost_at or (now() if timed_out else None)
    # Errors tend to be quick, and so do the timeouts of callers with little time: neither is a sample.
    is_error = reply is not None and reply.status >= 400
    if ended_at is not None and not is_error and not (timed_out and ended_at - first.started_at < policy.delay_s):
        policy.saw_first_try(now(), ended_at - first.started_at)
    for copy in race.runners[1:]:
        took_s = copy.ready_at - copy.started_at if copy is race.winner and copy.ready_at else None
        if not is_early:
            policy.saw_race(copy.started_at - first.started_at, took_s)
        if took_s is not None:
            call.trace.decide("hedge_won", f"the copy answered in {took_s * 1000:.0f} ms")
