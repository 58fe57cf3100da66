"""What a layer is built from: its place in the plan, the shared state, and the layers below it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import partial
from random import Random
from typing import Any, NamedTuple, Protocol, TypeVar

from gateway.core import Call, Replica, Request, Service, Trace, WireProtocol
from gateway.core.registry import Owner, Registry
from gateway.forecast.forecast import Forecast
from gateway.forecast.live_schedule import LiveSchedule
from gateway.forecast.loop_lag import LoopLag
from gateway.forecast.pace import Paces
from gateway.layers.admission.limiter import ConcurrencyLimiter
from gateway.layers.admission.limiters import Limiters
from gateway.plan.compile import PipelineSpec, RouteSpec, StageBudget, StageSpec
from gateway.plan.schema.plan import Plan
from gateway.plan.schema.upstream import Upstream
from gateway.protocols import protocol_of
from gateway.protocols.http.protocol import HttpProtocol
from gateway.runs.run import Reports
from gateway.runs.table import Runs
from gateway.store.cache import Cache
from gateway.store.connection import Link
from gateway.upstreams.discovery import Resolve, resolve
from gateway.upstreams.membership import Membership
from gateway.upstreams.per_model import ModelOf, PerModel
from gateway.upstreams.per_replica import PerReplica
from gateway.upstreams.replica_sets import ReplicaSet, Upstreams

T = TypeVar("T")


class Traffic(Flag):
    ENFORCED = auto()  # a stage's work
    OBSERVED = auto()  # the same in observe mode
    SIDE = auto()  # calls that pass outside the budget, such as a list of models
    HEALTH = auto()  # the gateway's own checks and warm-ups


Layer = Callable[["Site"], Service]
Order = Sequence[tuple[Layer, Traffic]]


class CallRecorder(Reports, Protocol):
    def call_began(self, call: Call) -> None: ...

    def call_ended(self, trace: Trace) -> None: ...


class Dependencies(NamedTuple):
    """What the stacks of every plan work with."""

    transport: Service
    recorder: CallRecorder
    loop_lag: LoopLag
    rng: Random
    lookup: Resolve = resolve


@dataclass(slots=True, eq=False)
class Shared:
    """What all the stacks of one plan share."""

    plan: Plan
    dependencies: Dependencies
    registry: Registry
    link: Link | None  # to the shared store
    upstreams: Upstreams
    limiters: Limiters
    cache: Cache
    runs: dict[str, Runs]  # by pipeline
    schedules: dict[str, LiveSchedule]  # the same
    paces: PerReplica[Paces]
    replica_set_order: Order
    services: dict[str, Service] = field(default_factory=dict)  # the finished stacks, by "pipeline/stage"

    def budget_of(self, stage: StageSpec) -> StageBudget:
        owner = Owner(stage.pipeline, stage.planned.name)
        return self.registry.get("budget", owner, lambda: StageBudget(stage.time, stage.thresholds))


@dataclass(frozen=True, slots=True)
class Site:
    shared: Shared
    pipeline: PipelineSpec
    stage: StageSpec
    route: RouteSpec
    traffic: Traffic
    below: Order
    shard: ReplicaSet | None = None
    wire: WireProtocol = WireProtocol.HTTP  # gRPC has a stack of its own, with the same state. WebSocket uses HTTP's.

    def inner(self, **changes: Any) -> Service:
        """Builds the layers below. A layer that forks calls this once for each route, shard or kind of traffic."""
        site = replace(self, **changes)
        for position, (layer, traffic) in enumerate(site.below):
            if site.traffic in traffic:
                return layer(replace(site, below=site.below[position + 1 :]))
        return self.shared.dependencies.transport

    def direct(self, replica_set: ReplicaSet, traffic: Traffic = Traffic.SIDE) -> Service:
        """Builds a stack that goes straight to one replica set."""
        return self.inner(shard=replica_set, traffic=traffic, below=self.shared.replica_set_order)

    def state(self, name: str, make: Callable[[], T], resets_on: Hashable = None) -> T:
        """This stage's state for this replica set. It outlives a reload, unless `resets_on` or the service changes."""
        owner = Owner(self.stage.pipeline, self.stage.planned.name, self.replica_set.name, self.route.repeat)
        return self.shared.registry.get(name, owner, make, (self.replica_set.members, resets_on))

    def per_model(self, name: str, make: Callable[[], T], resets_on: Hashable = None) -> PerModel[T]:
        """Like `state`, but with a value for each model where the replicas differ in their models."""
        make_all = partial(PerModel, self.replica_set.members, self._model_of, make)
        return self.state(name, make_all, (self.route.model, resets_on))

    @property
    def _model_of(self) -> ModelOf:
        """Gives the model that a request is for. The plan's counts, though the request may not have it yet."""
        planned = self.route.model
        return (lambda _: planned) if planned else protocol_of(self.upstream.kind, WireProtocol.HTTP).model

    @property
    def upstream(self) -> Upstream:
        return self.shared.plan.upstreams[self.route.upstream]

    @property
    def protocol(self) -> HttpProtocol:
        return protocol_of(self.upstream.kind, self.wire)

    @property
    def replica_sets(self) -> list[ReplicaSet]:
        return self.shared.upstreams.by_upstream[self.route.upstream]

    @property
    def replica_set(self) -> ReplicaSet:
        return self.shard or self.replica_sets[0]

    @property
    def replicas_for(self) -> Callable[[Request], list[Replica]]:
        """Gives the replicas that may have a request's model."""
        return partial(_replicas_for, self.replica_set.members, self.protocol.model)

    @property
    def limiter(self) -> ConcurrencyLimiter | None:
        return self.shared.limiters.of(self.replica_set, batches=self.stage.planned.batch is not None)

    @property
    def budget(self) -> StageBudget:
        return self.shared.budget_of(self.stage)

    @property
    def forecasts(self) -> PerModel[Forecast]:
        """The forecasts for this shard or, above the shards, for the whole route."""
        members = tuple(each.members for each in ([self.shard] if self.shard else self.replica_sets))
        name = "shard_forecast" if self.shard else "forecast"
        protocol = protocol_of(self.upstream.kind, WireProtocol.HTTP)  # both stacks share it
        # A call with a priority of its own does not wait for all that the server has queued.
        is_fifo = self.upstream.kind == "openai" and len(members) == 1 and "priority" not in self.upstream.forward
        usable = partial(_usable_for, members[0], self._model_of) if is_fifo else None
        make = partial(Forecast, protocol, self.route.generation, usable)
        return self.per_model(name, make, (self.route, members, is_fifo))


def _replicas_for(members: Membership, model_of: ModelOf, request: Request) -> list[Replica]:
    return members.serving(model_of(request)) if members.models_differ else members.replicas


def _usable_for(members: Membership, model_of: ModelOf, request: Request) -> list[Replica]:
    return members.usable(_replicas_for(members, model_of, request))
