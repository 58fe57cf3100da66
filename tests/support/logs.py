"""Waterfall logs, written by hand with only the fields that every release has."""

import json
from datetime import UTC, datetime, timedelta
from random import Random

from gateway.analysis.calls import logged
from gateway.analysis.summary import Summary

START = datetime(2026, 1, 5, tzinfo=UTC)


def call(stage, start_ms, elapsed_ms, run="r", since_ms=None, **more):
    """`since_ms` is its run's age at its start; by default its run began at 0."""
    left_ms = 1000 - (start_ms if since_ms is None else since_ms)
    line = {"v": 1, "event": "call", "ts": (START + timedelta(milliseconds=start_ms)).isoformat(), "pipeline": "chat"}
    line |= {"stage": stage, "budget_id": run, "budget_ms": 1000, "remaining_in_ms": left_ms, "allowance_ms": 450}
    return (
        line
        | {"elapsed_ms": elapsed_ms, "remaining_out_ms": left_ms - elapsed_ms, "outcome": "ok", "status": 200}
        | more
    )


def runs(count, seed=1, every_ms=100, **stages):
    """Each stage is a function from a Random to its time, or to its time and more fields."""
    rng = Random(seed)
    for number in range(count):
        age_ms = 0
        for stage, draw in stages.items():
            elapsed_ms, more = drawn if isinstance(drawn := draw(rng), tuple) else (drawn, {})
            yield call(stage, number * every_ms + age_ms, elapsed_ms, f"{seed}-{number}", age_ms, **more)
            age_ms += elapsed_ms


def around(median_ms, sigma=0.25):
    return lambda rng: median_ms * rng.lognormvariate(0, sigma)


def text(lines):
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def summary(lines, sample_size=500):
    return Summary(sample_size).read(map(logged, lines))
