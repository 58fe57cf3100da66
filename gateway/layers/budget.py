"""Fixes a call's deadline, once, from what its run has left."""

from gateway.core import headers as h
from gateway.core.call import Call, Service
from gateway.core.reply import Reply
from gateway.core.trace import Trace
from gateway.layers import claims
from gateway.layers.relief import Relief
from gateway.plan.schedule import StageTime
from gateway.store.runs import Runs


def budget(
    inner: Service, time: StageTime, runs: Runs, correlate: bytes | None, relief: Relief, *, until_first_token: bool
) -> Service:
    async def budgeted(call: Call) -> Reply:
        trace, stated_s, own_id = call.trace, None, claims.run_id(call.headers)
        if not claims.says_only_its_id(call.headers):
            stated_s, trace.asked_priority = claims.time_left_s(call), claims.named_priority(call.headers)
            # Baggage also reaches a service that is a stage, and each call to that is a run of its own pipeline.
            if not own_id and not runs.is_of_another_pipeline(carried_id := claims.baggage_id(call.headers)):
                own_id = carried_id
        run_id = own_id or claims.correlated_id(call.headers, correlate)
        trace.until_first_token = until_first_token
        trace.remaining_s = trace.budget_s if stated_s is None else min(stated_s, trace.budget_s)
        is_under_way = False
        if run_id:
            trace.budget_id, trace.linked = run_id, True
            run = await runs.join(trace, time, is_correlated=not own_id)
            trace.remaining_s = min(trace.remaining_s, run.deadline_at - run.margin_s - trace.started_at)
            is_under_way = bool(trace.progress or time.depth or run.is_entered)
        _allow(trace, time, knows_remaining=bool(run_id) or stated_s is not None)
        trace.budget_id = run_id or runs.make_up_id(trace)
        if call.strain.pressure > 0:
            relief.consider(call, is_under_way=is_under_way)
        headers = call.headers
        if not h.first(headers, h.BUDGET_ID):
            headers = h.replaced(headers, h.BUDGET_ID, trace.budget_id.encode())
        return await inner(call._replace(headers=headers, deadline_at=deadline_of(trace)))

    return budgeted


def deadline_of(trace: Trace) -> float:
    """Timers fire late, and the answer must have left by the allowance's end. A short stage can spare less."""
    allowance_s = trace.allowance_s
    return trace.started_at + allowance_s - min(0.004, 0.001 + allowance_s / 100, allowance_s / 10)


def _allow(trace: Trace, time: StageTime, *, knows_remaining: bool) -> None:
    if not knows_remaining:
        trace.remaining_s -= time.before_ms / 1000
    if knows_remaining or time.budget_ms is None:
        trace.allowance_s = time.allowance_ms(trace.remaining_s * 1000) / 1000
    else:
        trace.allowance_s = time.budget_ms / 1000
