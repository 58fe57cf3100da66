"""The least budget that each stage gets, so that its usual calls fit even where they cannot borrow."""

import math
from collections.abc import Container, Iterator

import numpy

from gateway.analysis.tuning.censored_times import was_lost
from gateway.analysis.tuning.replay import FEWEST, Replay
from gateway.analysis.tuning.split import chain_ms, highest, rounded
from gateway.plan.problems import show_ms
from gateway.plan.schema.pipeline import Pipeline, Stage

_RARE_HEADROOM = 2  # times the longest of a few calls; chosen: so few say little of the tail
# Of the total: for a stage that was never called, and for all such. Chosen: most stays with the measured stages.
_UNKNOWN_SHARE, _ALL_UNKNOWN_SHARE = 0.05, 0.1
_MIN_MS = 1.0  # chosen: the step of the event loop's timers

Budgets = dict[str, float]


class Floors:
    def __init__(self, pipeline: Pipeline, replay: Replay, pinned: Container[tuple[str, str]]) -> None:
        self._pipeline, self._replay = pipeline, replay
        self._stages = [stage for stage in pipeline.stages if (stage.name, "budget_ms") not in pinned]
        self.ms = self._minimums()

    def _minimums(self) -> Budgets:
        """Return each stage's minimum. Measured stages come first, and guessed or stated ones share the rest."""
        has_unlinked = bool(self._replay.unlinked)
        least_ms, *better = (
            {stage.name: self._needed_ms(stage, is_all_p99, is_roomy=is_roomy) for stage in self._stages}
            for is_all_p99, is_roomy in ((False, False), (has_unlinked, False), (has_unlinked, True))
        )
        unknown = [each for each in self._stages if each.upstream and not self._percentile(each.name, 1)]
        guess_ms = self._pipeline.budget_ms * min(_UNKNOWN_SHARE, _ALL_UNKNOWN_SHARE / max(len(unknown), 1))
        guesses_ms = {each.name: max(rounded(guess_ms), better[-1][each.name]) for each in unknown}
        if not self._fits(least_ms):
            return self._levelled(better[-1] | guesses_ms)
        for wanted_ms in better:
            least_ms = self._raised_in_turn(least_ms, wanted_ms)
        stated_ms = {s.name: s.budget_ms for s in self._stages if s.budget_ms and s.name not in self._replay.measured}
        tails_ms = {stage.name: self._needed_ms(stage, is_all_p99=True, is_roomy=True) for stage in self._stages}
        shared_ms = self._raised(self._raised_in_turn(least_ms, tails_ms), wanted_ms := guesses_ms | stated_ms)
        return least_ms | {name: shared_ms[name] for name in wanted_ms}

    def _raised_in_turn(self, times_ms: Budgets, wanted_ms: Budgets) -> Budgets:
        """Raise the budgets to the wanted ones, shortest first, each only if the total allows."""
        for name in sorted(wanted_ms, key=wanted_ms.__getitem__):
            times_ms = raised if self._fits(raised := times_ms | {name: wanted_ms[name]}) else times_ms
        return times_ms

    def _raised(self, times_ms: Budgets, wanted_ms: Budgets) -> Budgets:
        """Raise all budgets to the same share of the wanted ones, as far as the total allows."""

        def at(share: float) -> Budgets:
            lowered = {name: ms if share == 1 else rounded(share * ms, math.floor) for name, ms in wanted_ms.items()}
            return times_ms | {name: max(ms, times_ms[name]) for name, ms in lowered.items()}

        return at(1 if self._fits(at(1)) else highest(lambda share: self._fits(at(share)), 1))

    def _levelled(self, wanted_ms: Budgets) -> Budgets:
        """Lower the longest budgets until all fit. That leaves time over, which the search then hands out."""
        total_ms = self._pipeline.budget_ms
        level_ms = highest(lambda ms: self._fits({name: min(each, ms) for name, each in wanted_ms.items()}), total_ms)
        return {
            name: ms if ms <= level_ms else rounded(min(self._percentile(name, 0.5) or ms, level_ms / 2), math.floor)
            for name, ms in wanted_ms.items()
        }

    def _fits(self, times_ms: Budgets) -> bool:
        return chain_ms(self._pipeline, times_ms) < self._pipeline.budget_ms

    def _needed_ms(self, stage: Stage, is_all_p99: bool, *, is_roomy: bool) -> float:
        name, replay = stage.name, self._replay
        if stage.upstream is None:
            own_ms = rounded(max(float(numpy.quantile(replay.application_ms, 0.95)), _MIN_MS))
            return min(own_ms, stage.budget_ms or own_ms)
        if name in replay.measured or (name in replay.unlinked and replay.unlinked[name].ms.size >= FEWEST):
            time_ms = self._percentile(name, 0.99 if is_all_p99 or name in replay.unlinked else 0.95)
            # The gateway stops a call a little early, and a batch waits for its window.
            time_ms = 1.05 * time_ms + 1 if is_roomy else time_ms
        else:
            time_ms = self._percentile(name, 1) * (_RARE_HEADROOM if is_roomy else 1) or _MIN_MS
        wait_ms = max(stage.waits_ms.values(), default=0)  # a wait that the budget ends first would have no effect
        return rounded(max(time_ms + (stage.batch.window_ms if stage.batch else 0), 1.05 * wait_ms))

    def _percentile(self, stage: str, share: float) -> float:
        """Return a stage's percentile, or that of its unlinked calls if higher: first calls may be slower."""
        has_answers = not all(map(was_lost, self._replay.calls.get(stage, ())))  # errors' times say nothing
        known = self._replay.needs[stage] if has_answers else None, self._replay.unlinked.get(stage)
        return max((needs.percentile(share) for needs in known if needs is not None), default=0)

    def shortfalls(self, tuned: Pipeline) -> Iterator[str]:
        share = 0.99 if self._replay.unlinked else 0.95
        for stage in (each for each in tuned.stages if any(each.name == own.name for own in self._stages)):
            if stage.budget_ms and (time_ms := self._percentile(stage.name, share)) > stage.budget_ms:
                given, needed = show_ms(stage.budget_ms), show_ms(rounded(time_ms))
                yield f"{stage.name} gets {given} for a p{share * 100:g} of {needed}"
