"""Gives a call its priority, and refuses a new run that a later stage would only shed after others had worked on it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gateway.core import PRIORITIES, Call, Priority, Reply, Service, Trace, now
from gateway.core.failures import Shed
from gateway.core.registry import Owner
from gateway.core.tenant import Tenant
from gateway.layers.admission.concurrency_limit import queue_forecast_of
from gateway.layers.admission.queue import Rank
from gateway.layers.admission.queue_forecast import QueueForecast
from gateway.layers.admission.run_rate import RunRate
from gateway.layers.deadline import budget_headers
from gateway.layers.site import Site
from gateway.plan.compile import StageSpec
from gateway.plan.schedule import StageTime
from gateway.runs.result import Result, service_of


class Bottleneck:
    """A stage that no run can do without, and whose last upstream has a limit."""

    def __init__(
        self, name: str, priority: Priority, time: StageTime, run_s: float, chain: Sequence[QueueForecast]
    ) -> None:
        self.name, (*self._earlier, self.queue_forecast) = name, chain
        self._priority, self._depth = priority, time.depth
        self._limiters = {queue_forecast.limiter for queue_forecast in chain}
        self._rates = {each: RunRate(time.before_ms / 1000, run_s) for each in Priority}

    def would_shed(self, asked: Priority, tenant: Tenant) -> bool:
        priority = max(asked, self._priority)
        self._rates[priority].saw_run()
        rank = Rank.of(priority, self._depth, tenant)
        earlier_upstreams = (each.would_take(rank, now()) for each in self._earlier)
        if self.queue_forecast.is_crowded(rank, now()) and not any(earlier_upstreams):
            self.queue_forecast.saw_turned_away(rank, now())
            return True
        return self._rates[priority].is_exceeded(now(), tenant, self.queue_forecast.shortfall(rank, now()))

    def expect(self, asked: Priority, tenant: Tenant) -> None:
        priority, forecast = max(asked, self._priority), self.queue_forecast
        hold_s = forecast.limiter.queue.shares[priority].hold_s(tenant, now()) or forecast.work_s(now()) or 1
        self._rates[priority].admit(now(), tenant, hold_s)

    def saw(self, trace: Trace) -> None:
        """Learns from a call of this stage that has finished."""
        priority, is_lost = trace.context.priority, trace.met_limit and service_of(trace) == Result.FAILED
        if is_lost or trace.context.attempts:
            busy_s = sum(limiter.busy_s(priority, now()) for limiter in self._limiters)
            slots = sum(limiter.size_for(priority) for limiter in self._limiters)
            self._rates[priority].saw(now(), trace.run_started_at, busy_s, slots, lost=is_lost)


def _bottleneck(site: Site, stage: StageSpec) -> Bottleneck | None:
    routes = [replace(site, stage=stage, route=route) for route in stage.routes]
    chain = [queue_forecast_of(replace(route, shard=each)) for route in routes for each in route.replica_sets]
    if stage.observed or chain[-1] is None or not (stage.time and stage.time.depth) or stage.planned.can_do_without:
        return None
    name, priority, run_s = stage.planned.name, PRIORITIES[stage.planned.priority], site.pipeline.budget_s
    settings = priority, stage.time, run_s, tuple(filter(None, chain))
    make = partial(Bottleneck, name, *settings)
    return site.shared.registry.get("bottleneck", Owner(stage.pipeline, name), make, settings)


def admit_runs(site: Site) -> Service:
    inner, planned, own = site.inner(), PRIORITIES[site.stage.planned.priority], _bottleneck(site, site.stage)
    # A run is refused at its first stage, and not at its entry call.
    stages = site.pipeline.stages.values() if site.stage.time else ()
    later = [bottleneck for stage in stages if (bottleneck := _bottleneck(site, stage))]

    async def admitted(call: Call) -> Reply:
        trace, asked = call.trace, budget_headers.priority(call.request.headers)
        call.context.priority, trace.is_ranked = max(asked, planned), True
        if not call.context.progress:
            if saturated := [stage for stage in later if stage.would_shed(asked, call.context.tenant)]:
                full = saturated[0]
                name = full.queue_forecast.limiter.name
                cause = f"No new run is let in: {name} is overloaded, and stage {full.name} needs it."
                trace.decide("refuse_run", cause)
                raise Shed("later_stage_overloaded", cause, full.queue_forecast.work_s(now()))
            for stage in later:
                stage.expect(asked, call.context.tenant)
        if own is not None:
            trace.on_finish(own.saw)
        return await inner(call)

    return admitted if site.pipeline.has_priorities else inner
