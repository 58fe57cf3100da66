"""Starts a run in front of the application. Its callers are outsiders, who may ask for less but never for more."""

import secrets

from gateway.core.call import Call, Service
from gateway.core.http import baggage
from gateway.core.http import headers as h
from gateway.core.priority import Priority
from gateway.core.reply import Reply
from gateway.layers.admission.cpu_shedding import CpuShedder
from gateway.layers.deadline import budget_headers
from gateway.layers.deadline.budget import deadline_of
from gateway.runs.table import Runs

# The application is told an earlier deadline, or its last cut answer would race the 504.
_MARGIN_SHARE, _MOST_MARGIN_S = 0.02, 0.05
_OURS = (h.BUDGET_ID, h.REMAINING, h.AGE, h.ENTRY)


def entry(
    inner: Service, runs: Runs, correlate: bytes | None, shedder: CpuShedder, *, until_first_token: bool
) -> Service:
    async def start_run(call: Call, margin_s: float) -> h.Headers:
        """An application may pass on nothing but the `correlate` header, so that too must name this run alone."""
        trace, named = call.trace, budget_headers.correlated_id(call.headers, correlate)
        if named and await runs.enter_as(named, trace, margin_s):
            return call.headers
        if named and correlate == h.TRACEPARENT and not trace.observed:
            await runs.enter_as(trace_id := secrets.token_hex(16), trace, margin_s)
            rest = (h.first(call.headers, correlate) or b"")[35:55]  # the parent's id and the flags
            return h.replaced(h.without(call.headers, (b"tracestate",)), correlate, b"00-" + trace_id.encode() + rest)
        runs.enter(trace, margin_s)
        if correlate is None or correlate == h.TRACEPARENT or (named and trace.observed):
            return call.headers
        return h.replaced(call.headers, correlate, trace.budget_id.encode())

    async def entered(call: Call) -> Reply:
        trace, stated_s, priority = call.trace, budget_headers.time_left_s(call), budget_headers.priority(call.headers)
        trace.until_first_token, trace.linked = until_first_token, True
        trace.allowance_s = trace.remaining_s = trace.budget_s if stated_s is None else min(stated_s, trace.budget_s)
        margin_s = min(_MARGIN_SHARE * trace.allowance_s, _MOST_MARGIN_S)
        headers = h.without(await start_run(call, margin_s), _OURS)
        trace.asked_priority = budget_headers.named_priority(call.headers)
        shedder.consider(call, knows_remaining=True, is_under_way=False)
        headers += [(h.BUDGET_ID, trace.budget_id.encode()), (h.ENTRY, trace.pipeline.encode())]
        told_at = trace.started_unix + trace.allowance_s - margin_s
        members = {baggage.ID: trace.budget_id, baggage.DEADLINE: str(int(told_at * 1000))}
        if priority is not Priority.HIGH:
            members[baggage.PRIORITY] = priority.word
        deadline_at = deadline_of(trace)
        early_s = max(deadline_at - (trace.started_at + trace.allowance_s - margin_s), 0)
        headers = baggage.with_own(headers, members)
        pauses = runs.pauses_of(trace) if until_first_token else None
        return await inner(call._replace(headers=headers, deadline_at=deadline_at, told_early_s=early_s, pauses=pauses))

    return entered
