"""The only place that knows the order of layers. Each stage's stack is built once, innermost first."""

import math
from dataclasses import dataclass, field
from functools import partial
from random import Random

from gateway.core.call import Call, Service
from gateway.core.priority import PRIORITIES
from gateway.dialects.http import Dialect
from gateway.fleet import Fleet, Part
from gateway.layers import stand_ins
from gateway.layers.abandon import count_abandoned
from gateway.layers.admit import admit
from gateway.layers.balance import balance, share
from gateway.layers.batch import batch
from gateway.layers.breaker import breaker
from gateway.layers.budget import budget
from gateway.layers.cache import Shelf, cache
from gateway.layers.coalesce import coalesce
from gateway.layers.dispatch import dispatch
from gateway.layers.door import Bottleneck, door
from gateway.layers.fallback import Lane, fallback
from gateway.layers.fan_out import Abouts, fan_out, first_shard
from gateway.layers.forward import forward
from gateway.layers.generate import Fitting, generate, measure_generation
from gateway.layers.hedge import hedge
from gateway.layers.intake import intake
from gateway.layers.observe import observe
from gateway.layers.receive import receive
from gateway.layers.retry import retry
from gateway.layers.rewrite import last_call, rename_model
from gateway.layers.settings import fields_of, fitting_of, patience_of, standard_of
from gateway.layers.timeout import Patience, timeout
from gateway.layers.timing import Timing, Wait
from gateway.plan.mechanisms import Step
from gateway.plan.schedule import StageTime, schedule
from gateway.plan.schema import Pipeline, Plan, Stage
from gateway.policy.breaker import Breaker
from gateway.policy.hedging import Hedging
from gateway.policy.outlook import Outlook
from gateway.policy.pace import Guess
from gateway.store.cache import Cache
from gateway.store.run import Reports
from gateway.store.runs import Runs


@dataclass(slots=True)
class Endpoint:
    pipeline: str
    stage: Stage
    time: StageTime
    observed: bool
    dialect: Dialect
    service: Service = field(init=False)
    outlooks: list[Outlook | None] = field(default_factory=list)  # along its chain; None where there is no limit
    # For /status and the metrics.
    breakers: list[tuple[str, Breaker]] = field(default_factory=list)
    hedging: list[Hedging] = field(default_factory=list)


class Stacks:
    """Every stage's stack, and the state that they share."""

    def __init__(self, plan: Plan, transport: Service, reports: Reports, luck: Random) -> None:
        self.plan = plan
        self.fleet = Fleet(plan, luck)
        self.cache = Cache(int(plan.limits.cache_mb * (1 << 20)))
        self.runs: dict[str, Runs] = {}
        self.endpoints: dict[str, dict[str, Endpoint]] = {}
        self._transport, self._luck = transport, luck
        for name, pipeline in plan.pipelines.items():
            self._add_pipeline(name, pipeline, reports)
        # Observe mode sends nothing of its own.
        enforced = (each.stage for stages in self.endpoints.values() for each in stages.values() if not each.observed)
        self.fleet.take_care_of((name for stage in enforced for name in stage.upstreams), transport)

    def _add_pipeline(self, name: str, pipeline: Pipeline, reports: Reports) -> None:
        times, run_s = schedule(pipeline).stages, pipeline.budget_ms / 1000
        last_stages = {stage for stage, time in times.items() if time.is_last}
        self.runs[name] = Runs(name, run_s, last_stages, reports)
        endpoints = self.endpoints[name] = {}
        for stage in (stage for stage in pipeline.stages if stage.upstream):
            dialect = self.fleet.by_upstream[stage.upstreams[0]][0].dialect
            endpoint = endpoints[stage.name] = Endpoint(
                name, stage, times[stage.name], pipeline.observes(stage), dialect
            )
            endpoint.service = self._observed(endpoint) if endpoint.observed else self._enforced(endpoint)
        bottlenecks = {
            key: Bottleneck(key, PRIORITIES[each.stage.priority], each.time, run_s, list(filter(None, each.outlooks)))
            for key, each in endpoints.items()
            if any(each.outlooks[-1:]) and each.time.depth and not each.stage.can_do_without
        }
        upstreams = [self.plan.upstreams[upstream] for stage in pipeline.stages for upstream in stage.upstreams]
        is_ranked = any(upstream.has_limit or upstream.forward for upstream in upstreams)
        for key, endpoint in endpoints.items():
            work = endpoint.service
            # Above the fallback chain, which would otherwise let a refused run go on.
            if is_ranked and not endpoint.observed:
                priority = PRIORITIES[endpoint.stage.priority]
                work = door(work, priority, endpoint.time.depth, bottlenecks.get(key), list(bottlenecks.values()))
            endpoint.service = self._fronted(endpoint, work)

    def _fronted(self, endpoint: Endpoint, work: Service) -> Service:
        stage, dialect, observed = endpoint.stage, endpoint.dialect, endpoint.observed
        # Above the fallback chain, which needs the body to answer in the shape that was asked for.
        work = intake(work, dialect, stage.idempotent)
        work = budget(work, endpoint.time, self.runs[endpoint.pipeline], until_first_token=stage.until == "first_token")

        upstream, sides = self.plan.upstreams[stage.upstreams[0]], self._sides(endpoint, stage.upstreams[0])
        side = first_shard(sides) if upstream.shards else sides[stage.upstreams[0]]
        if stage.model is not None and not observed:
            side = rename_model(side, dialect, stage.model)
        side_call_s = math.inf if observed else self.plan.limits.side_call_ms / 1000
        return dispatch(work, intake(side, dialect, []), dialect, upstream.allow, side_call_s)

    def _sides(self, endpoint: Endpoint, upstream: str) -> dict[str, Service]:
        side = receive(self._transport if endpoint.observed else timeout(self._transport, Patience()))
        parts = self.fleet.by_upstream[upstream]
        return {part.name: share(part.addressed(side), part.pool, only_usable=not endpoint.observed) for part in parts}

    def _enforced(self, endpoint: Endpoint) -> Service:
        stage, dialect, name = endpoint.stage, endpoint.dialect, f"{endpoint.pipeline}/{endpoint.stage.name}"
        caching = stage.caching
        shelf = Shelf(self.cache, dialect, name, caching.ttl_s, caching.stale_s) if caching else None
        primary = self._lane(endpoint, stage.upstreams[0], stage.model, fitting_of(stage))
        service = primary.service
        # Below the fallback chain, so that each waiter keeps its own deadline and its own way out.
        if shelf:
            is_sharded = bool(self.plan.upstreams[stage.upstreams[0]].shards)
            service = coalesce(service, dialect, reuses_answers=shelf.ttl_s > 0, is_sharded=is_sharded)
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
        timing, is_sharded = Timing(endpoint.dialect, fitting), bool(self.plan.upstreams[upstream].shards)
        # Each shard has all of the layers below, so that only a straggler is hedged.
        parts = {
            part.name: self._to_part(endpoint, part, Timing(part.dialect, fitting) if is_sharded else timing, fitting)
            for part in self.fleet.by_upstream[upstream]
        }
        service = self._joined(endpoint, upstream, parts, timing)
        return Lane(upstream, service if model is None else rename_model(service, endpoint.dialect, model), timing)

    def _joined(self, endpoint: Endpoint, name: str, parts: dict[str, Service], timing: Timing) -> Service:
        upstream = self.plan.upstreams[name]
        if not upstream.shards:
            return parts[name]
        ascending = None if upstream.order is None else upstream.order == "asc"
        search_of = partial(endpoint.dialect.search, fields=fields_of(upstream.merge), ascending=ascending)
        fewest = upstream.min_shards if upstream.min_shards and endpoint.stage.partial else len(parts)
        return fan_out(parts, fewest, search_of, Abouts(self._sides(endpoint, name)), timing)

    def _to_part(self, endpoint: Endpoint, part: Part, timing: Timing, fitting: Fitting) -> Service:
        stage, standard, gate = endpoint.stage, standard_of(endpoint.stage), part.gate
        service = self._attempt(stage, part, timing, fitting)
        # Above the balancer, so that a copy and a retry reach another replica.
        if settings := stage.hedge:
            after_s = settings.after_ms and settings.after_ms / 1000
            policies = {
                wait: Hedging(after_s, settings.quantile, settings.max_extra, standard.budget_s) for wait in Wait
            }
            endpoint.hedging += policies.values()
            service = hedge(service, policies, timing, gate)
        if stage.retry:
            service = retry(service, stage.retry.attempts, part.retry_budget, timing, self._luck)
        # Above both, so that a call queues once; and below the batch, which takes one slot.
        endpoint.outlooks.append(outlook := None if gate is None else Outlook(gate, standard.budget_s))
        if outlook:
            has_spare = part not in self.fleet.by_upstream[stage.upstreams[-1]] and not part.planned.shards
            service = admit(service, outlook, timing, standard, has_spare=has_spare)
        if stage.batch:

            def has_room(call: Call) -> bool:
                return gate is None or gate.has_room(call.trace.priority)

            service = batch(service, part.dialect, stage.batch.window_ms / 1000, stage.batch.max_size, timing, has_room)
        # It refuses before a call queues, and hears one verdict for each, after the cures have had their turn.
        if stage.breaker:
            state = Breaker(stage.breaker.window_s, stage.breaker.min_calls, stage.breaker.open_s, self._luck)
            endpoint.breakers.append((part.name, state))
            service = breaker(service, state, standard, part.name, queues=bool(gate or stage.batch))
        return service

    def _attempt(self, stage: Stage, part: Part, timing: Timing, fitting: Fitting) -> Service:
        service, dialect, standard = self._transport, part.dialect, standard_of(stage)
        if fields := part.planned.forward:
            service = forward(service, dialect, priority="priority" in fields, timeout="timeout" in fields)
        # Below all that acts, because a timer further out would look like the caller leaving, and nothing could be cut.
        service = receive(timeout(service, patience_of(stage)))
        if part.gate is not None:
            service = count_abandoned(service, dialect, part.gate, timing, standard.budget_s)
        # Below the balancer: the cap comes from the chosen replica's pace.
        service = part.addressed(generate(service, dialect, fitting, self.fleet.paces))
        return balance(service, dialect, part.pool, timing, standard)

    def _observed(self, endpoint: Endpoint) -> Service:
        stage, dialect, upstream = endpoint.stage, endpoint.dialect, endpoint.stage.upstreams[0]
        measured = measure_generation(receive(self._transport), dialect, fitting_of(stage), self.fleet.paces)
        parts = {
            p.name: share(p.addressed(measured), p.pool, only_usable=False) for p in self.fleet.by_upstream[upstream]
        }
        service = self._joined(endpoint, upstream, parts, Timing(dialect, fitting_of(stage)))
        instant = [step for step in stage.chain if step == "skip" or (not isinstance(step, str) and step.static)]
        chain = [each for step in instant if not isinstance(each := self._step(endpoint, step, None), Lane)]
        return observe(service, chain, len(stage.upstreams) > 1, patience_of(stage))
