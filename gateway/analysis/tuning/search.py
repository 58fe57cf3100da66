"""Local search for the split that degrades the fewest runs. It leaves the proportional split only for a real gain."""

import math
from collections.abc import Container, Iterator
from operator import itemgetter

import numpy

from gateway.analysis.tuning.replay import Replay, has_fallback
from gateway.analysis.tuning.split import KEYS, Split, applied, around_budgets, chain_ms, highest, rounded
from gateway.plan.checks.advice import warnings_about_times
from gateway.plan.schema.pipeline import Pipeline, Stage

_HEADROOM, _BUFFER = 1.5, 0.1  # chosen: a max_ms well clear of the p99.9, and a tenth of the total left unplanned
# Percentiles for stages that divert when slow, for plain ones and for generation. Chosen: each row asks for less.
_STARTS = ((0.995, 0.99, 0.99), (0.995, 0.9, 0.9), (0.995, 0.9, 0.5))
_PARTS = (1, 0.7, 0.5, 0.3, 0.15, 0.07, 0.03)  # of the way back to the usual budget; chosen: roughly halving
_FACTORS = (0.5, 0.7, 0.85, 0.93, 1.07, 1.2, 1.5, 2, 4)  # the moves to try; chosen: fine near 1, coarse beyond
_MAX_ROUNDS = 12  # chosen: bounds the search, which also stops at the first round with no gain
# Costs, beside 1 for a degraded run. Chosen: a shorter answer beats none, and one degraded call beats two.
_FOR_A_MISS, _FOR_A_CALL, _PAST_THE_TARGET = 0.2, 0.05, 2.0


def diverts_when_slow(stage: Stage, replay: Replay) -> bool:
    """Return whether a breaker would divert calls once over 1% exceed the budget. Generation goes by first token."""
    has_other_answer = has_fallback(stage) or "cache" in stage.fallback
    return stage.breaker is not None and has_other_answer and not replay.generates(stage)


class Search:
    def __init__(
        self, pipeline: Pipeline, replay: Replay, pinned: Container[tuple[str, str]], floors_ms: dict[str, float]
    ) -> None:
        """A stage with too few calls to measure is fixed at its value in `floors_ms`."""
        unmeasured_ms = {name: ms for name, ms in floors_ms.items() if name not in replay.measured}
        self._given = around_budgets(pipeline, unmeasured_ms, pinned)
        self._pipeline, self._replay, self._pinned = applied(pipeline, self._given), replay, pinned
        self._stages = [stage for stage in pipeline.stages if stage.name in replay.measured]
        self._free = [stage for stage in self._stages if (stage.name, "budget_ms") not in pinned]
        self._least_gain = max(1.5, replay.runs / 2000)  # less would only fit this log's luck
        self._floors_ms = {stage.name: floors_ms[stage.name] for stage in self._free}
        self._wanted_ms = self._starting_budgets()

    def _starting_budgets(self) -> dict[str, float]:
        """Return budgets as near the p99 as leaves a buffer: they also tell breakers and alerts what is slow."""
        for diverting, plain, generating in _STARTS:
            times_ms = {}
            for stage in self._free:
                share = generating if self._replay.generates(stage) else plain
                share = diverting if diverts_when_slow(stage, self._replay) else share
                needed_ms = self._replay.needs[stage.name].percentile(share)
                times_ms[stage.name] = max(needed_ms, self._floors_ms[stage.name])
            if chain_ms(self._pipeline, times_ms) <= (1 - _BUFFER) * self._pipeline.budget_ms:
                return times_ms
        return self._floors_ms

    def _scaled(self, weights: dict[str, float], total_ms: float) -> dict[str, float]:
        """Scale the weights until the longest chain takes `total_ms`, keeping each at least at its wanted budget."""

        def times(factor: float) -> dict[str, float]:
            return {name: max(factor * weight, self._wanted_ms[name]) for name, weight in weights.items()}

        most = total_ms / max(min(weights.values(), default=1), 0.001)
        return times(highest(lambda factor: chain_ms(self._pipeline, times(factor)) <= total_ms, most))

    def _usual_budgets(self) -> dict[str, float]:
        """Return budgets in proportion to p50 plus p99, leaving a buffer that covers the application's own time."""
        total_ms = self._pipeline.budget_ms
        reserved_ms = sum(stage.budget_ms or 0 for stage in self._pipeline.stages if not stage.upstream)
        unplanned_ms = float(numpy.quantile(self._replay.application_ms, 0.95)) - reserved_ms
        buffer_ms = min(max(_BUFFER * total_ms, unplanned_ms), total_ms / 2)
        weights = {name: sum(map(self._replay.needs[name].percentile, (0.5, 0.99))) for name in self._wanted_ms}
        return self._scaled(weights, total_ms - buffer_ms)

    def _around(self, budgets_ms: dict[str, float]) -> Split:
        split: Split = {(name, "budget_ms"): rounded(ms) for name, ms in budgets_ms.items()}
        if chain_ms(self._pipeline, {name: ms for (name, _), ms in split.items()}) >= self._pipeline.budget_ms:
            split = {(name, "budget_ms"): rounded(ms, math.floor) for name, ms in budgets_ms.items()}
        for stage in self._stages:
            needs, can_shorten = self._replay.needs[stage.name], stage.partial and self._replay.generates(stage)
            if not stage.optional:
                split[stage.name, "min_ms"] = rounded(needs.percentile(0.5 if can_shorten else 0.99))
            split[stage.name, "max_ms"] = rounded(_HEADROOM * needs.percentile(0.999))
            for key in KEYS[1:] if not self._replay.is_linked else ():  # they act only on linked calls
                if getattr(stage, key) is None:
                    split.pop((stage.name, key), None)
        split = {key: ms for key, ms in split.items() if key not in self._pinned}
        for stage in self._free:  # between the times that stay as they are
            least_ms, most_ms = (None if (stage.name, key) in split else getattr(stage, key) for key in KEYS[1:])
            budget_ms = split[stage.name, "budget_ms"]
            split[stage.name, "budget_ms"] = min(max(budget_ms, least_ms or 0), most_ms or math.inf)
        return split

    def _mended(self, split: Split) -> Split:
        """Return the split with min_ms <= budget_ms <= max_ms, and no max_ms that the stage could never get."""
        times, mended = self._replay.planned(applied(self._pipeline, split)), self._given | split
        for (name, key), time_ms in mended.items():
            time = times.stages[name]
            if time.is_auto:  # its limits bound its budget, and not the other way round
                continue
            if key == "min_ms":
                mended[name, key] = min(time_ms, time.budget_ms or time_ms)
            elif key == "max_ms":
                reachable_ms = rounded(max(times.reachable_ms(name), 0.1), math.floor)
                mended[name, key] = max(min(time_ms, reachable_ms), time.budget_ms or 0)
        return mended

    def _fits(self, split: Split) -> bool:
        pipeline = applied(self._pipeline, split)
        stages = [stage for stage in pipeline.stages if stage.budget_ms]
        is_ordered = all((s.min_ms or 0) <= (s.budget_ms or 0) <= (s.max_ms or math.inf) for s in stages)
        return is_ordered and chain_ms(pipeline, {}) <= pipeline.budget_ms

    def _cost(self, split: Split) -> float:
        if not self._fits(split := self._mended(split)):
            return math.inf
        outcomes = self._replay.under(pipeline := applied(self._pipeline, split))
        missed = int(outcomes.is_missed.sum())
        past_target = max(missed - (1 - self._pipeline.targets.on_time) * self._replay.runs, 0)
        others = _FOR_A_MISS * missed + _FOR_A_CALL * outcomes.degraded_calls + _PAST_THE_TARGET * past_target
        warnings = warnings_about_times(pipeline, self._replay.planned(pipeline))
        return float(outcomes.is_degraded.sum() + others + self._replay.runs * warnings)

    def _near(self, split: Split, name: str, key: str) -> Iterator[Split]:
        least_ms = {"budget_ms": self._floors_ms.get(name, 0), "min_ms": self._replay.needs[name].percentile(0.1)}
        from_ms = self._mended(split)[name, key]
        for time_ms in dict.fromkeys(rounded(max(from_ms * factor, least_ms.get(key, 0))) for factor in _FACTORS):
            yield (moved := split | {(name, key): time_ms})
            for other in self._floors_ms if key == "budget_ms" and time_ms > from_ms else ():
                if other != name and (left_ms := split[other, key] - (time_ms - from_ms)) >= self._floors_ms[other]:
                    yield moved | {(other, key): rounded(left_ms, math.floor)}

    def _descended(self, split: Split) -> tuple[float, Split]:
        cost = self._cost(split)
        for _ in range(_MAX_ROUNDS):
            before = cost
            for name, key in list(split):
                tried = ((self._cost(each), each) for each in self._near(split, name, key))
                if (best := min(tried, key=itemgetter(0)))[0] + self._least_gain < cost:
                    cost, split = best
            if cost == before:
                break
        return cost, split

    def _eased(self, split: Split, cost: float, usual_ms: dict[str, float]) -> Split:
        """Move each budget back towards the usual one, as far as that costs next to nothing."""
        for name in sorted(usual_ms, key=usual_ms.__getitem__):
            budget_ms = split[name, "budget_ms"]
            gap_ms = max(usual_ms[name] - budget_ms, 0)
            tries = (split | {(name, "budget_ms"): rounded(budget_ms + gap_ms * part)} for part in _PARTS)
            split = next((each for each in tries if self._cost(each) <= cost + self._least_gain / 2), split)
        return split

    def best(self) -> Split | None:
        """Return the best split found, or None if the times that cannot be changed leave no room."""
        usual_ms = self._usual_budgets()
        cost, split = self._descended(self._around(usual_ms))
        # Small budgets leave more to borrow, but no single step from the usual split may show that.
        lean_cost, lean = self._descended(self._around(self._floors_ms))
        if lean_cost + self._least_gain < cost:
            cost, split = lean_cost, self._eased(lean, lean_cost, usual_ms)
        for stage in self._stages if self._pipeline.borrow else ():  # `borrow` may give it enough already
            without = {key: ms for key, ms in split.items() if key != (stage.name, "max_ms")}
            split = without if stage.max_ms is None and self._cost(without) <= self._cost(split) else split
        return self._mended(split) if cost < math.inf else None
