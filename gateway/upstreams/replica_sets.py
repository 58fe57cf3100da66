"""What the gateway knows of the upstreams, which every stage that calls them shares."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

from gateway.core.call import Service
from gateway.core.clock import now
from gateway.core.registry import Registry
from gateway.forecast.pace import Paces
from gateway.layers.admission.adaptive_limit import AutoLimit, Limit
from gateway.layers.admission.limiter import ConcurrencyLimiter
from gateway.layers.batching.batch_concurrency import BatchConcurrency
from gateway.layers.buffering.buffer_response import receive
from gateway.layers.deadline.timeout import timeout
from gateway.layers.resilience.retry_budget import RetryBudget
from gateway.layers.routing.address import address
from gateway.plan.compile import Timeouts
from gateway.plan.schema import capacity
from gateway.plan.schema.mechanisms import Health
from gateway.plan.schema.plan import Plan, Stage, Upstream, batch_limit
from gateway.protocols import PROTOCOLS
from gateway.protocols.http.protocol import HttpProtocol
from gateway.store.peers import Peers
from gateway.upstreams.discovery import Discovery, Resolve, ResolvedUrls
from gateway.upstreams.health import HealthConfig
from gateway.upstreams.membership import Membership
from gateway.upstreams.per_replica import PerReplica


@dataclass(slots=True, eq=False)
class ReplicaSet:
    """One set of replicas: an upstream, or one of its shards."""

    name: str
    planned: Upstream
    protocol: HttpProtocol
    members: Membership  # the same one in the next plan, if it is still the same service
    resolved: ResolvedUrls
    discovery: Discovery
    limiter: ConcurrencyLimiter | None
    batch_gate: ConcurrencyLimiter | None  # for the stages that batch
    depth: BatchConcurrency
    retry_budget: RetryBudget

    def addressed(self, service: Service) -> Service:
        return address(service, self.protocol, self.members, self.planned)

    def gate_of(self, stage: Stage) -> ConcurrencyLimiter | None:
        return self.batch_gate if stage.batch else self.limiter

    def is_still(self, upstream: Upstream, urls: list[str]) -> bool:
        before = self.planned.parts(self.name.partition("/")[0])[self.name]
        return upstream.kind == self.planned.kind and not set(urls).isdisjoint(before)


class Upstreams:
    def __init__(
        self, plan: Plan, rng: Random, lookup: Resolve, peers: Peers | None, kept: Registry, earlier: "Upstreams | None"
    ) -> None:
        self._rng, self._lookup, self._peers, self._kept = rng, lookup, peers, kept
        self.limits = plan.limits_by_name
        self.limiters = {name: kept.of(ConcurrencyLimiter, name) for name in self.limits}
        before: dict[str, ReplicaSet] = {} if earlier is None else earlier.parts
        self.by_upstream = {
            name: [self._part(part, urls, upstream, before.get(part)) for part, urls in upstream.parts(name).items()]
            for name, upstream in plan.upstreams.items()
        }
        self.parts: dict[str, ReplicaSet] = {part.name: part for parts in self.by_upstream.values() for part in parts}
        self._automatic: dict[str, Limit] = {
            name: kept.of(AutoLimit, planned.reserve, about=(name, self._pools_behind(self.limiters[name])))
            for name, planned in self.limits.items()
            if planned.max_concurrency == "auto"
        }
        self._automatic |= {batch_limit(name): part.depth for name, part in self.parts.items()}
        self.paces = kept.of(PerReplica, Paces)
        if peers is not None:
            peers.limits, peers.on_change = list(self.limits), self._take_shares
        self._take_shares()

    def _part(self, name: str, urls: list[str], upstream: Upstream, earlier: ReplicaSet | None) -> ReplicaSet:
        if earlier is not None and earlier.is_still(upstream, urls):
            members, resolved = earlier.members, earlier.resolved
        else:
            members, resolved = Membership([], upstream.ramp_s, self._rng), ResolvedUrls(name)
        discovery = Discovery(members, resolved, urls, upstream.ramp_s, self._lookup)
        limiter = self.limiters[upstream.pool or name] if upstream.has_limit else None
        batch_gate = limiter or self.limiters.get(batch_limit(name))
        depth, retries = self._kept.of(BatchConcurrency, about=members), self._kept.of(RetryBudget, about=members)
        return ReplicaSet(
            name, upstream, PROTOCOLS[upstream.kind], members, resolved, discovery, limiter, batch_gate, depth, retries
        )

    def _pools_behind(self, limiter: ConcurrencyLimiter) -> frozenset[Membership]:
        return frozenset(part.members for part in self.parts.values() if part.limiter is limiter)

    def _take_shares(self) -> None:
        for name, planned in self.limits.items():
            position, gateways = (0, 1) if self._peers is None else self._peers.place(name)
            limit, reserve = self._automatic.get(name), planned.reserve  # each gateway finds its own automatic one
            share = limit or _share(planned, position, gateways)
            if limit is None:
                reserve = min(math.ceil(reserve / gateways), share.value - 1)
            self.limiters[name].follow(share, reserve, planned.max_queue, now(), preempts=planned.preempt)

    def check_health_of(self, upstreams: Iterable[str], transport: Service) -> None:
        for part in (part for name in dict.fromkeys(upstreams) for part in self.by_upstream[name]):
            upstream, health = part.planned, part.planned.health or Health()
            path = (health.path or part.protocol.health_path) if upstream.health else None
            traits_path = part.protocol.traits_path if upstream.health else None
            config = HealthConfig(path, traits_path, health, upstream.warm_up, upstream.keep_warm_s)
            part.discovery.check_health(part.addressed(receive(timeout(transport, Timeouts()))), config)

    async def watch_replicas(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for part in self.parts.values():
                tasks.create_task(part.discovery.run())


def _share(planned: capacity.Pool, position: int, gateways: int) -> Limit:
    """The shares add up to the limit, except that no gateway is left with none."""
    each, spare = divmod(int(planned.max_concurrency), gateways)
    return Limit(max(each + (position < spare), 1))
