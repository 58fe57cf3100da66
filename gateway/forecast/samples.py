"""Recent timings, kept apart by load and prompt size so that like is compared with like."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median_low
from typing import NamedTuple

MEMORY_S = 60.0  # chosen: a slow spell shortens answers for a minute at most
RECENT_SAMPLES, _MAX_MINIMA = 16, 256  # memory bounds for each cell
_MIN_FOR_SPREAD = 3  # chosen: two samples may agree by chance
_PROMPT_OVERHEAD_BYTES = 256  # chosen: even an empty prompt takes time, so tiny ones count as about equal


class Workload(NamedTuple):
    load: int  # calls in flight on the replica, this one included
    prompt_bytes: int

    @property
    def size(self) -> int:
        return self.prompt_bytes + _PROMPT_OVERHEAD_BYTES

    @property
    def cell(self) -> tuple[int, int]:
        """Doubling steps, so the number of cells stays small whatever callers send."""
        return self.load.bit_length(), self.size.bit_length()


class _Sample(NamedTuple):
    at: float
    work: Workload
    value: float


class _Cell:
    def __init__(self) -> None:
        self.recent: deque[_Sample] = deque(maxlen=RECENT_SAMPLES)
        self.minima: deque[_Sample] = deque(maxlen=_MAX_MINIMA)  # the monotonic queue of a sliding-window minimum


class Samples:
    """A time that grows with load and prompt size, but no faster than in proportion."""

    def __init__(self) -> None:
        self._cells: dict[tuple[int, int], _Cell] = {}

    def __bool__(self) -> bool:
        return bool(self._cells)

    def add(self, now: float, work: Workload, value: float) -> None:
        cell, sample = self._cells.get(work.cell), _Sample(now, work, value)
        if cell is None:
            cell = self._cells[work.cell] = _Cell()
        cell.recent.append(sample)
        while cell.minima and cell.minima[-1].value >= value:
            cell.minima.pop()
        while cell.minima and cell.minima[0].at < now - MEMORY_S:
            cell.minima.popleft()
        cell.minima.append(sample)

    def fast(self, now: float, work: Workload) -> float | None:
        """The best that the last minute has shown for such work; None if it has shown nothing."""
        cell = self._nearest(work, since=now - MEMORY_S)
        if cell is None:
            return None
        best = next(sample for sample in cell.minima if sample.at >= now - MEMORY_S)
        return best.value * min(work.load / best.work.load, 1) * min(work.size / best.work.size, 1)

    def spread(self, now: float, work: Workload) -> float | None:
        """How much slower the slowest recent sample is than the fastest; None if there are too few to say."""
        cell = self._nearest(work, since=now - MEMORY_S)
        values = [sample.value for sample in cell.recent if sample.at >= now - MEMORY_S] if cell else []
        return max(values) / max(min(values), 1e-6) - 1 if len(values) >= _MIN_FOR_SPREAD else None

    def slow(self, now: float, work: Workload) -> float | None:
        """The recent p90 for such work, or the last sample if all are old."""
        cell = self._nearest(work, since=now - MEMORY_S) or self._nearest(work, since=-math.inf)
        if cell is None:
            return None
        fresh = [sample for sample in cell.recent if sample.at >= now - MEMORY_S] or [cell.recent[-1]]
        return p90(sample.value * heavier(work, sample.work) for sample in fresh)

    def typical(self, now: float, work: Workload) -> float | None:
        """The last minute's median for such work; None if it has shown nothing."""
        cell = self._nearest(work, since=now - MEMORY_S)
        fresh = [sample for sample in cell.recent if sample.at >= now - MEMORY_S] if cell else []
        return median_low(sample.value * heavier(work, sample.work) for sample in fresh) if fresh else None

    def _nearest(self, work: Workload, since: float) -> _Cell | None:
        load, size = wanted = work.cell
        if wanted in self._cells and self._cells[wanted].recent[-1].at >= since:
            return self._cells[wanted]
        fresh = [key for key, cell in self._cells.items() if cell.recent[-1].at >= since]
        return self._cells[min(fresh, key=lambda key: abs(key[0] - load) + abs(key[1] - size))] if fresh else None


def p90(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) * 9 // 10]


def heavier(work: Workload, than: Workload) -> float:
    """How much longer `work` may take. Batching servers slow far less than in proportion to load."""
    return math.sqrt(max(work.load / than.load, 1)) * max(work.size / than.size, 1)
