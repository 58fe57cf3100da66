"""Metrics that are read from the plan and the stacks at each scrape, rather than counted call by call."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.core import now
from gateway.layers.admission.limiter import ConcurrencyLimiter
from gateway.layers.resilience.breaker import breakers_in
from gateway.plan.schema.plan import Plan
from gateway.server.proxy import Proxy
from gateway.server.reload import PlanState
from gateway.stack.stacks import Stacks
from gateway.store.sharing import Sharing
from gateway.version import VERSION

Rows = Iterable[tuple[tuple[str, ...], float]]

_STAGE = ["pipeline", "stage"]
_UPSTREAM = [*_STAGE, "upstream"]
_REPLICA = ["upstream", "replica"]


class StateMetrics(Collector):
    def __init__(self, proxy: Proxy, plan: PlanState) -> None:
        self._proxy, self._plan, self._loop = proxy, plan, asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        stacks = self._proxy.stacks
        yield _gauge("build_info", "The gateway's version.", ["version"], [((VERSION,), 1)])
        yield _gauge("buffered_bytes", "Memory taken by calls' bodies.", [], [((), self._proxy.buffers.held_bytes)])
        yield _gauge("tasks", "The event loop's tasks.", [], [((), len(asyncio.all_tasks(self._loop)))])
        yield from _planned(stacks.plan)
        yield from _budgets(stacks)
        yield from _current(stacks)
        yield from _slots(stacks.limiters.by_name)
        yield from _reloads(self._plan)
        yield from _store(stacks.sharing)


def _budgets(stacks: Stacks) -> Iterator[Metric]:
    schedules = stacks.schedules.items()
    times = [((name, stage), time) for name, live in schedules for stage, time in live.current.stages.items()]
    budgets = ((key, time.budget_ms / 1000) for key, time in times if time.budget_ms)
    yield _gauge("stage_budget_seconds", "A stage's budget in force, whether stated or learned.", _STAGE, budgets)
    filling = ((key, 1) for key, time in times if time.fills_allowance)
    yield _gauge("stage_fills_allowance", "1 if its longest answers are meant to take all its time.", _STAGE, filling)


def _current(stacks: Stacks) -> Iterator[Metric]:
    groups = [(owner[:3], states) for owner, states in breakers_in(stacks.registry)]
    breakers = [(key, states[0]) for key, states in groups]
    hedged = [
        (owner[:2], [policy for by_wait in by_model.current() for policy in by_wait.values()])
        for owner, by_model in stacks.registry.all("hedge")
    ]
    replicas = [
        ((name, replica.url), replica, replica_set.members.states[replica])
        for name, replica_set in stacks.upstreams.replica_sets.items()
        for replica in replica_set.members.replicas
    ]
    is_open = ((key, state.open_for is not None) for key, state in breakers)
    yield _gauge("breaker_open", "1 while an upstream is held to be failing or slow.", _UPSTREAM, is_open)
    trips = ((key, sum(each.trips for each in states)) for key, states in groups)
    yield _counter("breaker_trips", "Times that it opened.", _UPSTREAM, trips)
    is_idle = ((key, state.open_for is not None and state.is_overdue(now())) for key, state in breakers)
    yield _gauge("breaker_idle", "1 while it is open only because no call has come to probe it.", _UPSTREAM, is_idle)
    stood_down = ((key, any(policy.has_stood_down for policy in policies)) for key, policies in hedged)
    yield _gauge("hedging_stood_down", "1 while hedges have stopped winning.", _STAGE, stood_down)
    ready = ((key, replica_state.state == "ready") for key, _, replica_state in replicas)
    yield _gauge("replica_ready", "1 unless it is down, ejected or warming up.", _REPLICA, ready)
    busy = ((key, replica.in_flight) for key, replica, _ in replicas)
    yield _gauge("replica_in_flight", "Requests under way.", _REPLICA, busy)
    ejections = ((key, replica_state.ejections) for key, _, replica_state in replicas)
    yield _counter("replica_ejections", "Times that it was taken out for failing.", _REPLICA, ejections)
    yield _gauge("cache_bytes", "Memory taken by stored answers.", [], [((), stacks.cache.size_bytes)])
    evicted = (((name,), runs.evicted) for name, runs in stacks.runs.items())
    yield _counter("runs_evicted", "Runs forgotten early because the table was full.", ["pipeline"], evicted)


def _planned(plan: Plan) -> Iterator[Metric]:
    """Export the plan's budgets and targets, so that dashboards and alerts need no copy of the plan."""
    pipelines = plan.pipelines.items()
    stages = [(name, stage) for name, pipeline in pipelines for stage in pipeline.stages]
    budgets = (((name,), pipeline.budget_ms / 1000) for name, pipeline in pipelines)
    yield _gauge("pipeline_budget_seconds", "A pipeline's budget_ms.", ["pipeline"], budgets)
    targets = (
        ((name, percentile), target_ms / 1000)
        for name, pipeline in pipelines
        for percentile, target_ms in pipeline.targets.percentiles_ms.items()
    )
    yield _gauge("pipeline_target_seconds", "A pipeline's targets.", ["pipeline", "percentile"], targets)
    shares = (((name,), pipeline.targets.on_time) for name, pipeline in pipelines)
    yield _gauge("pipeline_on_time_target_ratio", "The share of runs to answer on time.", ["pipeline"], shares)
    owners = (((name, stage.name, stage.owner or ""), 1) for name, stage in stages if stage.upstream)
    yield _gauge("stage_info", "Each stage that can be called, and its owner.", [*_STAGE, "owner"], owners)
    uses = (
        ((name, stage.name, part, upstream.kind, upstream.pool or (part if upstream.has_limit else "")), 1)
        for name, stage in stages
        for key in stage.upstreams
        for upstream in [plan.upstreams[key]]
        for part in upstream.parts(key)
    )
    labels = [*_UPSTREAM, "kind", "pool"]
    yield _gauge("stage_upstream_info", "Each upstream or shard that a stage calls or falls back on.", labels, uses)


def _slots(limiters: Mapping[str, ConcurrencyLimiter]) -> Iterator[Metric]:
    pools = limiters.items()
    limits = (((name,), limiter.limit.value) for name, limiter in pools)
    yield _gauge("pool_limit", "The most calls at once, for a pool or an upstream with a limit.", ["pool"], limits)
    held = (((name, holder), count) for name, limiter in pools for holder, count in limiter.holders().items())
    yield _gauge("pool_slots_in_use", "By priority, or by abandoned work.", ["pool", "holder"], held)
    waiting = (((name, word), count) for name, limiter in pools for word, count in limiter.waiting().items())
    yield _gauge("pool_queued", "Calls that wait for a slot.", ["pool", "priority"], waiting)


def _reloads(plan: PlanState) -> Iterator[Metric]:
    broken = [((), plan.error is not None)]
    yield _gauge("plan_broken", "1 while the plan's file cannot be applied, and an older one is in force.", [], broken)
    yield _gauge("plan_applied_timestamp_seconds", "When the plan in force was applied.", [], [((), plan.applied_at)])
    reloads = [(("applied",), plan.applied), (("refused",), plan.refused)]
    yield _counter("plan_reloads", "Times that the plan was read again.", ["result"], reloads)


def _store(sharing: Sharing | None) -> Iterator[Metric]:
    def rows(value_of: Callable[[Sharing], float]) -> Rows:
        return [] if sharing is None else [((), value_of(sharing))]

    yield _gauge("store_up", "1 unless the shared store is slow or gone.", [], rows(lambda s: s.link.state == "up"))
    yield _gauge("store_gateways", "The gateways that share it, as last known.", [], rows(lambda s: len(s.peers)))
    yield _counter("store_misses", "Times that a call went on without its answer.", [], rows(lambda s: s.link.misses))


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, about: str, labels: list[str], rows: Rows
) -> Metric:
    family = kind(f"gateway_{name}", about, labels=labels)
    # A stage may reach one upstream twice, for two models, and a series must appear only once.
    highest: dict[tuple[str, ...], float] = {}
    for key, value in rows:
        highest[key] = max(value, highest.get(key, 0))
    for key, value in highest.items():
        family.add_metric(key, float(value))
    return family


_gauge, _counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)
