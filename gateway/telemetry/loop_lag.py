"""Measures how late timers fire. Every deadline is a timer, so that is how late deadlines are."""

import asyncio

from prometheus_client import Histogram

from gateway.core.clock import now

_EVERY_S = 0.1


async def watch_loop_lag(histogram: Histogram) -> None:
    """Until it is cancelled."""
    while True:
        due_at = now() + _EVERY_S
        await asyncio.sleep(_EVERY_S)
        lag_s = max(now() - due_at, 0)
        histogram.observe(lag_s)
        # The timers that a long stall swallowed count too, or ten stalled seconds would be one sample.
        for swallowed in range(1, min(int(lag_s / _EVERY_S), 600) + 1):
            histogram.observe(max(lag_s - swallowed * _EVERY_S, 0))
