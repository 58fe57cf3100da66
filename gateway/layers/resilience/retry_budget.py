"""Keeps retries a small share of an upstream's calls, so that they cannot feed an overload."""

from collections import deque
from dataclasses import dataclass

_SHARE = 0.2
_RESERVE = 10  # for thin traffic
_SPAN_S = 10  # a quiet hour must not fund a storm


@dataclass(slots=True)
class _Second:
    at: int
    calls: int = 0
    retries: int = 0


class RetryBudget:
    def __init__(self) -> None:
        self._seconds: deque[_Second] = deque(maxlen=_SPAN_S)

    def saw_call(self, now: float) -> None:
        self._current(now).calls += 1

    def spend(self, now: float) -> bool:
        current = self._current(now)
        recent = [second for second in self._seconds if second.at > now - _SPAN_S]
        if sum(second.retries - _SHARE * second.calls for second in recent) + 1 > _RESERVE:
            return False
        current.retries += 1
        return True

    def _current(self, now: float) -> _Second:
        if not self._seconds or self._seconds[-1].at != int(now):
            self._seconds.append(_Second(int(now)))
        return self._seconds[-1]
