"""Measures how late timers fire. Every deadline is a timer, so that is how late deadlines are."""

import asyncio
import time
from collections.abc import Callable

from prometheus_client import Histogram

from gateway.core.clock import now
from gateway.core.strain import TICK_S, Strain


async def watch_loop_lag(
    histogram: Histogram, strain: Strain, cpu_time: Callable[[], float] = time.process_time
) -> None:
    """Until it is cancelled."""
    while True:
        due_at, used_s = now() + TICK_S, cpu_time()
        await asyncio.sleep(TICK_S)
        lag_s = max(now() - due_at, 0)
        strain.saw_tick(now(), lag_s, cpu_time() - used_s)
        histogram.observe(lag_s)
        # The timers that a long stall swallowed count too, or ten stalled seconds would be one sample.
        for swallowed in range(1, min(int(lag_s / TICK_S), 600) + 1):
            histogram.observe(max(lag_s - swallowed * TICK_S, 0))
