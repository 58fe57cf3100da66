"""How far the gateway itself is behind, and which calls to refuse so that it catches up."""

import math
from collections import deque

TICK_S = 0.025

_LIMITS_S = tuple(0.02 * 2**step for step in range(10))  # of lag. Each has a pressure, for the calls that bear so much.
_PATIENCE = 0.5  # seconds of lag before anything is refused
_MOST_FOR_A_TICK_S = 0.25  # one long stall is no overload
_BUSY_TICKS = 2  # in a row with no idle moment. With one, the lag comes from pauses, and refusing calls would not help.
_MOST_REFUSED = 0.95
_MEMORY_S = 1.0
_NOTABLE_S, _USUAL_FOR_S = 0.015, 3.0


class LoopLag:
    def __init__(self) -> None:
        self.usual_lag_s = 0.0  # what the next timer may well be late by
        self.is_behind = False  # it gives up its optional work, and may have to refuse calls
        self._busy_ticks = 0
        self._pressures = dict.fromkeys(_LIMITS_S, -_PATIENCE)  # each rises by 1 in a second of lag, and falls by half
        self._lags: deque[tuple[float, float]] = deque()
        self._ticked_at = math.inf
        self._peak_s = 0.0

    def saw_idle(self) -> None:
        self._busy_ticks = 0

    def saw_tick(self, now: float, lag_s: float) -> None:
        """Of a timer that is set every TICK_S."""
        self._peak_s, self._ticked_at = max(self.lag_s(now), lag_s), now
        self._follow_usual_lag(now, lag_s)
        self._busy_ticks += 1
        step = min(TICK_S + lag_s, _MOST_FOR_A_TICK_S)
        for limit_s, pressure in self._pressures.items():
            change = step if self._busy_ticks >= _BUSY_TICKS and lag_s > limit_s else -step / 2
            self._pressures[limit_s] = min(max(pressure + change, -_PATIENCE), 2)
        self.is_behind = self._pressures[_LIMITS_S[0]] > -_PATIENCE / 2

    def _follow_usual_lag(self, now: float, lag_s: float) -> None:
        if lag_s >= _NOTABLE_S:
            self._lags.append((now, lag_s))
        while self._lags and self._lags[0][0] < now - _USUAL_FOR_S:
            self._lags.popleft()
        # The second worst, since one stall foretells no other.
        self.usual_lag_s = sorted(each_s for _, each_s in self._lags)[-2] if len(self._lags) > 1 else 0.0

    def lag_s(self, now: float) -> float:
        """The worst of late, with a tick that is overdue: after a stall, a call's timer may fire before it."""
        since_s = max(now - self._ticked_at, 0)
        return max(self._peak_s * math.exp(-since_s / _MEMORY_S), since_s - TICK_S)

    def share_to_refuse(self, bearable_lag_s: float, *, is_low: bool, is_high: bool, is_under_way: bool) -> float:
        """New runs of low priority go first, and the runs that have been worked on last."""
        pressure = self._pressures[max((each for each in _LIMITS_S if each <= bearable_lag_s), default=_LIMITS_S[0])]
        share = pressure - 1 if is_under_way else pressure * (1 + is_low) - 0.5 * is_high
        return min(max(share, 0), _MOST_REFUSED)
