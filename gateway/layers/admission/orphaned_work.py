"""Keeps a slot for work that a server goes on with after the gateway has hung up on it."""

import asyncio

from gateway.core import Call, Reply, Service, now
from gateway.core.failures import TimedOut
from gateway.layers.site import Site

_LONGEST_FACTOR = 10  # chosen: a server that never answers must not keep its slots for ever


def count_orphaned_work(site: Site) -> Service:
    inner, protocol, forecasts = site.inner(), site.protocol, site.forecasts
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
                forecast = forecasts.of(call.request)
                elapsed_s, typical_s = now() - sent_at, forecast.of(forecast.wait_kind(call)).typical_s(now())
                if typical_s is not None and elapsed_s <= typical_s:
                    left_s = typical_s - elapsed_s
                else:  # it has outlasted the usual call, so it is given as long again
                    overdue += isinstance(error, TimedOut)
                    left_s = (typical_s or elapsed_s) * min(1 + overdue / limiter.limit.value, _LONGEST_FACTOR)
                slot = limiter.keep_for_abandoned(call.context.priority, now(), call.context.tenant)
                asyncio.get_running_loop().call_later(left_s, lambda: limiter.release(slot, now()))
            raise
        overdue = 0
        return reply

    return counted
