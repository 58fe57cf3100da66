"""A backlog at a server that keeps growing, from when that is plain until it has drained."""

import math

# Answers that are slow, or of mixed length, must not pass for one: holding their calls back would only fail them.
_RISES_IN_A_ROW = 7
_RISES_FOR_A_TIMEOUT = 3
_RISE = 1.05


class Jam:
    def __init__(self) -> None:
        self.slowest_since_s = math.inf  # timings from inside a jam say nothing about the time after it
        self._began_at: float | None = None
        self._rises = 0
        self._last_s = math.inf

    @property
    def is_on(self) -> bool:
        return self._began_at is not None

    def saw_timeout(self, now: float) -> None:
        self._last_s = math.inf
        self._rose(now, _RISES_FOR_A_TIMEOUT)

    def saw_answer(self, now: float, took_s: float) -> None:
        if self._began_at is not None and now - took_s < self._began_at:
            return
        last_s, self._last_s = self._last_s, took_s
        self.slowest_since_s = max(self.slowest_since_s, took_s)
        if self.is_on and took_s >= last_s:  # while a backlog drains, each answer is quicker than the last
            self._began_at, self._rises, self.slowest_since_s = None, 0, took_s
        elif took_s > _RISE * last_s:
            self._rose(now, 1)
        else:
            self._rises = 0

    def _rose(self, now: float, rises: int) -> None:
        self._rises += rises
        if self._rises >= _RISES_IN_A_ROW and not self.is_on:
            self._began_at, self._last_s = now, math.inf
