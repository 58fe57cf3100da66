"""Keeps retries a small share of an upstream's calls, so that they cannot feed an overload."""

from collections import defaultdict

_SHARE, _SPAN_S = 0.2, 10  # as in Finagle's RetryBudget and tower's TpsBudget
_RESERVE = 10  # chosen: for thin traffic. Their reserve of 100 would let every call be retried at 5 a second.


class RetryBudget:
    def __init__(self) -> None:
        self._balances: defaultdict[int, float] = defaultdict(float)  # retries earned less those spent, by second

    def saw_call(self, now: float) -> None:
        self._expire(now)
        self._balances[int(now)] += _SHARE

    def spend(self, now: float) -> bool:
        self._expire(now)
        if round(_RESERVE + sum(self._balances.values()), 6) < 1:  # rounded, since a sum of fifths is inexact
            return False
        self._balances[int(now)] -= 1
        return True

    def _expire(self, now: float) -> None:
        while (oldest := next(iter(self._balances), now)) <= now - _SPAN_S:
            del self._balances[int(oldest)]
