"""Refuses some calls while the gateway's own CPU is saturated, so that the rest keep their deadlines."""

from random import Random
from typing import NamedTuple

from gateway.core.call import Call
from gateway.core.clock import now
from gateway.core.failures import Shed
from gateway.core.priority import Priority

_LAG_SHARE = 1 / 4  # a call waits for several turns of the loop


class CpuShedder(NamedTuple):
    """Not a layer of its own, which every call would pay for."""

    planned: Priority
    calls: int  # one after another, in a whole run
    rng: Random

    def consider(self, call: Call, *, knows_remaining: bool, is_under_way: bool) -> None:
        """Raises Shed, but only if the lag puts this call's own budget at risk."""
        loop_lag, trace = call.loop_lag, call.trace
        priority = max(self.planned, trace.asked_priority or self.planned)
        is_low, is_high = priority is Priority.LOW, priority is Priority.HIGH
        bearable_s = _LAG_SHARE * (trace.budget_s / self.calls if knows_remaining else trace.allowance_s)
        share = loop_lag.share_to_refuse(bearable_s, is_low=is_low, is_high=is_high, is_under_way=is_under_way)
        if share and not trace.observed and self.rng.random() < share:
            lag_ms = loop_lag.lag_s(now()) * 1000
            cause = f"The gateway itself is short of CPU: its timers are up to {lag_ms:.0f} ms late."
            trace.decide("saturated", cause)
            raise Shed("gateway_saturated", cause, 1)
