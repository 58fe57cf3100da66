"""Recent timings. Sized by count as well as by age, so that thin traffic still has enough of them."""

import math
from collections import deque
from itertools import islice

_SPAN_S = 30.0  # as in Finagle's WindowedPercentileHistogram
_MIN_KEPT, _MAX_KEPT = 100, 4000  # chosen: five samples above the p95; and a memory bound
_RESORT_SHARE = 0.02  # chosen: so few new samples hardly move a quantile, and sorting for each call is costly
_NOT_KNOWN: tuple[int, float, list[float]] = 0, math.inf, []


class Window:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MAX_KEPT)
        self._sorted: list[float] = []
        self._unsorted = 0
        self._latest: tuple[int, float, list[float]] = _NOT_KNOWN  # several layers ask for every call

    def __len__(self) -> int:
        return len(self._samples)

    def add(self, now: float, value: float) -> None:
        self._samples.append((now, value))
        self._unsorted, self._latest = self._unsorted + 1, _NOT_KNOWN
        while len(self._samples) > _MIN_KEPT and self._samples[0][0] < now - _SPAN_S:
            self._samples.popleft()

    def quantile(self, share: float) -> float:
        """The quantile of all samples kept. The window must not be empty."""
        if self._unsorted > _RESORT_SHARE * len(self._sorted):
            self._sorted, self._unsorted = sorted(value for _, value in self._samples), 0
        return self._sorted[min(int(share * len(self._sorted)), len(self._sorted) - 1)]

    def latest(self, now: float, count: int) -> list[float]:
        """Up to `count` of the newest samples within the span, sorted by value."""
        cached_count, oldest_at, values = self._latest
        if count != cached_count or oldest_at < now - _SPAN_S:
            newest = [sample for sample in islice(reversed(self._samples), count) if sample[0] >= now - _SPAN_S]
            values = sorted(value for _, value in newest)
            self._latest = count, newest[-1][0] if newest else math.inf, values
        return values
