"""Gives a call its priority, and refuses a new run that a later stage would only shed after others had worked on it."""

from collections.abc import Sequence

from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.failures import Shed
from gateway.core.priority import Priority
from gateway.core.reply import Reply
from gateway.core.trace import Trace
from gateway.layers.admission.queue import Rank
from gateway.layers.admission.queue_forecast import QueueForecast
from gateway.layers.admission.run_rate import RunRate
from gateway.layers.deadline import budget_headers
from gateway.plan.schedule import StageTime
from gateway.runs.result import Result, service_of


class Bottleneck:
    """A stage that no run can do without, and whose last upstream has a limit."""

    def __init__(
        self, name: str, priority: Priority, time: StageTime, run_s: float, chain: Sequence[QueueForecast]
    ) -> None:
        self.name, (*self._earlier, self.queue_forecast) = name, chain
        self._priority, self._depth, self._limiters = (
            priority,
            time.depth,
            {queue_forecast.limiter for queue_forecast in chain},
        )
        self._rates = {each: RunRate(time.before_ms / 1000, run_s) for each in Priority}

    def would_shed(self, asked: Priority) -> bool:
        priority = max(asked, self._priority)
        self._rates[priority].saw_run()
        rank = Rank.of(priority, self._depth)
        if self.queue_forecast.is_crowded(rank, now()) and not any(
            each.would_take(rank, now()) for each in self._earlier
        ):
            self.queue_forecast.saw_turned_away(priority, now())
            return True
        return self._rates[priority].is_shut(now())

    def expect(self, asked: Priority) -> None:
        self._rates[max(asked, self._priority)].let_in(now())

    def saw(self, trace: Trace) -> None:
        is_lost = service_of(trace) == Result.FAILED and trace.has_decided("shed", "queued")
        if is_lost or trace.attempts:
            busy_s = sum(limiter.busy_s(trace.priority, now()) for limiter in self._limiters)
            slots = sum(limiter.size_for(trace.priority) for limiter in self._limiters)
            self._rates[trace.priority].saw(now(), trace.run_started_at, busy_s, slots, lost=is_lost)


def door(inner: Service, priority: Priority, depth: int, own: Bottleneck | None, later: list[Bottleneck]) -> Service:
    """`depth` counts the stages that are called before this one."""

    async def let_in(call: Call) -> Reply:
        trace, asked = call.trace, budget_headers.priority(call.headers)
        trace.priority, trace.progress = max(asked, priority), max(trace.progress, depth)
        trace.is_ranked = True
        if not trace.progress:
            if saturated := [stage for stage in later if stage.would_shed(asked)]:
                full = saturated[0]
                name = full.queue_forecast.limiter.name
                cause = f"No new run is let in: {name} is overloaded, and stage {full.name} needs it."
                trace.decide("refuse_run", cause)
                raise Shed("later_stage_overloaded", cause, full.queue_forecast.work_s(now()))
            for stage in later:
                stage.expect(asked)
        if own is not None:
            trace.on_finish.append(lambda: own.saw(trace))
        return await inner(call)

    return let_in
