"""When to send a second copy of a call, and how many such copies an upstream must bear."""

from gateway.forecast.window import Window
from gateway.plan.compile import StageBudget

_MIN_SAMPLES = 20  # the fewest that have a p95
_FIRST_CREDITS, _MAX_CREDITS = 5.0, 20.0  # chosen: thin traffic is protected at once, and a burst of hedges is small
_LOSING_STREAK = 50  # with 1% stragglers a fifth of hedges win, and 0.8 ** 50 makes a false streak negligible
_PROBING_SHARE, _PROBING_CREDITS = 0.01, 2  # chosen: enough to notice that hedges win again, at almost no load
_CLEAR_WIN = 0.75  # chosen: a copy that took more than this share of the first try's time won only by chance


class HedgePolicy:
    def __init__(self, stage: StageBudget, after_s: float | None, quantile: float, max_extra: float) -> None:
        self._stage = stage
        self._after_s, self._quantile, self._max_extra = after_s, quantile, max_extra
        self._first_tries = Window()
        self._credits = _FIRST_CREDITS
        self._losses = 0

    @property
    def has_stood_down(self) -> bool:
        return self._losses >= _LOSING_STREAK

    @property
    def delay_s(self) -> float:
        if self._after_s is not None:
            return self._after_s
        if len(self._first_tries) >= _MIN_SAMPLES:
            return self._first_tries.quantile(self._quantile)
        return self._stage.reserve_s / 2

    def begin(self, left_s: float) -> float | None:
        """How long this call waits before its hedge; None if one could not help in the time left."""
        if self.has_stood_down:
            self._credits = min(self._credits + min(_PROBING_SHARE, self._max_extra), _PROBING_CREDITS)
        else:
            self._credits = min(self._credits + self._max_extra, _MAX_CREDITS)
        if len(self._first_tries) < _MIN_SAMPLES:
            return self.delay_s if self.delay_s < left_s else None
        median_s = self._first_tries.quantile(0.5)
        # Sooner than planned if it must be, but not while most first tries are still under way.
        last_useful_s = left_s - median_s
        return min(self.delay_s, last_useful_s) if last_useful_s >= min(self.delay_s, median_s) else None

    def spend(self, *, is_early: bool) -> bool:
        """Take a credit if there is one. Early hedges are frequent, so they leave half the credits to the rest."""
        if self._credits < (_MAX_CREDITS / 2 if is_early else 1):
            return False
        self._credits -= 1
        return True

    def saw_first_try(self, now: float, took_s: float) -> None:
        """Record a first try, even a cancelled one: those are the slowest, and the quantile would keep falling."""
        self._first_tries.add(now, took_s)

    def saw_race(self, delay_s: float, hedge_took_s: float | None) -> None:
        """`hedge_took_s` is None if the hedge lost."""
        won = hedge_took_s is not None and hedge_took_s <= _CLEAR_WIN * (delay_s + hedge_took_s)
        if won and self.has_stood_down:
            self._credits = _FIRST_CREDITS
        self._losses = 0 if won else self._losses + 1
