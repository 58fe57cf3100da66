"""Critical-path analysis: where the slow runs' time went, and how that differs from a usual run."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gateway.analysis.calls import Logged, Sent
from gateway.analysis.runs import LoggedRun
from gateway.analysis.summary import PipelineSummary

APPLICATION = "(application)"
PARTS = ("queue", "retries", "first_token", "generation", "answer")

_SLOW_SHARE = 0.05  # chosen: the runs beyond the p95, which are enough to average

Path = dict[tuple[str, str], float]  # ms by stage and part


def critical_path(run: LoggedRun) -> Path:
    """Attribute each moment of a run to the call in flight that ends last, which is the one that the run waits for."""
    path: Path = defaultdict(float)
    cursor = run.start_ms + run.elapsed_ms
    for call in sorted(run.calls, key=lambda call: call.end_ms, reverse=True):
        for part, start_ms, end_ms in phases(call):
            path[call.stage, part] += max(min(call.start_ms + end_ms, cursor) - (call.start_ms + start_ms), 0)
        cursor = min(cursor, call.start_ms)
    path[APPLICATION, "answer"] = max(run.elapsed_ms - sum(path.values()), 0)
    return path


def phases(call: Logged) -> Iterator[tuple[str, float, float]]:
    """Yield each phase of a call, with its start and end in ms from the call's start.

    Time under `retries` went to attempts that failed, or that a fallback overtook.
    """
    first, *others = call.attempts or [Sent("", 0, 0, False)]
    repeated_at = max((each.after_ms for each in others if each.is_repeat), default=0)
    # A fallback that was started beside the first attempt, and lost, cost the call nothing.
    was_in_vain = call.outcome in ("ok", "partial") and first.after_ms + first.elapsed_ms > repeated_at + 0.01
    ends_ms = {"queue": call.queue_ms or 0, "retries": 0 if was_in_vain else repeated_at}
    if call.first_token_ms is None:
        ends_ms["generation" if call.tokens else "answer"] = call.elapsed_ms
    else:
        ends_ms |= {"first_token": call.first_token_ms, "generation": call.elapsed_ms}
    start_ms = 0.0
    for part, end_ms in ends_ms.items():
        if (end_ms := min(end_ms, call.elapsed_ms)) > start_ms:
            yield part, start_ms, end_ms
            start_ms = end_ms


def _mean_path(runs: list[LoggedRun]) -> Path:
    mean: Path = defaultdict(float)
    for run in runs:
        for key, spent_ms in critical_path(run).items():
            mean[key] += spent_ms / len(runs)
    return mean


def slow_runs(pipeline: PipelineSummary, owners: dict[str, str | None]) -> dict[str, Any] | None:
    """Compare the slowest 5% of runs with the rest. A stage is blamed for the extra time that it took in them."""
    slow = [run for *_, run in sorted(pipeline.slowest, reverse=True)[: math.ceil(_SLOW_SHARE * pipeline.runs)]]
    if not slow:
        return None
    usual = [run for run in pipeline.sample if run.is_linked and run.elapsed_ms < slow[-1].elapsed_ms]
    in_slow, in_usual = _mean_path(slow), _mean_path(usual)
    rows: list[dict[str, Any]] = []
    for stage in [*pipeline.stages, APPLICATION]:
        slow_ms, usual_ms = ({part: path[stage, part] for part in PARTS} for path in (in_slow, in_usual))
        rows.append(
            {
                "stage": stage,
                "owner": owners.get(stage),
                "slow_ms": round(sum(slow_ms.values()), 3),
                "usual_ms": round(sum(usual_ms.values()), 3),
                "parts_ms": {part: round(spent_ms, 3) for part, spent_ms in slow_ms.items()},
                "grew_most_in": max(PARTS, key=lambda part: slow_ms[part] - usual_ms[part]),
            }
        )
    extra_ms = [max(row["slow_ms"] - row["usual_ms"], 0) for row in rows]
    for row, own_ms in zip(rows, extra_ms, strict=True):
        row["share_of_excess"] = round(own_ms / (sum(extra_ms) or 1), 4)
    worst = max(rows, key=lambda row: row["share_of_excess"])
    return {
        "runs": len(slow),
        "from_ms": round(slow[-1].elapsed_ms, 3),
        "slowest_ids": [run.first.run_id for run in slow[:3]],
        "blame": {key: worst[key] for key in ("stage", "owner", "share_of_excess", "grew_most_in")},
        "critical_path": rows,
    }
