"""The only place that knows the order of layers. Each stage's stack is built once, innermost first."""

import math
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import NamedTuple

from gateway.core.call import Call, Service
from gateway.core.priority import PRIORITIES
from gateway.core.registry import Kept
from gateway.forecast.forecast import Timing, Wait
from gateway.forecast.pace import Guess
from gateway.layers.admission.concurrency_limit import admit
from gateway.layers.admission.cpu_shedding import Relief
from gateway.layers.admission.orphaned_work import count_abandoned
from gateway.layers.admission.queue_forecast import Outlook
from gateway.layers.admission.run_admission import Bottleneck, door
from gateway.layers.batching.batch import Server, batch
from gateway.layers.buffering.buffer_request import intake
from gateway.layers.buffering.buffer_response import receive
from gateway.layers.buffering.error_bodies import check_bodies
from gateway.layers.caching.cache import Shelf, cache
from gateway.layers.caching.coalesce import coalesce
from gateway.layers.deadline.budget import budget
from gateway.layers.deadline.entry import entry
from gateway.layers.deadline.forward import forward
from gateway.layers.deadline.observe import observe
from gateway.layers.deadline.timeout import Patience, timeout
from gateway.layers.generation import Fitting, generate, measure_generation
from gateway.layers.generation.detect_events import detect_events
from gateway.layers.resilience import local_fallbacks as stand_ins
from gateway.layers.resilience.breaker import breaker
from gateway.layers.resilience.breaker_state import Breaker
from gateway.layers.resilience.fallback import Lane, fallback
from gateway.layers.resilience.hedge import hedge
from gateway.layers.resilience.hedge_policy import Hedging
from gateway.layers.resilience.retry import retry
from gateway.layers.routing.balance import balance, share
from gateway.layers.routing.dispatch import dispatch, keep_models_loaded
from gateway.layers.routing.model import last_call, rename_model
from gateway.layers.routing.peak_ewma import Choice
from gateway.layers.routing.redirects import redirects
from gateway.layers.routing.shards import Abouts, fan_out, side_of_shards
from gateway.layers.routing.stored_state import Spare, any_upstream, follow_to_spares
from gateway.plan.compile import fewest_shards, fields_of, fitting_of, patience_of, standard_of
from gateway.plan.schedule import schedule
from gateway.plan.schema.mechanisms import Step
from gateway.plan.schema.plan import Pipeline, Plan, Stage
from gateway.protocols.http.protocol import Dialect
from gateway.runs.run import Reports
from gateway.runs.table import Runs
from gateway.upstreams.replica_sets import Fleet, Part
from gateway.store.cache import Cache
from gateway.store.shared_cache import SharedCache
from gateway.store.sharing import Sharing
from gateway.upstreams.discovery import Resolve, resolve


@dataclass(slots=True)
class Endpoint:
    pipeline: str
    budget_s: float  # the pipeline's
    stage: Stage
    observed: bool
    dialect: Dialect
    service: Service = field(init=False)
    outlooks: list[Outlook | None] = field(default_factory=list)  # along its chain; None where there is no limit
    # For /status and the metrics.
    breakers: list[tuple[str, Breaker]] = field(default_factory=list)
    hedging: list[Hedging] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.pipeline}/{self.stage.name}"


class Outside(NamedTuple):
    """What the stacks of every plan work with."""

    transport: Service
    reports: Reports
    luck: Random
    lookup: Resolve = resolve


class Stacks:
    """Every stage's stack, and the state that they share. Of that, what still holds is taken from the earlier plan."""

    def __init__(
        self, plan: Plan, outside: Outside, sharing: Sharing | None = None, earlier: "Stacks | None" = None
    ) -> None:
        self.plan, self.sharing = plan, sharing
        self._transport, self._luck = outside.transport, outside.luck
        self._kept: Kept = Kept(earlier._kept if earlier else None)
        self._link = sharing.link if sharing else None
        peers, fleet = sharing.peers if sharing else None, earlier.fleet if earlier else None
        self.fleet: Fleet = Fleet(plan, outside.luck, outside.lookup, peers, self._kept, fleet)
        self.cache = self._kept.of(Cache, int(plan.limits.cache_mb * (1 << 20)))
        self.runs = {name: self._kept.of(Runs, name, outside.reports) for name in plan.pipelines}
        self.endpoints = {name: self._endpoints(name, pipeline) for name, pipeline in plan.pipelines.items()}
        self._kept.forget_the_rest()
        everything = [each for stages in self.endpoints.values() for each in stages.values()]
        self.by_port = {each.stage.port: each for each in everything if each.stage.port}
        # Observe mode sends nothing of its own.
        enforced = (name for each in everything if not each.observed for name in each.stage.upstreams)
        self.fleet.take_care_of(enforced, self._transport)

    def _endpoints(self, name: str, pipeline: Pipeline) -> dict[str, Endpoint]:
        times, run_s, runs = schedule(pipeline).stages, pipeline.budget_ms / 1000, self.runs[name]
        has_pauses = any(stage.until == "first_token" for stage in pipeline.stages)
        runs.follow(run_s, {stage for stage, time in times.items() if time.is_last}, self._link, has_pauses=has_pauses)
        endpoints, bottlenecks = {}, {}
        for stage in pipeline.called:
            dialect = self.fleet.by_upstream[stage.upstreams[0]][0].dialect
            each = endpoints[stage.name] = Endpoint(name, run_s, stage, pipeline.observes(stage), dialect)
            each.service = self._observed(each) if each.observed else self._enforced(each)
            time, chain = times.get(stage.name), tuple(filter(None, each.outlooks))
            if any(each.outlooks[-1:]) and time and time.depth and not stage.can_do_without:
                priority = PRIORITIES[stage.priority]
                bottlenecks[stage.name] = self._kept.of(Bottleneck, stage.name, priority, time, run_s, chain)
        upstreams = [self.plan.upstreams[upstream] for stage in pipeline.called for upstream in stage.upstreams]
        is_ranked = any(upstream.has_limit or upstream.forward for upstream in upstreams)
        correlate = pipeline.correlate.encode() if pipeline.correlate else None
        longest_chain = max(time.depth for time in times.values()) + 1
        for key, each in endpoints.items():
            work, time, streams = each.service, times.get(key), each.stage.until == "first_token"
            # Above the fallback chain, which would otherwise let a refused run go on.
            if is_ranked and not each.observed:
                depth, later = (0, []) if time is None else (time.depth, list(bottlenecks.values()))
                work = door(work, PRIORITIES[each.stage.priority], depth, bottlenecks.get(key), later)
            if (upstream := self.plan.upstreams[each.stage.upstreams[0]]).kind == "openai":
                work = keep_models_loaded(work, each.dialect, upstream.allow)
            # Above the fallback chain, which needs the body to answer in the shape that was asked for.
            work = intake(work, each.dialect, each.stage.idempotent, names_model=each.stage.names_model)
            relief = Relief(PRIORITIES[each.stage.priority], longest_chain, self._luck)
            if time is None:
                work = entry(work, runs, correlate, relief, until_first_token=streams)
            else:
                work = budget(work, time, runs, correlate, relief, until_first_token=streams)
            each.service = self._fronted(each, work)
        return endpoints

    def _fronted(self, endpoint: Endpoint, work: Service) -> Service:
        stage, dialect, observed = endpoint.stage, endpoint.dialect, endpoint.observed
        upstream, sides = self.plan.upstreams[name := stage.upstreams[0]], self._sides(endpoint, name)
        side = side_of_shards(sides, dialect, fewest_shards(stage, upstream)) if upstream.shards else sides[name]
        if spares := self._storing_spares(endpoint):
            side = any_upstream([side, *(self._sides(endpoint, each)[each] for each in spares)])
        if stage.model is not None and not observed:
            side = rename_model(side, dialect, stage.model)
        side_call_s = math.inf if observed else self.plan.limits.side_call_ms / 1000
        service = dispatch(work, intake(side, dialect, [], names_model=False), dialect, upstream, side_call_s)
        return redirects(service, dialect, [self.plan.upstreams[name] for name in stage.upstreams])

    def _storing_spares(self, endpoint: Endpoint) -> list[str]:
        own, *others = dict.fromkeys(endpoint.stage.upstreams)
        return others if self.plan.upstreams[own].kind == "openai" and not endpoint.observed else []

    def _sides(self, endpoint: Endpoint, upstream: str) -> dict[str, Service]:
        side = receive(self._transport if endpoint.observed else timeout(self._transport, Patience()))
        parts = self.fleet.by_upstream[upstream]
        return {part.name: share(part.addressed(side), part.pool, only_usable=not endpoint.observed) for part in parts}

    def _enforced(self, endpoint: Endpoint) -> Service:
        stage, dialect, shelf = endpoint.stage, endpoint.dialect, self._shelf(endpoint)
        primary = self._lane(endpoint, stage.upstreams[0], stage.model, fitting_of(stage))
        service = primary.service
        # Below the fallback chain, so that each waiter keeps its own deadline and its own way out.
        if shelf:
            is_sharded = bool(self.plan.upstreams[stage.upstreams[0]].shards)
            service = coalesce(service, dialect, reuses_answers=shelf.ttl_s > 0, is_sharded=is_sharded)
        # Catches every failure below.
        if stage.chain:
            steps = [self._step(endpoint, step, shelf) for step in stage.chain]
            lanes = {step.upstream: step.service for step in reversed(steps) if isinstance(step, Lane)}
            if spares := [
                Spare(self._sides(endpoint, each)[each], lanes[each]) for each in self._storing_spares(endpoint)
            ]:
                service = follow_to_spares(service, spares)
            service = fallback(primary._replace(service=service), steps)
        if stage.last_call_ms is not None:
            service = last_call(service, dialect, stage.last_call_ms / 1000)
        # Above every edit, so that its key is the request as the caller made it.
        return cache(service, shelf) if shelf else service

    def _shelf(self, endpoint: Endpoint) -> Shelf | None:
        stage, upstream = endpoint.stage, self.plan.upstreams[endpoint.stage.upstreams[0]]
        if (caching := stage.caching) is None:
            return None
        shared = SharedCache(self._link, self.cache) if self._link else None
        whose = repr((endpoint.name, stage.model, sorted(upstream.all_urls), upstream.headers))
        return Shelf(self.cache, shared, endpoint.dialect, whose, caching.ttl_s, caching.stale_s)

    def _step(self, endpoint: Endpoint, step: Step, shelf: Shelf | None) -> Lane | stand_ins.StandIn:
        if isinstance(step, str):
            traits = self.fleet.by_upstream[endpoint.stage.upstreams[0]][0].roster.traits
            return stand_ins.cached(shelf) if shelf and step == "cache" else stand_ins.skip(endpoint.dialect, traits)
        if step.static is not None:
            return stand_ins.static(endpoint.dialect, step.static)
        assert step.upstream is not None
        fitting = fitting_of(endpoint.stage)._replace(guess=Guess())  # the guesses are about the primary
        return self._lane(endpoint, step.upstream, step.model or endpoint.stage.model, fitting)

    def _lane(self, endpoint: Endpoint, upstream: str, model: str | None, fitting: Fitting) -> Lane:
        parts, is_sharded = self.fleet.by_upstream[upstream], bool(self.plan.upstreams[upstream].shards)

        def timing_of(*these: Part) -> Timing:
            about = endpoint.name, model, *(part.pool for part in these)
            return self._kept.of(Timing, endpoint.dialect, fitting, about=about)

        timing = timing_of(*parts)
        # Each shard has all of the layers below, so that only a straggler is hedged.
        services = {
            part.name: self._to_part(endpoint, part, timing_of(part) if is_sharded else timing, fitting)
            for part in parts
        }
        service = self._joined(endpoint, upstream, services, timing)
        return Lane(upstream, service if model is None else rename_model(service, endpoint.dialect, model), timing)

    def _joined(self, endpoint: Endpoint, name: str, parts: dict[str, Service], timing: Timing) -> Service:
        upstream = self.plan.upstreams[name]
        if not upstream.shards:
            return parts[name]
        ascending = None if upstream.order is None else upstream.order == "asc"
        search_of = partial(endpoint.dialect.search, fields=fields_of(upstream.merge), ascending=ascending)
        fewest = fewest_shards(endpoint.stage, upstream)
        return fan_out(parts, fewest, search_of, Abouts(self._sides(endpoint, name)), timing)

    def _to_part(self, endpoint: Endpoint, part: Part, timing: Timing, fitting: Fitting) -> Service:
        stage, standard, gate = endpoint.stage, standard_of(endpoint.stage), part.gate_of(endpoint.stage)
        kept = partial(self._kept.of, about=(endpoint.name, part.pool))
        service = self._attempt(stage, part, kept(Choice, part.pool), timing, fitting)
        # Above the balancer, so that a copy and a retry reach another replica.
        if settings := stage.hedge:
            after_s = settings.after_ms and settings.after_ms / 1000
            policies = {wait: kept(Hedging, after_s, settings.quantile, settings.max_extra) for wait in Wait}
            for policy in policies.values():
                policy.budget_s = standard.budget_s
            endpoint.hedging += policies.values()
            service = hedge(service, policies, timing, gate)
        if stage.retry:
            service = retry(service, stage.retry.attempts, part.retry_budget, timing, self._luck)
        # Above both, so that a call queues once; and below the batch, which takes one slot.
        endpoint.outlooks.append(outlook := None if gate is None else kept(Outlook, gate))
        unlimited = service
        if outlook:
            outlook.budget_s = standard.budget_s
            has_spare = part not in self.fleet.by_upstream[stage.upstreams[-1]] and not part.planned.shards
            service = admit(service, outlook, timing, standard, has_spare=has_spare)
        if stage.batch:

            def has_room(call: Call) -> bool:
                return gate is None or gate.has_room(call.trace.priority)

            server, alone = Server(service, part.depth, has_room, timing), service if part.gate else unlimited
            service = batch(server, alone, part.dialect, stage.batch.window_ms / 1000, stage.batch.max_size)
        # It refuses before a call queues, and hears one verdict for each, after the cures have had their turn.
        if stage.breaker:
            state = kept(Breaker, stage.breaker.window_s, stage.breaker.min_calls, stage.breaker.open_s, self._luck)
            endpoint.breakers.append((part.name, state))
            service = breaker(service, state, standard, part.name, part.pool, queues=bool(gate or stage.batch))
        return service

    def _attempt(self, stage: Stage, part: Part, choice: Choice, timing: Timing, fitting: Fitting) -> Service:
        service, dialect, standard = self._transport, part.dialect, standard_of(stage)
        if fields := part.planned.forward:
            service = forward(service, dialect, priority="priority" in fields, timeout="timeout" in fields)
        # Below all that acts, because a timer further out would look like the caller leaving, and nothing could be cut.
        service = check_bodies(receive(timeout(detect_events(service, dialect), patience_of(stage))), dialect)
        if (gate := part.gate_of(stage)) is not None:
            service = count_abandoned(service, dialect, gate, timing, standard.budget_s)
        # Below the balancer: the cap comes from the chosen replica's pace.
        service = part.addressed(generate(service, dialect, fitting, self.fleet.paces))
        return balance(service, dialect, part.pool, choice, timing, standard)

    def _observed(self, endpoint: Endpoint) -> Service:
        stage, dialect, upstream = endpoint.stage, endpoint.dialect, endpoint.stage.upstreams[0]
        attempt = check_bodies(receive(detect_events(self._transport, dialect)), dialect)
        measured = measure_generation(attempt, dialect, fitting_of(stage), self.fleet.paces)
        parts = {
            p.name: share(p.addressed(measured), p.pool, only_usable=False) for p in self.fleet.by_upstream[upstream]
        }
        service = self._joined(endpoint, upstream, parts, Timing(dialect, fitting_of(stage)))
        instant = [step for step in stage.chain if step == "skip" or (not isinstance(step, str) and step.static)]
        chain = [each for step in instant if not isinstance(each := self._step(endpoint, step, None), Lane)]
        return observe(service, chain, len(stage.upstreams) > 1, patience_of(stage))
