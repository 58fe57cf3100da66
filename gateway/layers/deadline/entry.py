"""Starts a run in front of the application. Its callers are outsiders, who may ask for less but never for more."""

import secrets

from gateway.core import Call, Priority, Reply, Service
from gateway.core.http import baggage
from gateway.core.http import headers as h
from gateway.layers.admission.cpu_shedding import CpuShedder
from gateway.layers.deadline import budget_headers
from gateway.layers.deadline.budget import deadline_of
from gateway.layers.site import Site

# The application is told an earlier deadline, or its last cut answer would race the 504. Both are chosen.
_MARGIN_SHARE, _MAX_MARGIN_S = 0.02, 0.05
_OURS = (h.BUDGET_ID, h.REMAINING, h.AGE, h.ENTRY)


def entry(site: Site) -> Service:
    inner, runs, correlate = site.inner(), site.shared.runs[site.stage.pipeline], site.pipeline.correlate
    if site.stage.time is not None:
        return inner
    shedder, until_first_token = CpuShedder(site), site.stage.timeouts.until_first_token

    async def start_run(call: Call, margin_s: float) -> h.Headers:
        """Starts the run, and makes the `correlate` header name it alone: the application may pass on no other."""
        context, headers = call.context, call.request.headers
        named = budget_headers.correlated_id(headers, correlate)
        if named and await runs.enter_as(named, call.trace, margin_s):
            return headers
        if named and correlate == h.TRACEPARENT and not context.observed:
            await runs.enter_as(trace_id := secrets.token_hex(16), call.trace, margin_s)
            rest = (h.first(headers, correlate) or b"")[35:55]  # the parent's id and the flags
            return h.replaced(h.without(headers, (b"tracestate",)), correlate, b"00-" + trace_id.encode() + rest)
        runs.enter(call.trace, margin_s)
        if correlate is None or correlate == h.TRACEPARENT or (named and context.observed):
            return headers
        return h.replaced(headers, correlate, context.budget_id.encode())

    def session(call: Call) -> Call:
        """A session has many turns, each of which may be a run, so it starts none."""
        context, headers = call.context, baggage.with_own(h.without(call.request.headers, _OURS), {})
        context.budget_id = runs.ids.make_up(context.started_unix, context.remaining_s)
        context.deadline_at = deadline_of(context)
        return call.with_request(call.request.with_headers([pair for pair in headers if pair != (h.BAGGAGE, b"")]))

    async def entered(call: Call) -> Reply:
        context, request = call.context, call.request
        stated_s, priority = budget_headers.time_left_s(call), budget_headers.priority(request.headers)
        context.remaining_s = context.budget_s if stated_s is None else min(stated_s, context.budget_s)
        context.allowance_s = context.remaining_s
        if context.is_session:
            return await inner(session(call))
        context.until_first_token, call.trace.linked = until_first_token, True
        margin_s = min(_MARGIN_SHARE * context.allowance_s, _MAX_MARGIN_S)
        headers = h.without(await start_run(call, margin_s), _OURS)
        call.trace.asked_priority = asked = budget_headers.named_priority(request.headers)
        shedder.consider(call, asked, knows_remaining=True, is_under_way=False)
        headers += [(h.BUDGET_ID, context.budget_id.encode()), (h.ENTRY, context.pipeline.encode())]
        told_s = context.allowance_s - margin_s
        members = {baggage.ID: context.budget_id, baggage.DEADLINE: str(int((context.started_unix + told_s) * 1000))}
        if priority is not Priority.HIGH:
            members[baggage.PRIORITY] = priority.word
        context.deadline_at = deadline_of(context)
        context.told_early_s = max(context.deadline_at - (context.started_at + told_s), 0)
        if until_first_token and (pauses := runs.pauses_of(call.trace)) is not None:
            context.paused_between = pauses.between
        return await inner(call.with_request(request.with_headers(baggage.with_own(headers, members))))

    return entered
