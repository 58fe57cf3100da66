"""The concurrency that each upstream needs, against its limit."""

import math
from typing import Any

from gateway.analysis.summary import PERIOD_MS, Summary
from gateway.plan.schema.plan import Plan

_PERIOD_S = PERIOD_MS / 1000


def capacity(summary: Summary, plan: Plan | None, growth: float) -> list[dict[str, Any]]:
    """Return each upstream's needed concurrency by Little's law: the rate of its busiest ten seconds times its p99."""
    span_s = max((summary.end_ms - summary.start_ms) / 1000, 0.001)
    rows: dict[str, dict[str, Any]] = {}
    for key, demand in summary.demands.items():
        upstream = key if isinstance(key, str) else _upstream_of(plan, *key)
        rate = len(demand.elapsed) / span_s
        if span_s >= 2 * _PERIOD_S:
            rate = max(demand.by_period.values()) / _PERIOD_S
        planned = plan.upstreams.get(upstream.partition("/")[0]) if plan else None
        name = (planned and planned.pool) or upstream
        row = rows.setdefault(name, {"name": name, "upstreams": {}, "rate_per_s": 0, "needed": 0})
        row["upstreams"][upstream] = None
        row["rate_per_s"] += rate
        row["needed"] += rate * demand.elapsed.percentile(0.99) / 1000
    limits = plan.limits_by_name if plan else {}
    for name, row in rows.items():
        limit, needed = limits[name].max_concurrency if name in limits else None, row["needed"]
        row |= {
            "upstreams": list(row["upstreams"]),
            "p99_ms": round(1000 * needed / row["rate_per_s"], 3),  # of a pool, its upstreams' mean
            "rate_per_s": round(row["rate_per_s"], 3),
            "needed": math.ceil(needed),
            "needed_after_growth": math.ceil(needed * growth),
            "limit": limit,
            "fits": needed <= limit if isinstance(limit, int) else None,
            "fits_after_growth": needed * growth <= limit if isinstance(limit, int) else None,
        }
    return list(rows.values())


def _upstream_of(plan: Plan | None, pipeline: str, stage: str) -> str:
    stages = plan.pipelines[pipeline].called if plan and pipeline in plan.pipelines else []
    return next((each.upstream for each in stages if each.name == stage and each.upstream), f"{pipeline}:{stage}")
