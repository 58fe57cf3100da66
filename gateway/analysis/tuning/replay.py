"""Replays logged runs under other budgets, vectorised over the runs."""

from collections.abc import Mapping
from random import Random
from statistics import median
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from gateway.analysis.calls import Logged
from gateway.analysis.runs import LoggedRun, is_let_down
from gateway.analysis.tuning.censored_times import Needs, Times, needs_of, was_lost
from gateway.forecast.recent_times import USUAL, reserve_ms
from gateway.plan.auto_budgets import Measured
from gateway.plan.schedule import Schedule, StageTime, schedule
from gateway.plan.schema.pipeline import Pipeline, Stage
from gateway.plan.schema.upstream import Upstream
from gateway.runs.result import Result

MAX_CALLS = 64  # of one run; chosen: bounds the time of a replay, which takes a step for each
FEWEST = 20  # runs, or calls to one stage; chosen: the fewest in which a p95 is not the maximum

Flags = NDArray[numpy.bool_]


class _Step(NamedTuple):
    call: Logged
    waits: bool  # for all calls before it; otherwise it runs beside them
    gap_ms: float  # the application's own time


class _Column(NamedTuple):
    """The nth calls of those runs that have so many, which are the first rows."""

    stage: NDArray[numpy.int64]
    waits: Flags
    gap_ms: Times
    need_ms: Times
    useful_ms: Times  # with this much it has some text to end with
    is_lost: Flags
    is_failed: Flags


class Outcomes(NamedTuple):
    elapsed_ms: Times
    is_degraded: Flags  # shortened, failed or late
    is_missed: Flags  # failed or late
    degraded_calls: int


class StageTimes:
    """The `StageTime`s of a pipeline as arrays, each with a value for each stage."""

    def __init__(self, times: list[StageTime]) -> None:
        rows = [(t.budget_ms or numpy.nan, t.min_ms, t.max_ms, t.later_ms, t.need_ms, t.optional) for t in times]
        self._budget_ms, min_ms, self._max_ms, self._later_ms, self._need_ms, optional = numpy.array(rows, float).T
        self.unlinked_ms = numpy.array([time.unlinked_ms or numpy.nan for time in times])
        self._waits = numpy.array([time.waits() for time in times])
        self._late_max_ms = numpy.where(self._waits, self._max_ms, self._budget_ms)
        self._fair_share = numpy.where(optional, 0, min_ms / numpy.maximum(min_ms + self._need_ms, 1e-9))

    def allowances_ms(self, stage: NDArray[numpy.int64], remaining_ms: Times) -> Times:
        """Compute `StageTime.allowance_ms` for many calls at once. A test holds the two equal."""
        budget_ms, spare_ms = self._budget_ms[stage], remaining_ms - self._later_ms[stage]
        fair_ms = remaining_ms * self._fair_share[stage]
        late_ms = numpy.minimum(self._late_max_ms[stage], numpy.maximum(remaining_ms - self._need_ms[stage], fair_ms))
        takes_spare = (spare_ms >= budget_ms) & ~self._waits[stage]
        allowance_ms = numpy.where(takes_spare, numpy.minimum(self._max_ms[stage], spare_ms), late_ms)
        allowed_ms: Times = numpy.maximum(numpy.where(numpy.isnan(budget_ms), spare_ms, allowance_ms), 0)
        return allowed_ms


class Replay:
    def __init__(self, pipeline: Pipeline, upstreams: Mapping[str, Upstream], sample: list[LoggedRun]) -> None:
        """`sample` must hold at least one call to a stage of `pipeline`."""
        self._upstreams = upstreams
        self._stages = {stage.name: stage for stage in pipeline.stages if stage.upstream}
        linked = [run for run in sample if run.is_linked and any(call.stage in self._stages for call in run.calls)]
        alone = [call for run in sample if not run.is_linked for call in run.calls if call.stage in self._stages]
        self.is_linked = len(linked) >= FEWEST or not alone
        runs = self._completed(linked) if self.is_linked else self._made_up(sample)
        runs.sort(key=lambda run: -len(run[0]))
        self.runs = len(runs)
        # What had been spent before its first call is spent under any budget.
        self.had_ms = numpy.array([pipeline.budget_ms - spent_ms for _, spent_ms, _ in runs])
        self._last_ms = numpy.array([last_ms for *_, last_ms in runs])
        self.calls = {name: [s.call for run in runs for s in run[0] if s.call.stage == name] for name in self._stages}
        rng = numpy.random.default_rng(1)
        self.needs: dict[str, Needs] = {name: needs_of(calls, rng) for name, calls in self.calls.items() if calls}
        # The times of errors say nothing of what a stage needs.
        self.measured = {name for name, calls in self.calls.items() if sum(not was_lost(c) for c in calls) >= FEWEST}
        unlinked = [call for run in sample for call in run.calls if not (call.is_linked or was_lost(call))]
        by_stage = {name: [call for call in unlinked if call.stage == name] for name in self._stages}
        self.unlinked = {name: needs_of(calls, rng) for name, calls in by_stage.items() if calls}
        self._columns = self._tabled([steps for steps, *_ in runs])
        self.application_ms = self.under(None, only_application=True).elapsed_ms
        self.unhurried = self.under(None)
        self._learned = {stage.name: self._as_learned(stage) for stage in pipeline.stages}

    def schedule(self, pipeline: Pipeline) -> Schedule:
        """Return the pipeline's schedule, with the auto budgets that a gateway would learn from these calls."""
        return schedule(pipeline, self._upstreams, self._learned)

    def planned(self, pipeline: Pipeline) -> Schedule:
        """Return the schedule by which `check` judges the pipeline, before any call."""
        return schedule(pipeline, self._upstreams)

    def _as_learned(self, stage: Stage) -> Measured:
        if stage.upstream is None:
            own_ms = reserve_ms((self.application_ms / 1000).tolist())
            return Measured(own_ms, own_ms, own_ms, doubt=0)
        if stage.name not in self.measured:
            return Measured()
        calls = self.calls[stage.name]
        answered_ms = reserve_ms(call.elapsed_ms / 1000 for call in calls if call.result is Result.WHOLE)
        times_s = (self.needs[stage.name].usable_ms / 1000).tolist()
        at_least_ms, usual_ms = reserve_ms(times_s), reserve_ms(times_s, USUAL)
        return Measured(answered_ms, at_least_ms, usual_ms, doubt=0, generates=any(call.tokens for call in calls))

    def generates(self, stage: Stage) -> bool:
        """Return whether the stage generates text within its allowance, so that its time depends on the length."""
        return stage.until == "end" and any(call.tokens for call in self.calls[stage.name][:200])

    def pace_ms(self, stage: Stage) -> tuple[float, float] | None:
        """Return the stage's time per token and its time to the first token, if the logs show them."""
        own = [call for call in self.calls[stage.name] if call.tokens and call.outcome in ("ok", "partial")]
        paces_ms = [call.ms_per_token for call in own if call.ms_per_token]
        waits_ms = [call.first_token_ms - (call.queue_ms or 0) for call in own if call.first_token_ms]
        if paces_ms and waits_ms:
            return median(paces_ms), median(waits_ms)
        sizes = numpy.array([call.tokens or 0 for call in own])
        if len(set(sizes.tolist())) < 5:
            return None
        slope, start = numpy.polyfit(sizes - 1, [call.elapsed_ms for call in own], 1)  # they were not streamed
        return float(slope), float(start)

    def _steps(self, run: LoggedRun) -> list[_Step]:
        steps: list[_Step] = []
        began_ms, ended_ms = run.start_ms, run.start_ms
        for call in [call for call in run.calls if call.stage in self._stages and call.is_charged][:MAX_CALLS]:
            waits = not steps or call.start_ms >= ended_ms - min(1, call.elapsed_ms / 2)
            began_ms = ended_ms if waits else began_ms
            steps.append(_Step(call, waits, max(call.start_ms - began_ms, 0)))
            ended_ms = max(ended_ms, call.end_ms)
        return steps

    def _completed(self, runs: list[LoggedRun]) -> list[tuple[list[_Step], float, float]]:
        """Return the runs' steps. A run that a timeout ended is completed with the later steps of another run."""
        order, rng, completed = list(self._stages), Random(1), []
        stepped = [self._steps(run) for run in runs]
        donors = [steps for steps in stepped if steps[-1].call.result is not Result.FAILED]
        for run, steps in zip(runs, stepped, strict=True):
            last = steps[-1].call
            if last.result is Result.FAILED and donors and not was_lost(last):
                later = order[order.index(last.stage) + 1 :]
                steps = [*steps, *(step for step in rng.choice(donors) if step.call.stage in later)][:MAX_CALLS]
            after_ms = max(run.start_ms + run.elapsed_ms - max(call.end_ms for call in run.calls), 0)
            completed.append((steps, run.spent_ms, after_ms))
        return completed

    def _made_up(self, sample: list[LoggedRun]) -> list[tuple[list[_Step], float, float]]:
        """Combine unlinked calls into synthetic runs, with one call from each stage."""
        by_stage = [[call for run in sample for call in run.calls if call.stage == name] for name in self._stages]
        by_stage = list(filter(None, by_stage))
        count = max(map(len, by_stage))
        return [([_Step(calls[n % len(calls)], True, 0) for calls in by_stage], 0, 0) for n in range(count)]

    def _tabled(self, runs: list[list[_Step]]) -> list[_Column]:
        position = {name: n for n, name in enumerate(self._stages)}
        upcoming = {name: iter(needs.ms.tolist()) for name, needs in self.needs.items()}
        rows: list[list[tuple[object, ...]]] = [[] for _ in runs[0]]
        for steps in runs:
            for column, (call, waits, gap_ms) in zip(rows, steps, strict=False):
                stage = self._stages[call.stage]
                is_silent = (call.first_token_ms or 0) - (call.queue_ms or 0) > (stage.first_token_ms or numpy.inf)
                is_lost, useful_ms = is_silent or was_lost(call), _useful_ms(stage, call)
                is_failed = not has_fallback(stage) if is_silent else is_lost and is_let_down(call)
                need_ms = next(upcoming[call.stage])
                column.append((position[call.stage], waits, gap_ms, need_ms, useful_ms, is_lost, is_failed))
        return [_Column(*map(numpy.array, zip(*column, strict=True))) for column in rows]

    def under(self, pipeline: Pipeline | None, *, only_application: bool = False) -> Outcomes:
        """Replay the runs with every stage enforcing `pipeline`'s budgets, or with no limits if it is None."""
        times = None if pipeline is None else self.schedule(pipeline).stages
        stages = None if times is None else StageTimes([times[name] for name in self._stages])
        can_fall_back = numpy.array(list(map(has_fallback, self._stages.values())))
        began_ms, ended_ms = numpy.zeros(self.runs), numpy.zeros(self.runs)
        is_degraded, is_failed, degraded_calls = numpy.zeros(self.runs, bool), numpy.zeros(self.runs, bool), 0
        for column in self._columns:
            rows = slice(len(column.stage))
            began_ms[rows] = numpy.where(column.waits, ended_ms[rows], began_ms[rows])
            start_ms, took_ms = began_ms[rows] + column.gap_ms, column.need_ms * (not only_application)
            if stages is not None:
                allowed_ms = stages.allowances_ms(column.stage, self.had_ms[rows] - start_ms)
                if not self.is_linked:
                    unlinked_ms = stages.unlinked_ms[column.stage]
                    allowed_ms = numpy.where(numpy.isnan(unlinked_ms), allowed_ms, unlinked_ms)
                # The gateway stops a little early, so that the answer has left in time.
                allowed_ms -= numpy.minimum(numpy.minimum(1 + allowed_ms / 100, allowed_ms / 10), 4)
                is_stopped, took_ms = took_ms > allowed_ms, numpy.minimum(took_ms, allowed_ms)
                is_degraded[rows] |= is_stopped
                is_failed[rows] |= is_stopped & (allowed_ms < column.useful_ms) & ~can_fall_back[column.stage]
                degraded_calls += int(is_stopped.sum())
            is_degraded[rows] |= column.is_lost
            is_failed[rows] |= column.is_failed
            ended_ms[rows] = numpy.maximum(ended_ms[rows], start_ms + took_ms)
        is_late = (elapsed_ms := ended_ms + self._last_ms) > self.had_ms
        return Outcomes(elapsed_ms, is_degraded | is_late, is_failed | is_late, degraded_calls)


def has_fallback(stage: Stage) -> bool:
    return stage.can_do_without or len(stage.upstreams) > 1


def _useful_ms(stage: Stage, call: Logged) -> float:
    if not (stage.partial and stage.until == "end" and (call.tokens or call.outcome == "partial")):
        return numpy.inf
    fewest = stage.tokens.min if stage.tokens else 1
    if call.first_token_ms is None:  # observed, and not streamed
        return call.elapsed_ms * min(0.1 + fewest / (call.tokens or 10), 1)
    return call.first_token_ms + (fewest - 1) * (call.ms_per_token or 0)
