"""Paces new runs to what a later stage can serve.

That stage's queue shows the runs that were admitted a while ago, so by itself it would swing from flooded to idle.
A token bucket admits a share of the stage's measured capacity, which falls while its queue loses calls, and else rises.
"""

import math
from collections import Counter

from gateway.core.tenant import NOBODY, Tenant
from gateway.layers.admission.fair_bucket import FairBuckets

# Tuned on test_overload.py:
_MIN_PERIOD_S, _MAX_PERIOD_S, _MIN_CALLS = 1.0, 10.0, 30  # between two changes of the rate
_MAX_LOST_SHARE = 0.04
_MIN_SHARE, _MAX_SHARE, _STEP, _BACKOFF = 0.1, 1.05, 0.02, 0.85
_CAPACITY_DECAY, _CALLS_DECAY = 0.5, 0.9  # what is kept of the past, each period and each second
_DEEPER_IF_BEHIND = 1  # tuned on test_tenants.py
_OVERLOAD_OVER = 0.8  # pacing ends once the offered load is under this share of the rate


class CallsPerRun:
    """A run may need a stage once, many times, or not at all: it may stop early, or find its answer in the cache."""

    def __init__(self, run_s: float) -> None:
        self._run_s = run_s
        self._runs: dict[int, int] = {}  # by the second in which they began, until they must have ended
        self._calls: Counter[int] = Counter()
        self._ended_runs = self._ended_calls = 1.0

    def saw_run(self, now: float) -> None:
        self._runs[int(now)] = self._runs.get(int(now), 0) + 1
        while (second := next(iter(self._runs))) + 1 + self._run_s < now:
            self._ended_runs = _CALLS_DECAY * self._ended_runs + self._runs.pop(second)
            self._ended_calls = _CALLS_DECAY * self._ended_calls + self._calls.pop(second, 0)

    def saw_call(self, run_began_at: float) -> None:
        if int(run_began_at) in self._runs:
            self._calls[int(run_began_at)] += 1

    @property
    def mean(self) -> float:
        return self._ended_calls / self._ended_runs


class RunRate:
    def __init__(self, lead_s: float, run_s: float) -> None:
        """`lead_s` is the planned time from a run's start to the stage, and `run_s` the pipeline's budget."""
        self._lead_s, self._cost = lead_s, CallsPerRun(run_s)
        self._rate = math.inf  # of calls to the stage
        self._share = 1.0  # of the stage's capacity, since random arrivals overflow a short queue before it is all used
        self._step = _STEP
        self._lowered_at = -math.inf
        self._buckets, self._filled_at = FairBuckets(), 0.0
        self._past_served = self._past_busy_s = 0.0
        self._slots = 1
        self._begin_period(-math.inf, 0.0)

    def _begin_period(self, now: float, busy_s: float) -> None:
        self._began_at, self._busy_before_s = now, busy_s
        self._offered = self._served = self._ended = self._judged = self._lost = 0

    def saw_run(self) -> None:
        self._offered += 1

    def is_exceeded(self, now: float, tenant: Tenant = NOBODY, shortfall: float = 0) -> bool:
        """A tenant whose use is below the heaviest one's, by `shortfall` of that, has room for longer bursts."""
        if self._rate == math.inf or self._is_stale(now):
            return False
        depth = max(self._slots + 1, self._rate * self._lead_s / 4)  # the earlier stages spread a burst out
        self._buckets.fill(self._rate * (now - self._filled_at))
        self._filled_at = now
        return depth * (1 + _DEEPER_IF_BEHIND * shortfall) - self._buckets.lacking(tenant) < min(self._cost.mean, 1)

    def admit(self, now: float, tenant: Tenant = NOBODY, hold_s: float = 1) -> None:
        """`hold_s` is the tenant's usual time in a slot, since shares are of slot time and not of calls."""
        self._cost.saw_run(now)
        if self._rate == math.inf:
            self._buckets.clear()
        else:
            self._buckets.take(tenant, self._cost.mean, tenant.weight / hold_s)

    def saw(self, now: float, run_began_at: float | None, busy_s: float, slots: int, *, lost: bool) -> None:
        """A call that the stage has served or lost to its queue. `busy_s` is its slot time so far."""
        run_began_at = now - self._lead_s if run_began_at is None else run_began_at
        self._cost.saw_call(run_began_at)
        self._slots = slots
        if self._is_stale(now):
            self._rate, self._past_served, self._past_busy_s = math.inf, 0, 0
            self._begin_period(now, busy_s)
        self._served, self._ended = self._served + (not lost), self._ended + 1
        if run_began_at >= self._lowered_at:  # earlier runs are lost whatever the rate is now
            self._judged, self._lost = self._judged + 1, self._lost + lost
        period_s = now - self._began_at
        if period_s >= (_MIN_PERIOD_S if self._ended >= _MIN_CALLS else _MAX_PERIOD_S):
            self._past_served = _CAPACITY_DECAY * self._past_served + max(self._served, 1)
            period_busy_s = max(busy_s - self._busy_before_s, 0.01 * slots * period_s)  # never 0, as it is a divisor
            self._past_busy_s = _CAPACITY_DECAY * self._past_busy_s + period_busy_s
            capacity = slots * self._past_served / self._past_busy_s
            is_over = self._offered * self._cost.mean / period_s < _OVERLOAD_OVER * min(self._rate, capacity)
            self._rate = math.inf if is_over else self._next_rate(now, capacity)
            self._begin_period(now, busy_s)

    def _is_stale(self, now: float) -> bool:
        return now - self._began_at > 2 * _MAX_PERIOD_S

    def _next_rate(self, now: float, capacity: float) -> float:
        is_losing = self._lost > max(_MAX_LOST_SHARE * self._judged, 1)
        if self._rate == math.inf:
            if not is_losing:
                return math.inf
            self._share, self._step, self._lowered_at = 1.0, _STEP, now
        elif is_losing:
            self._share = max(self._share * max(1 - self._lost / self._judged, _BACKOFF), _MIN_SHARE)
            self._step, self._lowered_at = _STEP, now
        elif self._judged:
            self._share, self._step = min(self._share + self._step, _MAX_SHARE), self._step + _STEP / 10
        return capacity * self._share
