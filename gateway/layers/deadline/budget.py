"""Fixes a call's deadline, once, from what its run has left."""

from datetime import UTC, datetime

from gateway.core.call import LEAST_USEFUL_S, Call, Service
from gateway.core.http import headers as h
from gateway.core.reply import Reply
from gateway.core.trace import Trace
from gateway.layers.admission.cpu_shedding import CpuShedder
from gateway.layers.deadline import budget_headers
from gateway.plan.schedule import StageTime
from gateway.runs.run import Run
from gateway.runs.table import Runs

_MOST_FOR_LAG = 1 / 3  # of the time left


def budget(
    inner: Service,
    time: StageTime,
    runs: Runs,
    correlate: bytes | None,
    shedder: CpuShedder,
    *,
    until_first_token: bool,
) -> Service:
    async def budgeted(call: Call) -> Reply:
        trace, stated_s, own_id = call.trace, None, budget_headers.run_id(call.headers)
        if not budget_headers.says_only_its_id(call.headers):
            stated_s, trace.asked_priority = (
                budget_headers.time_left_s(call),
                budget_headers.named_priority(call.headers),
            )
            # Baggage also reaches a service that is a stage, and each call to that is a run of its own pipeline.
            if not own_id and not runs.is_of_another_pipeline(carried_id := budget_headers.baggage_id(call.headers)):
                own_id = carried_id
        run_id = own_id or budget_headers.correlated_id(call.headers, correlate)
        trace.until_first_token = until_first_token
        trace.remaining_s = trace.budget_s if stated_s is None else min(stated_s, trace.budget_s)
        is_under_way = False
        if run_id:
            trace.budget_id, trace.linked = run_id, True
            run = await runs.join(trace, time, is_correlated=not own_id)
            if (left_s := _limit_to(run, call)) < LEAST_USEFUL_S or (run.has_ended and not time.depth):
                explain_old_id(call, run, left_s, None if own_id else correlate)
            is_under_way = bool(trace.progress or time.depth or run.is_entered)
        knows_remaining = bool(run_id) or stated_s is not None
        _allow(trace, time, call.loop_lag.usual_lag_s, knows_remaining=knows_remaining)
        trace.budget_id = run_id or runs.make_up_id(trace)
        if call.loop_lag.is_behind:
            shedder.consider(call, knows_remaining=knows_remaining, is_under_way=is_under_way)
            if not trace.observed:
                trace.decide("save_cpu", "the gateway is behind, so it neither hedges nor streams for the caller")
                call = call._replace(saves_cpu=True)
        headers = call.headers
        if not h.first(headers, h.BUDGET_ID):
            headers = h.replaced(headers, h.BUDGET_ID, trace.budget_id.encode())
        reply = await inner(call._replace(headers=headers, deadline_at=deadline_of(trace)))
        if until_first_token and reply.stream is not None:
            trace.output = reply.output or trace.output
            runs.saw_stream(trace)
        return reply

    def explain_old_id(call: Call, run: Run, left_s: float, correlated_by: bytes | None) -> None:
        """An application that names a conversation, not a request, sees only timeouts."""
        if run.is_entered or runs.is_made_up(run.id) or run.started_at == call.trace.started_at:
            return
        own = "X-Budget-Id" if h.first(call.headers, h.BUDGET_ID) else "baggage member budget.id"
        name, age_s = correlated_by.decode() if correlated_by else own, call.trace.started_at - run.started_at
        seen = f"{age_s:.1f} s ago, at {datetime.fromtimestamp(run.started_unix, UTC):%H:%M:%S} UTC"
        call.trace.advice = (
            f"Its {name} was first seen {seen}, and all calls with that value share one budget. "
            f"If this call belongs to a new request, give each request a new {name}."
        )
        if left_s < LEAST_USEFUL_S:
            call.trace.decide("id_expired", call.trace.advice)

    return budgeted


def _limit_to(run: Run, call: Call) -> float:
    """Lowers the call's remaining time to what its run has left, and returns that."""
    trace, at = call.trace, run.on_its_clock(call.trace.started_at)
    if run.pauses is not None:
        trace.paused_s, stated_s = trace.started_at - at, budget_headers.time_left_s(call, run.pauses)
        trace.remaining_s = trace.budget_s if stated_s is None else min(stated_s, trace.budget_s)
    left_s = run.deadline_at - run.margin_s - at
    trace.remaining_s = min(trace.remaining_s, left_s)
    return left_s


def deadline_of(trace: Trace) -> float:
    """Timers fire late, and the answer must have left by the allowance's end. A short stage can spare less."""
    allowance_s = trace.allowance_s
    return trace.started_at + allowance_s - min(0.004, 0.001 + allowance_s / 100, allowance_s / 10)


def _allow(trace: Trace, time: StageTime, lag_s: float, *, knows_remaining: bool) -> None:
    if not knows_remaining:
        trace.remaining_s -= time.before_ms / 1000
    if not knows_remaining and time.budget_ms is not None:
        trace.allowance_s = time.budget_ms / 1000
    elif lag_s and not trace.observed:
        _allow_for_lag(trace, time, lag_s)
    else:
        trace.allowance_s = time.allowance_ms(trace.remaining_s * 1000) / 1000


def _allow_for_lag(trace: Trace, time: StageTime, lag_s: float) -> None:
    """This call and each after it may end that much late, so that is kept back from what the run has left."""
    late_calls = time.later_calls + (time.optional or not time.is_last)  # a last stage is better late than lost
    left_ms = (trace.remaining_s - min(lag_s * late_calls, _MOST_FOR_LAG * max(trace.remaining_s, 0))) * 1000
    allowance_ms = time.allowance_ms(left_ms)
    # The lag is not the upstream's time, so a stage may have it on top, out of what no later stage needs.
    trace.allowance_s = max(allowance_ms, min(allowance_ms + lag_s * 1000, left_ms - time.need_ms)) / 1000
    if (change_ms := trace.allowance_s * 1000 - time.allowance_ms(trace.remaining_s * 1000)) ** 2 >= 1:
        trace.decide("lag_allowed", f"{change_ms:+.0f} ms, since the gateway's timers are {lag_s * 1000:.0f} ms late")
