"""A histogram whose edges follow the plan, and which loses no count when they change."""

import math
from collections.abc import Iterable, Iterator

from prometheus_client import Histogram, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

_MAX_RETIRED_EDGES = 50  # memory bound

_Series = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name, and its labels but for the edge


class MovableHistogram(Collector):
    def __init__(self, name: str, about: str, labels: Iterable[str]) -> None:
        self._name, self._about, self._labels = name, about, tuple(labels)
        self._edges: list[float] = []
        self._current = self._new([1])
        self._by_edge: dict[_Series, dict[float, float]] = {}
        self._starts: dict[tuple[_Series, float], float] = {}  # a new edge has the count of the old one below it

    def _new(self, edges: list[float]) -> Histogram:
        return Histogram(self._name, self._about, self._labels, namespace="gateway", registry=None, buckets=edges)

    def labels(self, *values: str) -> Histogram:
        return self._current.labels(*values)

    def move_to(self, edges: list[float]) -> None:
        if edges == self._edges:
            return
        for sample in next(self.collect()).samples:
            # Edges that have gone are kept too, so that one that comes back does not start lower than it was.
            by_edge = self._by_edge.setdefault(_series(sample), {})
            by_edge.pop(_edge(sample), None)
            by_edge[_edge(sample)] = sample.value
            if len(by_edge) > len(self._edges) + _MAX_RETIRED_EDGES:
                del by_edge[next(iter(by_edge))]
        self._edges, self._current = edges, self._new(edges)
        self._starts = {
            (series, edge): max((count for other, count in by_edge.items() if other <= edge), default=0)
            for series, by_edge in self._by_edge.items()
            for edge in ([*edges, math.inf] if series[0].endswith("_bucket") else [math.inf])
        }
        for _, labels in self._by_edge:
            self._current.labels(**dict(labels))

    def collect(self) -> Iterator[Metric]:
        (family,) = self._current.collect()
        if starts := self._starts:
            family.samples = [s._replace(value=s.value + starts.get((_series(s), _edge(s)), 0)) for s in family.samples]
        yield family


def _series(sample: Sample) -> _Series:
    return sample.name, tuple(pair for pair in sample.labels.items() if pair[0] != "le")


def _edge(sample: Sample) -> float:
    return float(sample.labels.get("le", "inf"))
