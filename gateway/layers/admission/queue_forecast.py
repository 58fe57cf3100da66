"""One stage's forecast for one concurrency limiter: how long calls hold a slot, and whether one more is served."""

import math

from cachetools import LRUCache

from gateway.core import Priority
from gateway.core.tenant import Tenant
from gateway.forecast.latency import LatencyEstimate
from gateway.layers.admission.limiter import ConcurrencyLimiter
from gateway.layers.admission.queue import Rank
from gateway.plan.compile import StageBudget

_TARGET_SHARE = 0.1  # chosen: CoDel's target, as a share of the budget
_SHORTEST_INTERVAL_S = 0.1  # CoDel's interval, as in folly's Codel
_SHORTEST_MEMORY_S, _MEMORY_HOLDS = 1.0, 2  # tuned on test_overload.py: how long an overload outlasts a shed call
_BACKLOG_CALLS = 1.5  # tuned on test_overload.py: the queued calls that keep the slots busy
_STRETCH_IF_BEHIND = 10  # tuned on test_tenants.py
_MAX_TENANTS = 256  # memory bound
_PATIENCE_WEIGHT = 0.1  # chosen: one hurried caller must not make the queue look too long for all


class QueueForecast:
    def __init__(self, limiter: ConcurrencyLimiter, stage: StageBudget) -> None:
        self.limiter, self._stage = limiter, stage
        self.holds, self._work_s = LatencyEstimate(), 0.0
        self._patience_s = stage.budget_s  # an average of how long its calls can wait
        self._called_at = -math.inf
        self._overloaded_until: LRUCache[tuple[Priority, Tenant], float] = LRUCache(_MAX_TENANTS)

    def saw_call(self, now: float, patience_s: float) -> None:
        self._called_at = now
        self._patience_s += _PATIENCE_WEIGHT * (max(patience_s, 0) - self._patience_s)

    def work_s(self, now: float) -> float:
        """The median time in a slot. The last known value is kept, since a spike often follows a quiet spell."""
        self._work_s = self.holds.typical_s(now) or self._work_s
        return self._work_s

    def longest_hold_s(self, now: float) -> float | None:
        """The p95 time in a slot, times its ratio to the median: the p99.95, if times are log-normal."""
        slow_s = self.holds.slow_s()
        return None if slow_s is None else slow_s * max(slow_s / (self.work_s(now) or math.inf), 1)

    def burst_s(self, now: float, patience_s: float) -> float:
        """The longest wait that is not an overload: CoDel's target plus interval, or half the call's patience."""
        return min(_TARGET_SHARE * self._stage.budget_s + max(_SHORTEST_INTERVAL_S, self.work_s(now)), patience_s / 2)

    def saw_turned_away(self, rank: Rank, now: float) -> None:
        """It is an overload only for that tenant. Another's bursts may still fill the queue."""
        until = now + max(_SHORTEST_MEMORY_S, _MEMORY_HOLDS * self.work_s(now))
        self._overloaded_until[rank.priority, rank.tenant] = until

    def is_pressed(self, tenant: Tenant, now: float) -> bool:
        """Whether one of the tenant's calls has just been turned away."""
        until = self._overloaded_until
        return bool(until) and any(now < until.get((priority, tenant), -math.inf) for priority in Priority)

    def shortfall(self, rank: Rank, now: float) -> float:
        return self.limiter.queue.shares[rank.priority].shortfall(rank.tenant, now)

    def would_take(self, rank: Rank, now: float) -> bool:
        """Whether a call would be served. An upstream that gets no calls, as behind an open breaker, would not."""
        return now - self._called_at < max(_SHORTEST_MEMORY_S, self._stage.budget_s) and not self.is_crowded(rank, now)

    def is_crowded(self, rank: Rank, now: float) -> bool:
        """Whether the queue is too long. A burst may fill it, but in an overload it need only keep the slots busy."""
        longest_s = self._patience_s
        if now < self._overloaded_until.get((rank.priority, rank.tenant), -math.inf):
            backlog_s = _BACKLOG_CALLS * self.work_s(now) / self.limiter.size_for(rank.priority)
            # A tenant that has had too little keeps more waiting, or it would often have no call there at its turn.
            stretch = 1 + _STRETCH_IF_BEHIND * self.shortfall(rank, now)
            longest_s = min(longest_s, stretch * max(_TARGET_SHARE * self._stage.budget_s, backlog_s))
        return self.limiter.wait_s(rank, now) > longest_s
