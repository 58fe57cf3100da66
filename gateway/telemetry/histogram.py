"""A histogram whose edges follow the plan, and which loses no count when they change."""

from collections.abc import Iterable, Iterator

from prometheus_client import Histogram, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

_Series = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name, and its labels but for the edge


class MovableHistogram(Collector):
    def __init__(self, name: str, about: str, labels: Iterable[str]) -> None:
        self._name, self._about, self._labels = name, about, tuple(labels)
        self._edges: list[float] = []
        self._current = self._new([1])
        self._earlier: dict[_Series, dict[float, float]] = {}

    def _new(self, edges: list[float]) -> Histogram:
        return Histogram(self._name, self._about, self._labels, namespace="gateway", registry=None, buckets=edges)

    def labels(self, *values: str) -> Histogram:
        return self._current.labels(*values)

    def move_to(self, edges: list[float]) -> None:
        if edges == self._edges:
            return
        earlier: dict[_Series, dict[float, float]] = {}
        for sample in next(self.collect()).samples:
            earlier.setdefault(_series(sample), {})[_edge(sample)] = sample.value
        self._edges, self._current, self._earlier = edges, self._new(edges), earlier
        for _, labels in earlier:
            self._current.labels(**dict(labels))

    def collect(self) -> Iterator[Metric]:
        (family,) = self._current.collect()
        if self._earlier:
            family.samples = [each._replace(value=each.value + self._before(each)) for each in family.samples]
        yield family

    def _before(self, sample: Sample) -> float:
        """A new edge starts with the count of the old one below it."""
        by_edge, edge = self._earlier.get(_series(sample), {}), _edge(sample)
        if edge in by_edge:
            return by_edge[edge]
        return max((count for other, count in by_edge.items() if other <= edge), default=0)


def _series(sample: Sample) -> _Series:
    return sample.name, tuple(pair for pair in sample.labels.items() if pair[0] != "le")


def _edge(sample: Sample) -> float:
    return float(sample.labels.get("le", "inf"))
