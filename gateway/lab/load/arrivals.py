"""When runs are due: at a rate that may ramp and spike, with gaps as `vllm bench serve` draws them."""

import math
from random import Random
from typing import NamedTuple

import numpy

MAX_RUNS = 1_000_000

_SLICES = 20_000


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


def offsets_s(shape: Shape, luck: Random, runs: int | None = None) -> list[float]:
    """With `runs`, it lasts as long as those take at that rate."""
    if math.isinf(shape.rate):
        return [0.0] * (runs or 1)
    last_rate = shape.rate if shape.ramp_to is None else shape.ramp_to
    seconds = shape.seconds if runs is None else 2 * runs / (shape.rate + last_rate)
    edges_s = numpy.linspace(0, seconds, _SLICES + 1)
    middles_s = (edges_s[1:] + edges_s[:-1]) / 2
    rates = shape.rate + (last_rate - shape.rate) * middles_s / seconds
    for at_s, for_s, times in shape.spikes:
        rates[(at_s <= middles_s) & (middles_s < at_s + for_s)] *= times
    expected = numpy.concatenate([[0], numpy.cumsum(rates) * seconds / _SLICES])
    if (count := max(round(expected[-1]), 1)) > MAX_RUNS:
        raise TooManyRuns(f"That would be {count:,} runs, and the most is {MAX_RUNS:,}.")
    # Drawn at an even rate and scaled to fill the time, then moved to where the rate puts them.
    gaps = [1 if math.isinf(shape.burstiness) else luck.gammavariate(shape.burstiness, 1) for _ in range(count)]
    even = numpy.cumsum([0, *gaps[:-1]]) * expected[-1] / (sum(gaps) or 1)
    offsets: list[float] = numpy.interp(even, expected, edges_s).tolist()
    return offsets
