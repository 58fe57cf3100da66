"""How many batches a server works on at once. One more would only wait there, where no call can join it."""

import math

_QUEUEING = 1.6  # times the latency of a batch that did not wait
_STRAGGLING = 3.0  # no sample counts for more, so that one straggler is not taken for a queue
_WEIGHT = 0.2
_GROWTH = 0.25  # of a batch, for each round of answers that did not wait


class Depth:
    def __init__(self) -> None:
        self.batches = math.inf
        self._latency_s: dict[int, float] = {}  # by size, in doubling steps
        self._best_s: dict[int, float] = {}
        self._slowdown = 1.0

    def saw_answer(self, size: int, took_s: float, ahead: int) -> None:
        """`ahead`: the batches that were under way when this one was sent."""
        step = size.bit_length()
        latency_s = self._latency_s[step] = _toward(self._latency_s.get(step, took_s), took_s)
        best_s = self._best_s.get(step, took_s)
        self._best_s[step] = min(best_s, latency_s) if ahead else _toward(best_s, took_s)
        if not ahead:  # the server may have become slower, and a larger batch is no quicker than this one
            self._best_s |= {each: max(s, self._best_s[step]) for each, s in self._best_s.items() if each > step}
        self._saw(self._slowdown_of(size, took_s) if ahead else 1, ahead)

    def saw_timeout(self, ahead: int) -> None:
        self._saw(_STRAGGLING, ahead)

    def is_long(self, size: int, took_s: float) -> bool:
        return self._slowdown_of(size, took_s) > _QUEUEING

    def _slowdown_of(self, size: int, took_s: float) -> float:
        """Against the quickest batch that was no smaller, since those of one size may all have waited."""
        no_smaller = [s for step, s in self._best_s.items() if step >= size.bit_length()]
        return took_s / max(min(no_smaller, default=max(self._best_s.values(), default=0)), 1e-6)

    def _saw(self, slowdown: float, ahead: int) -> None:
        self._slowdown = _toward(self._slowdown, min(slowdown, _STRAGGLING))
        if min(slowdown, self._slowdown) > _QUEUEING:
            self.batches = max(min(self.batches, (ahead + 1) / self._slowdown), 1)
        elif slowdown <= _QUEUEING and self.batches < 2 * (ahead + 1):
            self.batches += _GROWTH / self.batches


def _toward(average: float, sample: float) -> float:
    return average + _WEIGHT * (sample - average)
