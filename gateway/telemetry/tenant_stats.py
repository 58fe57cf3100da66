"""Counts of one pipeline's last few minutes by tenant, for the live page. Callers can name any number of tenants."""

from collections import Counter, deque
from typing import Any

from gateway.core import Trace, now
from gateway.core.tenant import OTHERS, Tenant
from gateway.runs.result import Result, service_of
from gateway.runs.run import Run

SHOWN = 20  # chosen: about a screen
_PERIOD_S, _PERIODS = 30, 10
_MAX_UNNAMED = 200  # memory bound, in each period

_Counts = Counter[tuple[str, bool, bool]]  # by "calls" or "runs", whether it was on time, and whether it was whole


class TenantStats:
    def __init__(self) -> None:
        self._periods: deque[tuple[int, dict[Tenant, _Counts]]] = deque(maxlen=_PERIODS)

    def call_ended(self, trace: Trace) -> None:
        if trace.context.check_of is None and (result := service_of(trace)) is not None:
            self._of(trace.context.tenant)["calls", result != Result.FAILED, result == Result.WHOLE] += 1

    def run_ended(self, run: Run) -> None:
        self._of(run.tenant)["runs", not run.missed, run.result is Result.WHOLE] += 1

    def _of(self, tenant: Tenant) -> _Counts:
        period = int(now() / _PERIOD_S)
        if not self._periods or self._periods[-1][0] != period:
            self._periods.append((period, {}))
        table = self._periods[-1][1]
        if (counts := table.get(tenant)) is None:
            is_full = tenant.source == "header" and len(table) >= _MAX_UNNAMED
            counts = table.setdefault(OTHERS if is_full else tenant, Counter())
        return counts

    def figures(self) -> list[dict[str, Any]]:
        """The plan's tenants, and then the busiest others. Empty if the pipeline is its only tenant."""
        totals: dict[Tenant, _Counts] = {}
        for period, table in self._periods:
            for tenant, counts in table.items() if period > now() / _PERIOD_S - _PERIODS else ():
                totals.setdefault(tenant._replace(weight=1), Counter()).update(counts)
        if all(tenant.source == "pipeline" for tenant in totals):
            return []
        rest = totals.pop(OTHERS, Counter())
        ranked = sorted(totals, key=lambda tenant: (tenant.source == "header", -totals[tenant].total()))
        shown = max(SHOWN, sum(tenant.source != "header" for tenant in ranked))
        for tenant in ranked[shown:]:
            rest.update(totals[tenant])
        rows = [(tenant.name, totals[tenant]) for tenant in ranked[:shown]] + [(OTHERS.name, rest)] * bool(rest)
        return [{"name": name, **{unit: _of_unit(counts, unit) for unit in ("calls", "runs")}} for name, counts in rows]


def _of_unit(counts: _Counts, unit: str) -> dict[str, int]:
    own = [(on_time, whole, count) for (each, on_time, whole), count in counts.items() if each == unit]
    return {
        "count": sum(count for *_, count in own),
        "on_time": sum(count for on_time, _, count in own if on_time),
        "whole": sum(count for _, whole, count in own if whole),
    }
