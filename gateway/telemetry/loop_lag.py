"""Measures how late timers fire. Every deadline is a timer, so that is how late deadlines are."""

import asyncio
import time
from collections.abc import Callable

from gateway.core import now
from gateway.forecast.loop_lag import TICK_S, LoopLag
from gateway.telemetry.series import Buckets

_IDLE_TURN_S = 0.001  # of CPU; chosen: far more than an empty turn of the loop takes
_MAX_MISSED_TICKS = 600  # chosen: bounds the work of recording one stall


async def watch_loop_lag(
    histogram: Buckets, loop_lag: LoopLag, cpu_time: Callable[[], float] = time.thread_time
) -> None:
    """Measure the event loop's lag until cancelled."""
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_watch_for_idle(loop_lag, cpu_time))
        await _watch_timer(histogram, loop_lag)


async def _watch_for_idle(loop_lag: LoopLag, cpu_time: Callable[[], float]) -> None:
    """Report each nearly idle turn of the loop, which shows that it has caught up, whatever its share of a core."""
    while True:
        used_s = cpu_time()
        await asyncio.sleep(0)
        if cpu_time() - used_s < _IDLE_TURN_S:
            loop_lag.saw_idle()
            await asyncio.sleep(TICK_S)


async def _watch_timer(histogram: Buckets, loop_lag: LoopLag) -> None:
    while True:
        due_at = now() + TICK_S
        await asyncio.sleep(TICK_S)
        lag_s = max(now() - due_at, 0)
        loop_lag.saw_tick(now(), lag_s)
        histogram.observe(lag_s)
        # The timers that a long stall swallowed count too, or ten stalled seconds would be one sample.
        for swallowed in range(1, min(int(lag_s / TICK_S), _MAX_MISSED_TICKS) + 1):
            histogram.observe(max(lag_s - swallowed * TICK_S, 0))
