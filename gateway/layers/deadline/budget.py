"""Fixes a call's deadline, once, from what its run has left."""

import math
from datetime import UTC, datetime
from functools import partial

from gateway.core import MIN_USEFUL_S, Call, Context, Reply, Service
from gateway.core.http import headers as h
from gateway.forecast.forecast import WaitKind
from gateway.layers.admission.cpu_shedding import CpuShedder
from gateway.layers.deadline import budget_headers
from gateway.layers.site import Site
from gateway.plan.schedule import StageTime
from gateway.runs.clock import RunClock

_MAX_FOR_LAG = 1 / 3  # of the time left. Chosen: most of it must stay for the work.
# So that a fallback arrives before the caller gives up. Chosen: clients round a timeout up, and connect within it.
_CALLER_MARGIN_SHARE, _MAX_CALLER_MARGIN_S = 0.1, 0.05
_GENERATING = ("chat", "text_completion")  # the names of operations


def budget(site: Site) -> Service:
    inner, live, runs = site.inner(), site.budget, site.shared.runs[site.stage.pipeline]
    if (planned_time := site.stage.time) is None:
        return inner
    correlate, until_first_token = site.pipeline.correlate, site.stage.timeouts.until_first_token
    loop_lag, shedder = site.shared.dependencies.loop_lag, CpuShedder(site)
    schedule, learns, protocol = (
        site.shared.schedules[site.stage.pipeline],
        site.pipeline.has_auto_budgets,
        site.protocol,
    )
    reads_route = planned_time.borrows and protocol.generates

    async def budgeted(call: Call) -> Reply:
        context, trace, headers = call.context, call.trace, call.request.headers
        # By its route, since the body is read under the deadline that is being set.
        generates = reads_route and protocol.operation_name(call.request) in _GENERATING
        if reads_route:
            schedule.saw_route(context.stage, generates=generates)
        time, gap_s = live.time or planned_time, None
        stated_s, asked_priority, own_id = None, None, budget_headers.run_id(headers)
        if not budget_headers.says_only_its_id(headers):
            stated_s = budget_headers.time_left_s(call)
            trace.asked_priority = asked_priority = budget_headers.named_priority(headers)
            # Baggage also reaches a service that is a stage, and each call to that is a run of its own pipeline.
            if not own_id and not runs.ids.is_of_another_pipeline(carried_id := budget_headers.baggage_id(headers)):
                own_id = carried_id
        run_id = own_id or budget_headers.correlated_id(headers, correlate)
        context.until_first_token, context.progress = until_first_token, time.depth
        context.remaining_s = context.budget_s if stated_s is None else min(stated_s, context.budget_s)
        is_under_way = False
        if run_id:
            context.budget_id, trace.linked = run_id, True
            run = await runs.join(trace, time, is_correlated=not own_id)
            context.tenant = run.tenant if context.tenant.source == "pipeline" and run.tenant.name else context.tenant
            context.progress = max(run.progress - 1, time.depth)
            is_under_way = bool(context.progress or run.is_entered)
            left_s = _limit_to(run.clock, call) if context.is_charged else context.remaining_s
            gap_s = run.gap_before(trace, time.depth) if learns else None
            may_be_reused = left_s < MIN_USEFUL_S or (run.has_ended and not time.depth)
            if may_be_reused and not (run.is_entered or runs.ids.read(run_id)):
                _explain_old_id(call, run.clock, left_s, None if own_id else correlate)
        knows_remaining = bool(run_id) or stated_s is not None
        _set_allowance(call, time, loop_lag.usual_lag_s, knows_remaining=knows_remaining, generates=generates)
        if context.caller_leaves_at < math.inf:
            _keep_to_callers_timeout(context)
        _note_budget(call, time)
        if learns and not context.is_session:
            trace.on_finish(partial(schedule.saw_call, gap_s))
        context.budget_id, context.deadline_at = run_id or runs.make_up_id(trace), deadline_of(context)
        if loop_lag.is_behind and not context.observed:
            shedder.consider(call, asked_priority, knows_remaining=knows_remaining, is_under_way=is_under_way)
            trace.decide("save_cpu", "the gateway is behind, so it neither hedges nor streams for the caller")
            context.saves_cpu = True
        if not h.first(headers, h.BUDGET_ID):
            call = call.with_request(
                call.request.with_headers(h.replaced(headers, h.BUDGET_ID, context.budget_id.encode()))
            )
        reply = await inner(call)
        if until_first_token and reply.stream is not None:
            if reply.output is not None:
                trace.output = reply.output
            runs.saw_stream(trace)
        return reply

    return budgeted


def wait_if_uncut(site: Site) -> Service:
    """Gives the longer allowance to a generation whose body shows that it cannot be shortened, such as JSON."""
    inner, protocol, forecasts, time = site.inner(), site.protocol, site.forecasts, site.stage.time

    async def waiting(call: Call) -> Reply:
        context, generation = call.context, protocol.generation(call.request)
        is_uncut = generation and (
            not generation.is_plain_text or forecasts.of(call.request).wait_kind(call) is WaitKind.WHOLE_TEXT
        )
        if is_uncut and context.uncut_allowance_s > context.allowance_s:
            context.allowance_s = context.uncut_allowance_s
            context.deadline_at = deadline_of(context)
        return await inner(call)

    return waiting if time is not None and time.may_wait and protocol.generates else inner


def deadline_of(context: Context) -> float:
    """The allowance's end, less a margin for late timers and for sending the answer. Chosen: 1 to 4 ms."""
    allowance_s = context.allowance_s
    return context.started_at + allowance_s - min(0.004, 0.001 + allowance_s / 100, allowance_s / 10)


def _limit_to(clock: RunClock, call: Call) -> float:
    """Lowers the call's remaining time to what its run has left, and returns that."""
    context, at = call.context, clock.less_pauses(call.context.started_at)
    if clock.pauses is not None:
        call.trace.paused_s, stated_s = context.started_at - at, budget_headers.time_left_s(call, clock.pauses)
        context.remaining_s = context.budget_s if stated_s is None else min(stated_s, context.budget_s)
    left_s = clock.deadline_at - clock.margin_s - at
    context.remaining_s = min(context.remaining_s, left_s)
    return left_s


def _set_allowance(call: Call, time: StageTime, lag_s: float, *, knows_remaining: bool, generates: bool) -> None:
    context = call.context
    if not knows_remaining:
        context.remaining_s -= time.before_ms / 1000
    if not knows_remaining and time.unlinked_ms is not None:
        context.allowance_s = time.unlinked_ms / 1000
        return
    planned_ms = allowance_ms = time.allowance_ms(context.remaining_s * 1000, generates)
    if lag_s and not context.observed:
        allowance_ms = _allowance_with_lag_ms(time, context.remaining_s, lag_s, generates=generates)
    context.allowance_s = allowance_ms / 1000
    if generates and time.may_wait:
        context.uncut_allowance_s = _allowance_with_lag_ms(time, context.remaining_s, lag_s, generates=False) / 1000
    if abs(change_ms := allowance_ms - planned_ms) >= 1:
        reason = f"{change_ms:+.0f} ms, since the gateway's timers are {lag_s * 1000:.0f} ms late"
        call.trace.decide("lag_allowed", reason)


def _keep_to_callers_timeout(context: Context) -> None:
    """A gRPC timeout is the call's and not its run's, so it shortens only this allowance."""
    timeout_s = context.caller_leaves_at - context.started_at
    context.allowance_s = min(
        context.allowance_s, timeout_s - min(_CALLER_MARGIN_SHARE * timeout_s, _MAX_CALLER_MARGIN_S)
    )


def _note_budget(call: Call, time: StageTime) -> None:
    if time.budget_ms is not None:
        call.trace.usable_s = (
            time.usable_ms(call.context.remaining_s * 1000, call.context.allowance_s * 1000) or 0
        ) / 1000
        call.trace.stage_budget_s = time.budget_ms / 1000 if time.borrows else None


def _allowance_with_lag_ms(time: StageTime, remaining_s: float, lag_s: float, *, generates: bool) -> float:
    """The allowance after reserving `lag_s` for this call and each later one, since each may end that late."""
    late_calls = time.later_calls + (time.optional or not time.is_last)  # a last stage is better late than lost
    left_ms = (remaining_s - min(lag_s * late_calls, _MAX_FOR_LAG * max(remaining_s, 0))) * 1000
    allowance_ms = time.allowance_ms(left_ms, generates)
    # The lag is not the upstream's time, so a stage may have it on top, out of what no later stage needs.
    return max(allowance_ms, min(allowance_ms + lag_s * 1000, left_ms - time.need_ms))


def _explain_old_id(call: Call, clock: RunClock, left_s: float, correlated_by: bytes | None) -> None:
    """Adds advice for an application whose id names a conversation, which would otherwise see only timeouts."""
    if not (age_s := call.context.started_at - clock.started_at):
        return
    own = "X-Budget-Id" if h.first(call.request.headers, h.BUDGET_ID) else "baggage member budget.id"
    name = correlated_by.decode() if correlated_by else own
    call.trace.advice = advice = partial(_advice, name, age_s, clock.started_unix)
    if left_s < MIN_USEFUL_S:
        call.trace.decide("id_expired", advice())


def _advice(name: str, age_s: float, started_unix: float) -> str:
    return (
        f"Its {name} was first seen {age_s:.1f} s ago, at {datetime.fromtimestamp(started_unix, UTC):%H:%M:%S} UTC, "
        "and all calls with that value share one budget. "
        f"If this call belongs to a new request, give each request a new {name}."
    )
