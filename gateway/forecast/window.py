"""Recent timings. Sized by count as well as by age, so that thin traffic still has enough of them."""

from collections import deque
from itertools import islice

_SPAN_S = 30.0  # as in Finagle's WindowedPercentileHistogram
_MIN_KEPT, _MAX_KEPT = 100, 4000  # chosen: five samples above the p95; and a memory bound
_RESORT_SHARE = 0.02  # chosen: so few new samples hardly move a quantile, and sorting for each call is costly


class Window:
    def __init__(self) -> None:
        self._times, self._values = deque[float](maxlen=_MAX_KEPT), deque[float](maxlen=_MAX_KEPT)
        self._sorted: list[float] = []
        self._unsorted = 0

    def __len__(self) -> int:
        return len(self._values)

    def add(self, now: float, value: float) -> None:
        self._times.append(now)
        self._values.append(value)
        self._unsorted += 1
        while self._times[0] < now - _SPAN_S and len(self._times) > _MIN_KEPT:
            self._times.popleft()
            self._values.popleft()

    def quantile(self, share: float) -> float:
        """The quantile of all samples kept. The window must not be empty."""
        if self._unsorted > _RESORT_SHARE * len(self._sorted):
            self._sorted, self._unsorted = sorted(self._values), 0
        return self._sorted[min(int(share * len(self._sorted)), len(self._sorted) - 1)]

    def latest(self, now: float, count: int) -> list[float]:
        """Up to `count` of the newest samples within the span, sorted by value."""
        count = min(count, len(self._times))
        while count and self._times[-count] < now - _SPAN_S:
            count -= 1
        return sorted(islice(reversed(self._values), count))
