"""The least budget that each stage gets, so that its usual calls fit even where they cannot borrow."""

import math
from collections.abc import Container, Iterator

import numpy

from gateway.analysis.tuning.replay import Replay
from gateway.analysis.tuning.split import chain_ms, highest, rounded
from gateway.plan.problems import show_ms
from gateway.plan.schema import Pipeline, Stage

_RARE_HEADROOM = 2  # times the longest of a few calls
_UNKNOWN_SHARE = 0.05  # of the total, for a stage that was never called

Budgets = dict[str, float]


class Floors:
    def __init__(self, pipeline: Pipeline, replay: Replay, pinned: Container[tuple[str, str]]) -> None:
        self._pipeline, self._replay = pipeline, replay
        self._stages = [stage for stage in pipeline.stages if (stage.name, "budget_ms") not in pinned]
        self.ms = self._fitting()

    def _fitting(self) -> Budgets:
        has_unlinked = bool(self._replay.unlinked)
        least_ms, *better = (
            {stage.name: self._wanted_ms(stage, is_all_p99, is_roomy=is_roomy) for stage in self._stages}
            for is_all_p99, is_roomy in ((False, False), (has_unlinked, False), (has_unlinked, True))
        )
        if not self._fits(least_ms):
            return self._levelled(better[-1])
        for wanted_ms in better:
            for name in sorted(wanted_ms, key=wanted_ms.__getitem__):
                least_ms = raised if self._fits(raised := least_ms | {name: wanted_ms[name]}) else least_ms
        return least_ms

    def _levelled(self, wanted_ms: Budgets) -> Budgets:
        """The longest give way. Their floors leave time over, which the search gives where it does most."""
        total_ms = self._pipeline.budget_ms
        level_ms = highest(lambda ms: self._fits({name: min(each, ms) for name, each in wanted_ms.items()}), total_ms)
        return {
            name: ms if ms <= level_ms else rounded(min(self._percentile(name, 0.5) or ms, level_ms / 2), math.floor)
            for name, ms in wanted_ms.items()
        }

    def _fits(self, times_ms: Budgets) -> bool:
        return chain_ms(self._pipeline, times_ms) < self._pipeline.budget_ms

    def _wanted_ms(self, stage: Stage, is_all_p99: bool, *, is_roomy: bool) -> float:
        name, replay = stage.name, self._replay
        if stage.upstream is None:
            return stage.budget_ms or rounded(max(float(numpy.quantile(replay.application_ms, 0.95)), 1))
        if name in replay.measured:
            time_ms = self._percentile(name, 0.99 if is_all_p99 or name in replay.unlinked else 0.95)
            # The gateway stops a call a little early, and a batch waits for its window.
            time_ms = 1.05 * time_ms + 1 if is_roomy else time_ms
        else:
            time_ms = self._percentile(name, 1) * (_RARE_HEADROOM if is_roomy else 1)
            unknown_ms = min(_UNKNOWN_SHARE * self._pipeline.budget_ms, stage.budget_ms or math.inf)
            if is_roomy and stage.budget_ms and stage.budget_ms > max(time_ms, _longest_wait_ms(stage)):
                return stage.budget_ms
            time_ms = time_ms or unknown_ms
        return rounded(max(time_ms + (stage.batch.window_ms if stage.batch else 0), 1.05 * _longest_wait_ms(stage)))

    def _percentile(self, stage: str, share: float) -> float:
        """Unlinked calls may be slower than the rest, as an application's first ones are."""
        known = (each.get(stage) for each in (self._replay.needs, self._replay.unlinked))
        return max((needs.percentile(share) for needs in known if needs is not None), default=0)

    def shortfalls(self, tuned: Pipeline) -> Iterator[str]:
        share = 0.99 if self._replay.unlinked else 0.95
        for stage in (each for each in tuned.stages if any(each.name == own.name for own in self._stages)):
            if (time_ms := self._percentile(stage.name, share)) > (stage.budget_ms or 0):
                given, needed = show_ms(stage.budget_ms or 0), show_ms(rounded(time_ms))
                yield f"{stage.name} gets {given} for a p{share * 100:g} of {needed}"


def _longest_wait_ms(stage: Stage) -> float:
    """Of those that the plan states. One that the budget ends first would have no effect."""
    idle_ms, hedge_ms = stage.idle_ms if stage.until == "end" else None, stage.hedge.after_ms if stage.hedge else None
    return max(stage.first_token_ms or 0, idle_ms or 0, hedge_ms or 0)
