"""Refuses some calls while the gateway's own CPU is saturated, so that the rest keep their deadlines."""

from gateway.core import PRIORITIES, Call, Priority, now
from gateway.core.failures import Shed
from gateway.layers.site import Site

_LAG_SHARE = 1 / 4  # of a call's time. Chosen: a call waits for about four turns of the loop.


class CpuShedder:
    """Sheds by loop lag. The budget and entry layers call it, since a layer of its own would cost every call."""

    def __init__(self, site: Site) -> None:
        self._planned, self._calls = PRIORITIES[site.stage.planned.priority], site.pipeline.longest_chain
        self._loop_lag, self._rng = site.shared.dependencies.loop_lag, site.shared.dependencies.rng

    def consider(self, call: Call, asked: Priority | None, *, knows_remaining: bool, is_under_way: bool) -> None:
        """Raises Shed, but only if the lag puts this call's own budget at risk."""
        context, priority = call.context, max(self._planned, asked or self._planned)
        is_low, is_high = priority is Priority.LOW, priority is Priority.HIGH
        bearable_s = _LAG_SHARE * (context.budget_s / self._calls if knows_remaining else context.allowance_s)
        share = self._loop_lag.share_to_refuse(bearable_s, is_low=is_low, is_high=is_high, is_under_way=is_under_way)
        if share and not context.observed and self._rng.random() < share:
            lag_ms = self._loop_lag.lag_s(now()) * 1000
            cause = f"The gateway itself is short of CPU: its timers are up to {lag_ms:.0f} ms late."
            call.trace.decide("saturated", cause)
            raise Shed("gateway_saturated", cause, 1)
