import asyncio

from pytest import approx

from gateway.forecast.loop_lag import LoopLag
from gateway.telemetry import loop_lag
from tests.support.rig import Rig, five_stages
from tests.support.virtual_time import pause


async def test_a_stall_counts_for_every_timer_that_it_delays(monkeypatch):
    rig, clock, stalled_s = Rig(five_stages(), None), loop_lag.now, 0
    monkeypatch.setattr(loop_lag, "now", lambda: clock() + stalled_s)
    watching = asyncio.create_task(loop_lag.watch_loop_lag(rig.recorder.metrics.loop_lag, LoopLag()))
    await pause(240)
    assert (rig.metric("event_loop_lag_seconds_count"), rig.metric("event_loop_lag_seconds_sum")) == (9, approx(0))
    stalled_s = 0.06
    await pause(100)
    watching.cancel()
    assert rig.metric("event_loop_lag_seconds_sum") == approx(0.06 + 0.035 + 0.01)
