"""The only place that knows the order of layers. Each stage's stack is built once, innermost first."""

import math
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import NamedTuple

from gateway.core.call import Call, Service
from gateway.core.priority import PRIORITIES
from gateway.core.registry import Registry
from gateway.forecast.forecast import Forecast, WaitKind
from gateway.layers.admission.concurrency_limit import admit
from gateway.layers.admission.cpu_shedding import CpuShedder
from gateway.layers.admission.orphaned_work import count_abandoned
from gateway.layers.admission.queue_forecast import QueueForecast
from gateway.layers.admission.run_admission import Bottleneck, door
from gateway.layers.batching.batch import Server, batch
from gateway.layers.buffering.buffer_request import intake
from gateway.layers.buffering.buffer_response import receive
from gateway.layers.buffering.error_bodies import check_bodies
from gateway.layers.caching.cache import StageCache, cache
from gateway.layers.caching.coalesce import coalesce
from gateway.layers.deadline.budget import budget
from gateway.layers.deadline.entry import entry
from gateway.layers.deadline.forward import forward
from gateway.layers.deadline.observe import observe
from gateway.layers.deadline.timeout import timeout
from gateway.layers.generation import generate, measure_generation
from gateway.layers.generation.detect_events import detect_events
from gateway.layers.resilience import local_fallbacks as stand_ins
from gateway.layers.resilience.breaker import breaker
from gateway.layers.resilience.breaker_state import Breaker
from gateway.layers.resilience.fallback import UpstreamRoute, fallback
from gateway.layers.resilience.hedge import hedge
from gateway.layers.resilience.hedge_policy import HedgePolicy
from gateway.layers.resilience.retry import retry
from gateway.layers.routing.balance import balance, share
from gateway.layers.routing.dispatch import dispatch, keep_models_loaded
from gateway.layers.routing.model import last_call, rename_model
from gateway.layers.routing.peak_ewma import PeakEwma
from gateway.layers.routing.redirects import redirects
from gateway.layers.routing.shards import CollectionMetadata, fan_out, fewest_shards, fields_of, side_of_shards
from gateway.layers.routing.stored_state import Spare, any_upstream, follow_to_spares
from gateway.plan.compile import GenerationSpec, Guess, StageBudget, Timeouts, _stage
from gateway.plan.schedule import schedule
from gateway.plan.schema.mechanisms import Step
from gateway.plan.schema.plan import Pipeline, Plan, Stage
from gateway.protocols.http.protocol import HttpProtocol
from gateway.runs.run import Reports
from gateway.runs.table import Runs
from gateway.store.cache import Cache
from gateway.store.shared_cache import SharedCache
from gateway.store.sharing import Sharing
from gateway.upstreams.discovery import Resolve, resolve
from gateway.upstreams.replica_sets import ReplicaSet, Upstreams


def fitting_of(stage: Stage) -> GenerationSpec:
    return _stage("", stage, False, None).routes[0].generation


@dataclass(slots=True)
class Endpoint:
    pipeline: str
    budget_s: float  # the pipeline's
    stage: Stage
    observed: bool
    protocol: HttpProtocol
    service: Service = field(init=False)
    outlooks: list[QueueForecast | None] = field(default_factory=list)  # along its chain; None where there is no limit
    # For /status and the metrics.
    breakers: list[tuple[str, Breaker]] = field(default_factory=list)
    hedging: list[HedgePolicy] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.pipeline}/{self.stage.name}"


class Dependencies(NamedTuple):
    """What the stacks of every plan work with."""

    transport: Service
    reports: Reports
    rng: Random
    lookup: Resolve = resolve


class Stacks:
    """Every stage's stack, and the state that they share. Of that, what still holds is taken from the earlier plan."""

    def __init__(
        self, plan: Plan, dependencies: Dependencies, sharing: Sharing | None = None, earlier: "Stacks | None" = None
    ) -> None:
        self.plan, self.sharing = plan, sharing
        self._transport, self._rng = dependencies.transport, dependencies.rng
        self._kept: Registry = Registry(earlier._kept if earlier else None)
        self._link = sharing.link if sharing else None
        peers, upstreams = sharing.peers if sharing else None, earlier.upstreams if earlier else None
        self.upstreams: Upstreams = Upstreams(plan, dependencies.rng, dependencies.lookup, peers, self._kept, upstreams)
        self.cache = self._kept.of(Cache, int(plan.limits.cache_mb * (1 << 20)))
        self.runs = {name: self._kept.of(Runs, name, dependencies.reports) for name in plan.pipelines}
        self.endpoints = {name: self._endpoints(name, pipeline) for name, pipeline in plan.pipelines.items()}
        self._kept.forget_the_rest()
        everything = [each for stages in self.endpoints.values() for each in stages.values()]
        self.by_port = {each.stage.port: each for each in everything if each.stage.port}
        # Observe mode sends nothing of its own.
        enforced = (name for each in everything if not each.observed for name in each.stage.upstreams)
        self.upstreams.check_health_of(enforced, self._transport)

    def _endpoints(self, name: str, pipeline: Pipeline) -> dict[str, Endpoint]:
        times, run_s, runs = schedule(pipeline).stages, pipeline.budget_ms / 1000, self.runs[name]
        has_pauses = any(stage.until == "first_token" for stage in pipeline.stages)
        runs.follow(run_s, {stage for stage, time in times.items() if time.is_last}, self._link, has_pauses=has_pauses)
        endpoints, bottlenecks = {}, {}
        for stage in pipeline.called:
            protocol = self.upstreams.by_upstream[stage.upstreams[0]][0].protocol
            each = endpoints[stage.name] = Endpoint(name, run_s, stage, pipeline.observes(stage), protocol)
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
                work = keep_models_loaded(work, each.protocol, upstream.allow)
            # Above the fallback chain, which needs the body to answer in the shape that was asked for.
            work = intake(work, each.protocol, each.stage.idempotent, names_model=each.stage.names_model)
            shedder = CpuShedder(PRIORITIES[each.stage.priority], longest_chain, self._rng)
            if time is None:
                work = entry(work, runs, correlate, shedder, until_first_token=streams)
            else:
                work = budget(work, time, runs, correlate, shedder, until_first_token=streams)
            each.service = self._fronted(each, work)
        return endpoints

    def _fronted(self, endpoint: Endpoint, work: Service) -> Service:
        stage, protocol, observed = endpoint.stage, endpoint.protocol, endpoint.observed
        upstream, sides = self.plan.upstreams[name := stage.upstreams[0]], self._sides(endpoint, name)
        side = side_of_shards(sides, protocol, fewest_shards(stage, upstream)) if upstream.shards else sides[name]
        if spares := self._storing_spares(endpoint):
            side = any_upstream([side, *(self._sides(endpoint, each)[each] for each in spares)])
        if stage.model is not None and not observed:
            side = rename_model(side, protocol, stage.model)
        side_call_s = math.inf if observed else self.plan.limits.side_call_ms / 1000
        service = dispatch(work, intake(side, protocol, [], names_model=False), protocol, upstream, side_call_s)
        return redirects(service, protocol, [self.plan.upstreams[name] for name in stage.upstreams])

    def _storing_spares(self, endpoint: Endpoint) -> list[str]:
        own, *others = dict.fromkeys(endpoint.stage.upstreams)
        return others if self.plan.upstreams[own].kind == "openai" and not endpoint.observed else []

    def _sides(self, endpoint: Endpoint, upstream: str) -> dict[str, Service]:
        side = receive(self._transport if endpoint.observed else timeout(self._transport, Timeouts()))
        parts = self.upstreams.by_upstream[upstream]
        return {
            part.name: share(part.addressed(side), part.members, only_usable=not endpoint.observed) for part in parts
        }

    def _enforced(self, endpoint: Endpoint) -> Service:
        stage, protocol, stage_cache = endpoint.stage, endpoint.protocol, self._shelf(endpoint)
        primary = self._lane(endpoint, stage.upstreams[0], stage.model, fitting_of(stage))
        service = primary.service
        # Below the fallback chain, so that each waiter keeps its own deadline and its own way out.
        if stage_cache:
            is_sharded = bool(self.plan.upstreams[stage.upstreams[0]].shards)
            service = coalesce(service, protocol, reuses_answers=stage_cache.ttl_s > 0, is_sharded=is_sharded)
        # Catches every failure below.
        if stage.chain:
            steps = [self._step(endpoint, step, stage_cache) for step in stage.chain]
            lanes = {step.upstream: step.service for step in reversed(steps) if isinstance(step, UpstreamRoute)}
            if spares := [
                Spare(self._sides(endpoint, each)[each], lanes[each]) for each in self._storing_spares(endpoint)
            ]:
                service = follow_to_spares(service, spares)
            service = fallback(primary._replace(service=service), steps)
        if stage.last_call_ms is not None:
            service = last_call(service, protocol, stage.last_call_ms / 1000)
        # Above every edit, so that its key is the request as the caller made it.
        return cache(service, stage_cache) if stage_cache else service

    def _shelf(self, endpoint: Endpoint) -> StageCache | None:
        stage, upstream = endpoint.stage, self.plan.upstreams[endpoint.stage.upstreams[0]]
        if (caching := stage.caching) is None:
            return None
        shared = SharedCache(self._link, self.cache) if self._link else None
        whose = repr((endpoint.name, stage.model, sorted(upstream.all_urls), upstream.headers))
        return StageCache(self.cache, shared, endpoint.protocol, whose, caching.ttl_s, caching.stale_s)

    def _step(
        self, endpoint: Endpoint, step: Step, stage_cache: StageCache | None
    ) -> UpstreamRoute | stand_ins.LocalFallback:
        if isinstance(step, str):
            traits = self.upstreams.by_upstream[endpoint.stage.upstreams[0]][0].resolved.traits
            return (
                stand_ins.cached(stage_cache)
                if stage_cache and step == "cache"
                else stand_ins.skip(endpoint.protocol, traits)
            )
        if step.static is not None:
            return stand_ins.static(endpoint.protocol, step.static)
        assert step.upstream is not None
        fitting = fitting_of(endpoint.stage)._replace(guess=Guess())  # the guesses are about the primary
        return self._lane(endpoint, step.upstream, step.model or endpoint.stage.model, fitting)

    def _lane(self, endpoint: Endpoint, upstream: str, model: str | None, fitting: GenerationSpec) -> UpstreamRoute:
        parts, is_sharded = self.upstreams.by_upstream[upstream], bool(self.plan.upstreams[upstream].shards)

        def timing_of(*these: ReplicaSet) -> Forecast:
            about = endpoint.name, model, *(part.members for part in these)
            return self._kept.of(Forecast, endpoint.protocol, fitting, about=about)

        forecast = timing_of(*parts)
        # Each shard has all of the layers below, so that only a straggler is hedged.
        services = {
            part.name: self._to_part(endpoint, part, timing_of(part) if is_sharded else forecast, fitting)
            for part in parts
        }
        service = self._joined(endpoint, upstream, services, forecast)
        return UpstreamRoute(
            upstream, service if model is None else rename_model(service, endpoint.protocol, model), forecast
        )

    def _joined(self, endpoint: Endpoint, name: str, parts: dict[str, Service], forecast: Forecast) -> Service:
        upstream = self.plan.upstreams[name]
        if not upstream.shards:
            return parts[name]
        ascending = None if upstream.order is None else upstream.order == "asc"
        search_of = partial(endpoint.protocol.search, fields=fields_of(upstream.merge), ascending=ascending)
        fewest = fewest_shards(endpoint.stage, upstream)
        return fan_out(parts, fewest, search_of, CollectionMetadata(self._sides(endpoint, name)), forecast)

    def _to_part(self, endpoint: Endpoint, part: ReplicaSet, forecast: Forecast, fitting: GenerationSpec) -> Service:
        stage, thresholds, limiter = (
            endpoint.stage,
            _stage("", endpoint.stage, False, None).thresholds,
            part.gate_of(endpoint.stage),
        )
        kept = partial(self._kept.of, about=(endpoint.name, part.members))
        live = kept(StageBudget, None, None)
        live.thresholds = thresholds
        service = self._attempt(stage, part, kept(PeakEwma, part.members), forecast, fitting)
        # Above the balancer, so that a copy and a retry reach another replica.
        if settings := stage.hedge:
            after_s = settings.after_ms and settings.after_ms / 1000
            policies = {
                wait: kept(HedgePolicy, live, after_s, settings.quantile, settings.max_extra) for wait in WaitKind
            }
            endpoint.hedging += policies.values()
            service = hedge(service, policies, forecast, limiter)
        if stage.retry:
            service = retry(service, stage.retry.attempts, part.retry_budget, forecast, self._rng)
        # Above both, so that a call queues once; and below the batch, which takes one slot.
        endpoint.outlooks.append(queue_forecast := None if limiter is None else kept(QueueForecast, limiter, live))
        unlimited = service
        if queue_forecast:
            has_spare = part not in self.upstreams.by_upstream[stage.upstreams[-1]] and not part.planned.shards
            service = admit(service, queue_forecast, forecast, thresholds, has_spare=has_spare)
        if stage.batch:

            def has_room(call: Call) -> bool:
                return limiter is None or limiter.has_room(call.trace.priority)

            server, alone = Server(service, part.depth, has_room, forecast), service if part.limiter else unlimited
            service = batch(server, alone, part.protocol, stage.batch.window_ms / 1000, stage.batch.max_size)
        # It refuses before a call queues, and hears one verdict for each, after the cures have had their turn.
        if stage.breaker:
            state = kept(Breaker, stage.breaker.window_s, stage.breaker.min_calls, stage.breaker.open_s, self._rng)
            endpoint.breakers.append((part.name, state))
            service = breaker(service, state, thresholds, part.name, part.members, queues=bool(limiter or stage.batch))
        return service

    def _attempt(
        self, stage: Stage, part: ReplicaSet, choice: PeakEwma, forecast: Forecast, fitting: GenerationSpec
    ) -> Service:
        service, protocol, thresholds = self._transport, part.protocol, _stage("", stage, False, None).thresholds
        if fields := part.planned.forward:
            service = forward(service, protocol, priority="priority" in fields, timeout="timeout" in fields)
        # Below all that acts, because a timer further out would look like the caller leaving, and nothing could be cut.
        service = check_bodies(
            receive(timeout(detect_events(service, protocol), _stage("", stage, False, None).timeouts)), protocol
        )
        if (limiter := part.gate_of(stage)) is not None:
            service = count_abandoned(service, protocol, limiter, forecast, thresholds.budget_s)
        # Below the balancer: the cap comes from the chosen replica's pace.
        service = part.addressed(generate(service, protocol, fitting, self.upstreams.paces))
        return balance(service, protocol, part.members, choice, forecast, thresholds)

    def _observed(self, endpoint: Endpoint) -> Service:
        stage, protocol, upstream = endpoint.stage, endpoint.protocol, endpoint.stage.upstreams[0]
        attempt = check_bodies(receive(detect_events(self._transport, protocol)), protocol)
        measured = measure_generation(attempt, protocol, fitting_of(stage), self.upstreams.paces)
        parts = {
            p.name: share(p.addressed(measured), p.members, only_usable=False)
            for p in self.upstreams.by_upstream[upstream]
        }
        service = self._joined(endpoint, upstream, parts, Forecast(protocol, fitting_of(stage)))
        instant = [step for step in stage.chain if step == "skip" or (not isinstance(step, str) and step.static)]
        chain = [each for step in instant if not isinstance(each := self._step(endpoint, step, None), UpstreamRoute)]
        return observe(service, chain, len(stage.upstreams) > 1, _stage("", stage, False, None).timeouts)
