"""Counters, gauges and histograms as custom collectors.

prometheus_client's own take a lock for every step, which would be most of what counting a call costs. Only the event
loop uses these. A histogram's edges follow the plan, and it loses no count when they change.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, Exemplar, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gateway.core import unix_time

_MAX_RETIRED_EDGES = 50  # memory bound

Labels = tuple[str, ...]


class Values(Collector):
    """A counter or a gauge: `calls.of["chat", "intent"] += 1`."""

    def __init__(
        self, family: type[CounterMetricFamily | GaugeMetricFamily], name: str, about: str, labels: Labels
    ) -> None:
        self.of: defaultdict[Labels, float] = defaultdict(float)
        self._family, self._name, self._about, self._labels = family, name, about, labels
        if not labels:
            self.declare()

    def declare(self, *labels: str) -> None:
        self.of.setdefault(labels, 0.0)

    def collect(self) -> Iterator[Metric]:
        family = self._family(self._name, self._about, labels=self._labels)
        for labels, value in self.of.items():
            family.add_metric(list(map(str, labels)), value)
        yield family


class Buckets:
    """One series of a histogram."""

    __slots__ = ("_counts", "_edges", "_exemplars", "_retired", "sum")

    def __init__(self, edges: Sequence[float]) -> None:
        self._edges, self._counts, self.sum = edges, [0] * len(edges), 0.0
        self._exemplars: dict[float, Exemplar] = {}
        self._retired: dict[float, int] = {}  # so that an edge that comes back does not start lower than it was

    def observe(self, value: float, trace_id: str | None = None) -> None:
        position = bisect_left(self._edges, value)
        self._counts[position] += 1
        self.sum += value
        if trace_id is not None:
            self._exemplars[self._edges[position]] = Exemplar({"trace_id": trace_id}, value, unix_time())

    def move_to(self, edges: Sequence[float]) -> None:
        """A new edge has the count of the old one below it."""
        known = self._retired | dict(zip(self._edges, accumulate(self._counts), strict=True))
        totals = [max((count for other, count in known.items() if other <= edge), default=0) for edge in edges]
        self._edges, self._counts = edges, [total - below for below, total in zip([0, *totals], totals, strict=False)]
        self._retired = dict([pair for pair in known.items() if pair[0] not in edges][-_MAX_RETIRED_EDGES:])
        self._exemplars = {}

    def samples(self) -> Iterator[tuple[str, float] | tuple[str, float, Exemplar]]:
        for edge, total in zip(self._edges, accumulate(self._counts), strict=True):
            label, exemplar = floatToGoString(edge), self._exemplars.get(edge)  # type: ignore[no-untyped-call]
            yield (label, total) if exemplar is None else (label, total, exemplar)


class Histogram(Collector):
    def __init__(self, name: str, about: str, labels: Labels, edges: Iterable[float]) -> None:
        self._name, self._about, self._labels, self._edges = name, about, labels, [*edges, math.inf]
        self.of: defaultdict[Labels, Buckets] = defaultdict(lambda: Buckets(self._edges))

    def declare(self, *labels: str) -> None:
        self.of.setdefault(labels, Buckets(self._edges))

    def move_to(self, edges: Iterable[float]) -> None:
        if (moved := [*edges, math.inf]) != self._edges:
            self._edges = moved
            for buckets in self.of.values():
                buckets.move_to(moved)

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._about, labels=self._labels)
        for labels, buckets in self.of.items():
            family.add_metric(labels, list(buckets.samples()), buckets.sum)
        yield family
