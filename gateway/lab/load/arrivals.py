"""When runs are due: at a rate that may ramp and spike, with gaps as `vllm bench serve` draws them."""

import math
from random import Random
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

MAX_RUNS = 1_000_000  # chosen: bounds memory, since all arrival times are drawn at the start

_SLICES = 20_000  # in which the rate is integrated; chosen: 0.18 s each in a load of an hour
_LONGEST_S = 1e9


class Spike(NamedTuple):
    at_s: float
    for_s: float
    times: float


class Shape(NamedTuple):
    rate: float  # runs a second; infinite for all at once
    seconds: float
    burstiness: float = 1.0  # 1 is Poisson, lower is burstier, and infinite is even
    ramp_to: float | None = None
    spikes: tuple[Spike, ...] = ()


class TooManyRuns(Exception):
    pass


def lasting(shape: Shape, runs: int | None) -> Shape:
    """Return the shape with the duration in which `runs` runs arrive, or unchanged if that is None."""
    if runs is None or math.isinf(shape.rate):
        return shape if runs is None else shape._replace(seconds=0)
    low_s, high_s = 0.0, 1.0
    while _expected(shape._replace(seconds=high_s))[1][-1] < runs and high_s < _LONGEST_S:
        low_s, high_s = high_s, 2 * high_s
    for _ in range(40):
        middle_s = (low_s + high_s) / 2
        is_short = _expected(shape._replace(seconds=middle_s))[1][-1] < runs
        low_s, high_s = (middle_s, high_s) if is_short else (low_s, middle_s)
    return shape._replace(seconds=high_s)


def _expected(shape: Shape) -> tuple[NDArray[numpy.float64], NDArray[numpy.float64]]:
    """Return a grid of times, and the expected number of arrivals by each."""
    last_rate = shape.rate if shape.ramp_to is None else shape.ramp_to
    edges_s = numpy.linspace(0, shape.seconds, _SLICES + 1)
    middles_s = (edges_s[1:] + edges_s[:-1]) / 2
    rates = shape.rate + (last_rate - shape.rate) * middles_s / shape.seconds
    for at_s, for_s, times in shape.spikes:
        rates[(at_s <= middles_s) & (middles_s < at_s + for_s)] *= times
    return edges_s, numpy.concatenate([[0], numpy.cumsum(rates) * shape.seconds / _SLICES])


def offsets_s(shape: Shape, rng: Random, runs: int | None = None) -> list[float]:
    """Return each run's arrival time. With `runs`, the load lasts as long as that many take."""
    if math.isinf(shape.rate):
        return [0.0] * (runs or 1)
    edges_s, expected = _expected(lasting(shape, runs))
    if (count := runs or max(round(expected[-1]), 1)) > MAX_RUNS:
        raise TooManyRuns(f"That would be {count:,} runs, and the most is {MAX_RUNS:,}.")
    # Drawn at an even rate and scaled to fill the time, then moved to where the rate puts them.
    gaps = [1 if math.isinf(shape.burstiness) else rng.gammavariate(shape.burstiness, 1) for _ in range(count)]
    even = numpy.cumsum([0, *gaps[:-1]]) * expected[-1] / (sum(gaps) or 1)
    offsets: list[float] = numpy.interp(even, expected, edges_s).tolist()
    return offsets
