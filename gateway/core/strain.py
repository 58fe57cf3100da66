"""How far the gateway itself is behind, and which calls to refuse so that it catches up."""

import math

TICK_S = 0.025

_LEAST_LIMIT_S, _MOST_LIMIT_S, _LIMIT_SHARE = 0.02, 0.25, 1 / 8  # a call waits for several turns of the loop
_PATIENCE = 0.5  # seconds of lag before anything is refused
_MOST_FOR_A_TICK_S = 0.25  # one long stall is no overload
_LEAST_OWN_SHARE = 0.25  # of a core. Below it the lag comes from other programs, and refusing calls would not help.
_MOST_REFUSED = 0.95
_MEMORY_S = 1.0


class Strain:
    def __init__(self) -> None:
        self.pressure = -_PATIENCE  # it rises by 1 in a second of lag, and falls half as fast
        self._limit_s = _MOST_LIMIT_S
        self._ticked_at = math.inf
        self._peak_s = 0.0

    def protect(self, shortest_budget_s: float) -> None:
        self._limit_s = min(max(_LIMIT_SHARE * shortest_budget_s, _LEAST_LIMIT_S), _MOST_LIMIT_S)

    def saw_tick(self, now: float, lag_s: float, cpu_s: float) -> None:
        """Of a timer that is set every TICK_S. `cpu_s` is what the gateway used while it ran."""
        self._peak_s, self._ticked_at = max(self.lag_s(now), lag_s), now
        is_overloaded = lag_s > self._limit_s and cpu_s >= _LEAST_OWN_SHARE * (TICK_S + lag_s)
        change = min(TICK_S + lag_s, _MOST_FOR_A_TICK_S) * (1 if is_overloaded else -0.5)
        self.pressure = min(max(self.pressure + change, -_PATIENCE), 2)

    def lag_s(self, now: float) -> float:
        """The worst of late, with a tick that is overdue: after a stall, a call's timer may fire before it."""
        since_s = max(now - self._ticked_at, 0)
        return max(self._peak_s * math.exp(-since_s / _MEMORY_S), since_s - TICK_S)

    def share_to_refuse(self, *, is_low: bool, is_high: bool, is_under_way: bool) -> float:
        """New runs of low priority go first, and the runs that have been worked on last."""
        share = self.pressure - 1 if is_under_way else self.pressure * (1 + is_low) - 0.5 * is_high
        return min(max(share, 0), _MOST_REFUSED)
