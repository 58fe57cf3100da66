"""Keeps a slot for work that a server goes on with after the gateway has hung up on it."""

import asyncio

from gateway.core import Call, Reply, Service, now
from gateway.core.failures import TimedOut
from gateway.forecast.latency import LatencyEstimate
from gateway.layers.site import Site

_LONGEST_FACTOR = 10  # chosen: a server that never answers must not keep its slots for ever


def count_orphaned_work(site: Site) -> Service:
    inner, protocol, forecast, live = site.inner(), site.protocol, site.forecast, site.budget
    if (limiter := site.limiter) is None:
        return inner
    overdue = 0  # timeouts in a row. They leave no sample, so each makes the next guess longer.

    async def counted(call: Call) -> Reply:
        nonlocal overdue
        if not protocol.finishes_abandoned(call.request):
            return await inner(call)
        sent_at = now()
        try:
            reply = await inner(call)
        except (TimedOut, asyncio.CancelledError) as error:
            if call.request.upload.complete and (not isinstance(error, TimedOut) or error.sent):
                left_s, is_overdue = _still_needs(forecast.of(forecast.wait_kind(call)), now() - sent_at, live.budget_s)
                overdue += is_overdue and isinstance(error, TimedOut)
                slot = limiter.keep_for_abandoned(call.context.priority, now())
                factor = min(1 + overdue / limiter.limit.value, _LONGEST_FACTOR) if is_overdue else 1
                asyncio.get_running_loop().call_later(left_s * factor, lambda: limiter.release(slot, now()))
            raise
        overdue = 0
        return reply

    return counted


def _still_needs(estimate: LatencyEstimate, elapsed_s: float, budget_s: float) -> tuple[float, bool]:
    """How long the work will go on, and whether it has already outlasted all that is known of such calls."""
    typical_s, slow_s = estimate.typical_s(now()), estimate.slow_s()
    for total_s in (typical_s, slow_s) if slow_s else (budget_s / 2,):
        if total_s is not None and elapsed_s <= total_s:
            return total_s - elapsed_s, False
    return min(typical_s or elapsed_s, elapsed_s), True
