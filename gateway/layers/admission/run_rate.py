"""Paces new runs to what a later stage can serve.

That stage's queue shows what the door let in a while ago, so by itself it would swing between flooded and idle.
"""

import math
from collections import Counter

_SHORTEST_PERIOD_S, _LONGEST_PERIOD_S = 1.0, 10.0
_FEWEST_CALLS = 30
_FEW_LOST, _TOO_MANY_LOST = 0.02, 0.04
_LEAST_SHARE, _FIRST_SHARE, _MOST_SHARE = 0.1, 0.9, 1.05
_STEP = 0.02
_KEPT = 0.5  # of what earlier periods showed
_FEWEST_RUNS = 100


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
            runs = self._runs.pop(second)
            kept = min(math.exp(-runs / _FEWEST_RUNS), 0.9)
            self._ended_runs = kept * self._ended_runs + runs
            self._ended_calls = kept * self._ended_calls + self._calls.pop(second, 0)

    def saw_call(self, run_began_at: float) -> None:
        if int(run_began_at) in self._runs:
            self._calls[int(run_began_at)] += 1

    @property
    def mean(self) -> float:
        return self._ended_calls / self._ended_runs


class RunRate:
    def __init__(self, lead_s: float, run_s: float) -> None:
        """`lead_s` is the planned time from the door to the stage, and `run_s` the pipeline's budget."""
        self._lead_s, self._cost = lead_s, CallsPerRun(run_s)
        self._rate = math.inf  # of calls to the stage
        self._share = 1.0  # of the stage's capacity, since random arrivals overflow a short queue before it is all used
        self._step = _STEP
        self._lowered_at = -math.inf
        self._tokens, self._filled_at = 0.0, 0.0
        self._past_served = self._past_busy_s = 0.0
        self._slots = 1
        self._begin_period(-math.inf, 0.0)

    def _begin_period(self, now: float, busy_s: float) -> None:
        self._began_at, self._busy_before_s = now, busy_s
        self._offered = self._served = self._ended = self._judged = self._lost = 0

    def saw_run(self) -> None:
        self._offered += 1

    def is_shut(self, now: float) -> bool:
        if self._rate == math.inf or self._is_stale(now):
            return False
        depth = max(self._slots + 1, self._rate * self._lead_s / 4)
        self._tokens, self._filled_at = min(self._tokens + self._rate * (now - self._filled_at), depth), now
        return self._tokens < min(self._cost.mean, 1)

    def let_in(self, now: float) -> None:
        self._cost.saw_run(now)
        self._tokens = 0 if self._rate == math.inf else self._tokens - self._cost.mean

    def saw(self, now: float, run_began_at: float | None, busy_s: float, slots: int, *, lost: bool) -> None:
        """A call that the stage has served or lost to its queue. `busy_s` is its slot time so far."""
        run_began_at = now - self._lead_s if run_began_at is None else run_began_at
        self._cost.saw_call(run_began_at)
        self._slots = slots
        if self._is_stale(now):
            self._rate, self._past_served, self._past_busy_s = math.inf, 0, 0
            self._begin_period(now, busy_s)
        self._served, self._ended = self._served + (not lost), self._ended + 1
        if run_began_at >= self._lowered_at:  # earlier runs are lost whatever the door has done since
            self._judged, self._lost = self._judged + 1, self._lost + lost
        period_s = now - self._began_at
        has_enough = self._ended >= _FEWEST_CALLS and self._served >= min(slots, 10) and period_s >= _SHORTEST_PERIOD_S
        if has_enough or period_s >= _LONGEST_PERIOD_S:
            self._past_served = _KEPT * self._past_served + max(self._served, 1)
            self._past_busy_s = _KEPT * self._past_busy_s + max(busy_s - self._busy_before_s, 0.01 * slots * period_s)
            capacity = slots * self._past_served / self._past_busy_s
            is_over = self._offered * self._cost.mean / period_s < 0.8 * min(self._rate, capacity)
            self._rate = math.inf if is_over else self._next_rate(now, capacity)
            self._begin_period(now, busy_s)

    def _is_stale(self, now: float) -> bool:
        return now - self._began_at > 2 * _LONGEST_PERIOD_S

    def _next_rate(self, now: float, capacity: float) -> float:
        is_losing = self._lost > max(_TOO_MANY_LOST * self._judged, 1)
        if self._rate == math.inf:
            if not is_losing:
                return math.inf
            self._share, self._step, self._lowered_at = _FIRST_SHARE, _STEP, now
        elif is_losing:
            self._share = max(self._share * max(1 - self._lost / self._judged, 0.85), _LEAST_SHARE)
            self._step, self._lowered_at = _STEP, now
        elif self._judged and self._lost <= _FEW_LOST * self._judged:
            self._share, self._step = min(self._share + self._step, _MOST_SHARE), self._step + _STEP / 10
        return capacity * self._share
