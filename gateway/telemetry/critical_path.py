"""Where a run's time went, with calls that overlap counted once."""

from typing import NamedTuple

from gateway.store.run import Run


class Spent(NamedTuple):
    stages_s: dict[str, float]
    application_s: float  # no call was under way


def time_spent(run: Run) -> Spent:
    """Each moment goes to the call under way that ends last, since that is the one the run waits for."""
    calls = sorted(
        ((call.started_at + call.elapsed_s, call.started_at, call.stage) for call in run.calls), reverse=True
    )
    stages_s: dict[str, float] = {}
    application_s, counted_from = 0.0, calls[0][0]
    for ended_at, started_at, stage in calls:
        application_s += max(counted_from - ended_at, 0)
        stages_s[stage] = stages_s.get(stage, 0) + max(min(ended_at, counted_from) - started_at, 0)
        counted_from = min(counted_from, started_at)
    return Spent(stages_s, application_s + max(counted_from - run.started_at, 0))
