"""Tries a failed call again, but only while that is safe, can still finish and adds little load."""

import asyncio
import contextlib
import math
from email.utils import parsedate_to_datetime
from http import HTTPStatus

from gateway.core import MIN_USEFUL_S, Branch, Call, Classification, Outcome, Reply, Service, now, unix_time
from gateway.core.call import settled, unwrap
from gateway.core.failures import Failure, Fault, Stalled
from gateway.core.http import headers as h
from gateway.core.registry import Owner
from gateway.layers.resilience.retry_budget import RetryBudget
from gateway.layers.site import Site

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.025, 0.25  # Envoy's back-off
_PAUSE_SHARE = 0.1  # of the allowance, at most. Chosen: a short stage cannot spare Envoy's pauses.


def retry(site: Site) -> Service:
    inner, forecasts, rng, replica_set = site.inner(), site.forecasts, site.shared.dependencies.rng, site.replica_set
    if (planned := site.stage.planned.retry) is None:
        return inner
    owner = Owner(upstream=replica_set.name)
    budget = site.shared.registry.get("retry_budget", owner, RetryBudget, replica_set.members)

    def refusal(call: Call, pause_s: float) -> str | None:
        if call.context.deadline_at - now() - pause_s < max(forecasts.of(call.request).need_s(call) or 0, MIN_USEFUL_S):
            return f"after a pause of {pause_s * 1000:.0f} ms it could not finish"
        return None if budget.spend(now()) else "the retry budget is spent"

    async def retried(call: Call) -> Reply:
        if not call.request.repeatable:
            return await inner(call)
        budget.saw_call(now())
        result = await settled(inner, call)
        for retries in range(planned.attempts - 1):
            if not _is_transient(result):
                break
            longest_s = min(_FIRST_PAUSE_S * 2**retries, _LONGEST_PAUSE_S, _PAUSE_SHARE * call.context.allowance_s)
            pause_s = max(rng.uniform(0, longest_s), _retry_after_s(result))
            if why := refusal(call, pause_s):
                call.trace.decide("no_retry", why)
                break
            cause = result.cause if isinstance(result, Failure) else f"The upstream answered {result.status_name}."
            call.trace.decide("retry", f"{cause} Pausing {pause_s * 1000:.0f} ms.")
            call.branch.restarted()
            await asyncio.sleep(pause_s)
            result = await settled(inner, call.with_branch(Branch(call.branch, "retry")))
        return unwrap(result)

    return retried


def _is_transient(result: Reply | Failure) -> bool:
    if isinstance(result, Reply):
        return result.classification is Classification.OVERLOADED and result.stream is None
    is_error = result.outcome is Outcome.ERROR and result.status != HTTPStatus.NOT_IMPLEMENTED
    return result.fault is Fault.UPSTREAM and (is_error or isinstance(result, Stalled))


def _retry_after_s(result: Reply | Failure) -> float:
    """The wait that the upstream's `Retry-After` asks for, in seconds or as a date."""
    reply = result if isinstance(result, Reply) else result.answer
    if value := reply and h.first(reply.headers + reply.trailers, b"retry-after"):
        with contextlib.suppress(ValueError):
            return seconds if math.isfinite(seconds := float(value)) else 0.0
        with contextlib.suppress(ValueError, OverflowError):
            return parsedate_to_datetime(value.decode("latin-1")).timestamp() - unix_time()
    return 0.0
