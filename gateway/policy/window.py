"""Recent timings. Sized by count as well as by age, so that thin traffic still has enough of them."""

from collections import deque

_SPAN_S = 30.0
_FEWEST_KEPT = 100
_MOST_KEPT = 4000


class Window:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MOST_KEPT)
        self._sorted: list[float] = []
        self._unsorted = 0

    def __len__(self) -> int:
        return len(self._samples)

    def add(self, now: float, value: float) -> None:
        self._samples.append((now, value))
        self._unsorted += 1
        while len(self._samples) > _FEWEST_KEPT and self._samples[0][0] < now - _SPAN_S:
            self._samples.popleft()

    def quantile(self, share: float) -> float:
        """Of a window that is not empty."""
        if self._unsorted * 50 > len(self._sorted):  # sorting for every call would cost more than it tells
            self._sorted, self._unsorted = sorted(value for _, value in self._samples), 0
        return self._sorted[min(int(share * len(self._sorted)), len(self._sorted) - 1)]

    def latest(self, now: float, count: int) -> list[float]:
        """Up to `count` of the newest, none of them old, in order of size."""
        newest = (self._samples[-back] for back in range(1, min(count, len(self._samples)) + 1))
        return sorted(value for at, value in newest if at >= now - _SPAN_S)
