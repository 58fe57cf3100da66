"""The only place that knows the order of layers. Each stage's stack is built once, innermost first."""

import asyncio
import math
from dataclasses import dataclass, field
from random import Random

from gateway.core.call import Replica, Service
from gateway.dialects import DIALECTS
from gateway.dialects.http import Dialect
from gateway.layers import stand_ins
from gateway.layers.address import address
from gateway.layers.balance import balance, share
from gateway.layers.breaker import breaker
from gateway.layers.budget import budget
from gateway.layers.cache import Shelf, cache
from gateway.layers.coalesce import coalesce
from gateway.layers.dispatch import dispatch
from gateway.layers.fallback import Lane, fallback
from gateway.layers.generate import Fitting, generate, measure_generation
from gateway.layers.hedge import hedge
from gateway.layers.intake import intake
from gateway.layers.observe import observe
from gateway.layers.receive import receive
from gateway.layers.retry import retry
from gateway.layers.rewrite import last_call, rename_model
from gateway.layers.settings import fitting_of, patience_of, standard_of
from gateway.layers.timeout import Patience, timeout
from gateway.layers.timing import Timing, Wait
from gateway.layers.upkeep import Care, Upkeep
from gateway.plan.mechanisms import Health, Step
from gateway.plan.schedule import StageTime, schedule
from gateway.plan.schema import Plan, Stage
from gateway.policy.breaker import Breaker
from gateway.policy.hedging import Hedging
from gateway.policy.pace import Guess, Paces
from gateway.policy.pool import Pool
from gateway.policy.retry_budget import RetryBudget
from gateway.store.cache import Cache
from gateway.store.run import Reports
from gateway.store.runs import Runs


@dataclass(slots=True)
class Endpoint:
    pipeline: str
    stage: Stage
    observed: bool
    dialect: Dialect
    service: Service = field(init=False)
    # For /status and the metrics.
    breakers: list[tuple[str, Breaker]] = field(default_factory=list)
    hedging: dict[Wait, Hedging] = field(default_factory=dict)


class Stacks:
    """Every stage's stack, and the state that they share."""

    def __init__(self, plan: Plan, transport: Service, reports: Reports, luck: Random) -> None:
        self.plan = plan
        self.pools = {
            name: Pool([Replica(name, url) for url in dict.fromkeys(upstream.urls)], upstream.ramp_s, luck)
            for name, upstream in plan.upstreams.items()
        }
        self.paces = {replica: Paces() for pool in self.pools.values() for replica in pool.replicas}
        self.cache = Cache(int(plan.limits.cache_mb * (1 << 20)))
        self.runs: dict[str, Runs] = {}
        self.endpoints: dict[str, dict[str, Endpoint]] = {name: {} for name in plan.pipelines}
        self._transport, self._luck = transport, luck
        self._retry_budgets = {name: RetryBudget() for name in plan.upstreams}
        for name, pipeline in plan.pipelines.items():
            times = schedule(pipeline).stages
            last_stages = {stage for stage, time in times.items() if time.is_last}
            self.runs[name] = Runs(name, pipeline.budget_ms / 1000, last_stages, reports)
            for stage in pipeline.stages:
                if stage.upstream is not None:
                    endpoint = Endpoint(name, stage, pipeline.observes(stage), self._dialect(stage.upstream))
                    endpoint.service = self._stack(endpoint, stage.upstream, times[stage.name])
                    self.endpoints[name][stage.name] = endpoint
        # Observe mode sends nothing of its own.
        enforced = (each.stage for stages in self.endpoints.values() for each in stages.values() if not each.observed)
        names = dict.fromkeys(name for stage in enforced for name in stage.upstreams)
        self._upkeeps = [upkeep for name in names for upkeep in self._upkeeps_of(name)]

    async def look_after_replicas(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for upkeep in self._upkeeps:
                tasks.create_task(upkeep.run())

    def _stack(self, endpoint: Endpoint, upstream: str, time: StageTime) -> Service:
        stage, dialect, observed = endpoint.stage, endpoint.dialect, endpoint.observed
        work = self._observed(endpoint, upstream) if observed else self._enforced(endpoint, upstream)
        # Above the fallback chain, which needs the body to answer in the shape that was asked for.
        work = intake(work, dialect, stage.idempotent)
        work = budget(work, time, self.runs[endpoint.pipeline], until_first_token=stage.until == "first_token")

        side = receive(self._transport if observed else timeout(self._transport, Patience()))
        side = share(self._addressed(side, upstream), self.pools[upstream], only_usable=not observed)
        if stage.model is not None and not observed:
            side = rename_model(side, dialect, stage.model)
        side_call_s = math.inf if observed else self.plan.limits.side_call_ms / 1000
        return dispatch(work, intake(side, dialect, []), dialect, self.plan.upstreams[upstream].allow, side_call_s)

    def _enforced(self, endpoint: Endpoint, upstream: str) -> Service:
        stage, dialect, name = endpoint.stage, endpoint.dialect, f"{endpoint.pipeline}/{endpoint.stage.name}"
        caching = stage.caching
        shelf = Shelf(self.cache, dialect, name, caching.ttl_s, caching.stale_s) if caching else None
        primary = self._lane(endpoint, upstream, stage.model, fitting_of(stage))
        service = primary.service
        # Below the fallback chain, so that each waiter keeps its own deadline and its own way out.
        if shelf:
            service = coalesce(service, dialect, reuses_answers=shelf.ttl_s > 0)
        # Catches every failure below.
        if stage.chain:
            steps = [self._step(endpoint, step, shelf) for step in stage.chain]
            service = fallback(primary._replace(service=service), steps)
        if stage.last_call_ms is not None:
            service = last_call(service, dialect, stage.last_call_ms / 1000)
        # Above every edit, so that its key is the request as the caller made it.
        return cache(service, shelf) if shelf else service

    def _step(self, endpoint: Endpoint, step: Step, shelf: Shelf | None) -> Lane | stand_ins.StandIn:
        if isinstance(step, str):
            return stand_ins.cached(shelf) if shelf and step == "cache" else stand_ins.skip(endpoint.dialect)
        if step.static is not None:
            return stand_ins.static(endpoint.dialect, step.static)
        assert step.upstream is not None
        fitting = fitting_of(endpoint.stage)._replace(guess=Guess())  # the guesses are about the primary
        return self._lane(endpoint, step.upstream, step.model or endpoint.stage.model, fitting)

    def _lane(self, endpoint: Endpoint, upstream: str, model: str | None, fitting: Fitting) -> Lane:
        stage, dialect, standard = endpoint.stage, endpoint.dialect, standard_of(endpoint.stage)
        timing = Timing(dialect, fitting)
        # Innermost, because a timer further out would look like the caller leaving, and nothing could be cut.
        service = receive(timeout(self._transport, patience_of(stage)))
        # Below the balancer: the cap comes from the chosen replica's pace.
        service = self._addressed(generate(service, dialect, fitting, self.paces), upstream)
        service = balance(service, dialect, self.pools[upstream], timing, standard)
        # Above the balancer, so that a copy and a retry reach another replica.
        if settings := stage.hedge:
            after_s = settings.after_ms and settings.after_ms / 1000
            policies = {
                wait: Hedging(after_s, settings.quantile, settings.max_extra, standard.budget_s) for wait in Wait
            }
            endpoint.hedging = endpoint.hedging or policies
            service = hedge(service, policies, timing)
        if stage.retry:
            service = retry(service, stage.retry.attempts, self._retry_budgets[upstream], timing, self._luck)
        # Above both, so that it hears one verdict for each call, after the cures have had their turn.
        if stage.breaker:
            state = Breaker(stage.breaker.window_s, stage.breaker.min_calls, stage.breaker.open_s, self._luck)
            endpoint.breakers.append((upstream, state))
            service = breaker(service, state, standard, upstream)
        return Lane(upstream, service if model is None else rename_model(service, dialect, model), timing)

    def _observed(self, endpoint: Endpoint, upstream: str) -> Service:
        stage, dialect = endpoint.stage, endpoint.dialect
        service = measure_generation(receive(self._transport), dialect, fitting_of(stage), self.paces)
        service = share(self._addressed(service, upstream), self.pools[upstream], only_usable=False)
        instant = [step for step in stage.chain if step == "skip" or (not isinstance(step, str) and step.static)]
        chain = [each for step in instant if not isinstance(each := self._step(endpoint, step, None), Lane)]
        return observe(service, chain, len(stage.upstreams) > 1, patience_of(stage))

    def _upkeeps_of(self, name: str) -> list[Upkeep]:
        upstream, pool = self.plan.upstreams[name], self.pools[name]
        health = upstream.health or Health()
        path = (health.path or self._dialect(name).health_path) if upstream.health else None
        care = Care(path, health.path is not None, health.interval_s, upstream.warm_up, upstream.keep_warm_s)
        send = self._addressed(receive(timeout(self._transport, Patience())), name)
        return [Upkeep(send, pool, replica, care) for replica in pool.replicas]

    def _addressed(self, service: Service, upstream: str) -> Service:
        return address(service, self._dialect(upstream), self.pools[upstream], self.plan.upstreams[upstream].headers)

    def _dialect(self, upstream: str) -> Dialect:
        return DIALECTS[self.plan.upstreams[upstream].kind]
