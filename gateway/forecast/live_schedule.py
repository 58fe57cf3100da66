"""A pipeline's schedule as it stands now. It learns from calls, and keeps each stage's `StageBudget` up to date."""

from collections.abc import Mapping

from gateway.core import Outcome, Trace, now
from gateway.forecast.recent_times import RecentTimes
from gateway.plan.compile import PipelineSpec, StageBudget
from gateway.plan.schedule import Schedule, schedule
from gateway.plan.schema.plan import Plan

_CALLERS_DOING = Outcome.CANCELLED, Outcome.REJECTED
_ABOUT_ITS_RESERVE = 1.5  # chosen: a call that had more was not held back by its reserve


class LiveSchedule:
    """It outlives a reload, so that a call which ends after one cannot bring the old plan back."""

    current: Schedule

    def follow(
        self,
        plan: Plan,
        name: str,
        spec: PipelineSpec,
        budgets: Mapping[str, StageBudget],
        times: Mapping[str, RecentTimes],
    ) -> None:
        self._pipeline, self._upstreams = plan.pipelines[name], plan.upstreams
        self._spec, self._budgets, self._times = spec, budgets, times
        self._update()
        # The application's time before a call belongs to the stages without an upstream that the call waits for.
        self._reserved_before = {
            stage: [each for each in awaited if each not in spec.stages]
            for stage, awaited in self.current.waits_for.items()
        }

    def saw_route(self, stage: str, *, generates: bool) -> None:
        if stage in self._times and self._times[stage].saw_route(generates=generates):
            self._update()

    def saw_call(self, gap_s: float | None, trace: Trace) -> None:
        """Learns from a finished call. `gap_s` is the application's own time just before it, if that is known."""
        stage, is_new = trace.context.stage, False
        if stage not in self._times or not trace.context.attempts or trace.outcome in _CALLERS_DOING:
            return
        reserved, at = self._reserved_before[stage], now()
        for each in reserved:
            if gap_s is not None and self.current.stages[each].is_auto:
                is_new |= self._times[each].saw(at, gap_s, is_answered=True)
        if (time := self.current.stages[stage]).is_auto:
            # With no stage for it, the gap would come out of the time that was left for this one.
            took_s = trace.elapsed_s + (0 if reserved else gap_s or 0)
            is_answered = trace.outcome is Outcome.OK and trace.status < 400
            is_new |= self._times[stage].saw(at, took_s, is_answered=is_answered)
            was_short = trace.context.allowance_s * 1000 <= _ABOUT_ITS_RESERVE * (time.budget_ms or 0)
            if was_short and time.waits() and (is_answered or trace.outcome is Outcome.TIMEOUT):
                is_new |= self._times[stage].saw_when_short(took_s, timed_out=not is_answered)
        if is_new:
            self._update()

    def _update(self) -> None:
        measured = {stage: times.measured for stage, times in self._times.items()}
        self.current = schedule(self._pipeline, self._upstreams, measured)
        for stage, budget in self._budgets.items():
            budget.follow(self._spec.stages[stage], self.current)
