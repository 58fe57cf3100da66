"""Fixes a call's deadline, once, from what its run has left."""

import math
import re

from gateway.core import headers as h
from gateway.core.call import Call, Service
from gateway.core.failures import Rejected
from gateway.core.reply import Reply
from gateway.core.trace import Trace
from gateway.plan.schedule import StageTime
from gateway.store.runs import Runs

MAX_ID_BYTES = 200
_DECIMAL = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def budget(inner: Service, time: StageTime, runs: Runs, *, until_first_token: bool) -> Service:
    async def budgeted(call: Call) -> Reply:
        trace, stated_s, run_id = call.trace, _stated_s(call.headers), _run_id(call.headers)
        trace.until_first_token = until_first_token
        trace.remaining_s = runs.budget_s if stated_s is None else min(stated_s, runs.budget_s)
        if run_id:
            trace.budget_id, trace.linked = run_id, True
            trace.remaining_s = min(trace.remaining_s, runs.join(trace).deadline_at - trace.started_at)
        _allow(trace, time, knows_remaining=bool(run_id) or stated_s is not None)
        if not run_id:
            trace.budget_id = runs.make_up_id(trace)
            call = call._replace(headers=h.replaced(call.headers, h.BUDGET_ID, trace.budget_id.encode()))
        deadline_at = trace.started_at + trace.allowance_s - _time_to_answer_s(trace.allowance_s)
        return await inner(call._replace(deadline_at=deadline_at))

    return budgeted


def _time_to_answer_s(allowance_s: float) -> float:
    """Timers fire late, and the answer must have left by the allowance's end. A short stage can spare less."""
    return min(0.004, 0.001 + allowance_s / 100, allowance_s / 10)


def _allow(trace: Trace, time: StageTime, *, knows_remaining: bool) -> None:
    if not knows_remaining:
        trace.remaining_s -= time.before_ms / 1000
    if knows_remaining or time.budget_ms is None:
        trace.allowance_s = time.allowance_ms(trace.remaining_s * 1000) / 1000
    else:
        trace.allowance_s = time.budget_ms / 1000


def _stated_s(headers: h.Headers) -> float | None:
    """The smallest, if the header is repeated or a proxy has joined its values with commas."""
    values = [part.strip() for name, value in headers if name == h.REMAINING for part in value.split(b", ")]
    for value in values:
        if not (len(value) <= 64 and _DECIMAL.fullmatch(value) and math.isfinite(float(value))):
            cause = f"X-Remaining-Budget-Ms must be a finite number of milliseconds, not {h.as_text(value[:40])!r}."
            raise Rejected(400, "invalid_budget_header", cause)
    return max(min(map(float, values)), 0) / 1000 if values else None


def _run_id(headers: h.Headers) -> str:
    value = h.first(headers, h.BUDGET_ID) or b""
    if len(value) > MAX_ID_BYTES:
        raise Rejected(400, "invalid_budget_id", f"X-Budget-Id is longer than {MAX_ID_BYTES} bytes.")
    return h.as_text(value)
