"""One stage's view of one gate: how long its calls hold a slot, and whether one more would be served."""

import math

from gateway.core import Priority
from gateway.forecast.latency import LatencyEstimate
from gateway.layers.admission.limiter import ConcurrencyLimiter
from gateway.layers.admission.queue import Rank
from gateway.plan.compile import StageBudget

_TARGET_SHARE = 0.1  # of the budget: a wait that does no harm
_SHORTEST_INTERVAL_S = 0.1
_SHORTEST_MEMORY_S = 1.0


class QueueForecast:
    def __init__(self, limiter: ConcurrencyLimiter, stage: StageBudget) -> None:
        self.limiter, self._stage = limiter, stage
        self.holds, self._work_s = LatencyEstimate(), 0.0
        self._patience_s: float | None = None  # for how long its calls can usually wait
        self._called_at = -math.inf
        self._pressed_until = dict.fromkeys(Priority, -math.inf)

    def saw_call(self, now: float, patience_s: float) -> None:
        self._called_at = now
        self._patience_s = 0.9 * (self._patience_s or self._stage.budget_s) + 0.1 * max(patience_s, 0)

    def work_s(self, now: float) -> float:
        """The last that was known, since a spike often comes after a quiet spell."""
        self._work_s = self.holds.typical_s(now) or self._work_s
        return self._work_s

    def longest_hold_s(self, now: float) -> float | None:
        """As far beyond the 95th percentile as that is beyond the median: the 99.95th, if they are log-normal."""
        slow_s = self.holds.slow_s()
        return None if slow_s is None else slow_s * max(slow_s / (self.work_s(now) or math.inf), 1)

    def burst_s(self, now: float, patience_s: float) -> float:
        """A longer wait means an overload: CoDel's target and interval, or half of what the call can bear."""
        return min(_TARGET_SHARE * self._stage.budget_s + max(_SHORTEST_INTERVAL_S, self.work_s(now)), patience_s / 2)

    def saw_turned_away(self, priority: Priority, now: float) -> None:
        self._pressed_until[priority] = now + max(_SHORTEST_MEMORY_S, 2 * self.work_s(now))

    def is_pressed(self, now: float) -> bool:
        return now < max(self._pressed_until.values())

    def would_take(self, rank: Rank, now: float) -> bool:
        """An upstream that calls no longer reach, as behind an open breaker, only seems to have room."""
        return now - self._called_at < max(_SHORTEST_MEMORY_S, self._stage.budget_s) and not self.is_crowded(rank, now)

    def is_crowded(self, rank: Rank, now: float) -> bool:
        """A burst may fill the queue. In an overload it should hold only enough to keep the slots busy."""
        wait_s, patience_s = self.limiter.wait_s(rank), self._patience_s or self._stage.budget_s
        if now >= self._pressed_until[rank.priority]:
            return wait_s > patience_s
        enough_s = max(
            _TARGET_SHARE * self._stage.budget_s, 1.5 * self.work_s(now) / self.limiter.size_for(rank.priority)
        )
        return wait_s > min(enough_s, patience_s / 2)
