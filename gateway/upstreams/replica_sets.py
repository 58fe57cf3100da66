"""What the gateway knows of the upstreams, which every stage that calls them shares."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

from gateway.core.call import Service
from gateway.core.clock import now
from gateway.core.registry import Kept
from gateway.forecast.pace import Paces
from gateway.layers.admission.adaptive_limit import AutoLimit, Limit
from gateway.layers.admission.limiter import Gate
from gateway.layers.batching.batch_concurrency import Depth
from gateway.layers.buffering.buffer_response import receive
from gateway.layers.deadline.timeout import Patience, timeout
from gateway.layers.resilience.retry_budget import RetryBudget
from gateway.layers.routing.address import address
from gateway.plan.schema import capacity
from gateway.plan.schema.mechanisms import Health
from gateway.plan.schema.plan import Plan, Stage, Upstream, batch_limit
from gateway.protocols import DIALECTS
from gateway.protocols.http.protocol import Dialect
from gateway.store.peers import Peers
from gateway.upstreams.discovery import Resolve, Roster, Warden
from gateway.upstreams.health import Care
from gateway.upstreams.membership import Pool
from gateway.upstreams.per_replica import PerReplica


@dataclass(slots=True, eq=False)
class Part:
    """One set of replicas: an upstream, or one of its shards."""

    name: str
    planned: Upstream
    dialect: Dialect
    pool: Pool  # the same one in the next plan, if it is still the same service
    roster: Roster
    warden: Warden
    gate: Gate | None
    batch_gate: Gate | None  # for the stages that batch
    depth: Depth
    retry_budget: RetryBudget

    def addressed(self, service: Service) -> Service:
        return address(service, self.dialect, self.pool, self.planned)

    def gate_of(self, stage: Stage) -> Gate | None:
        return self.batch_gate if stage.batch else self.gate

    def is_still(self, upstream: Upstream, urls: list[str]) -> bool:
        before = self.planned.parts(self.name.partition("/")[0])[self.name]
        return upstream.kind == self.planned.kind and not set(urls).isdisjoint(before)


class Fleet:
    def __init__(
        self, plan: Plan, luck: Random, lookup: Resolve, peers: Peers | None, kept: Kept, earlier: "Fleet | None"
    ) -> None:
        self._luck, self._lookup, self._peers, self._kept = luck, lookup, peers, kept
        self.limits = plan.limits_by_name
        self.gates = {name: kept.of(Gate, name) for name in self.limits}
        before: dict[str, Part] = {} if earlier is None else earlier.parts
        self.by_upstream = {
            name: [self._part(part, urls, upstream, before.get(part)) for part, urls in upstream.parts(name).items()]
            for name, upstream in plan.upstreams.items()
        }
        self.parts: dict[str, Part] = {part.name: part for parts in self.by_upstream.values() for part in parts}
        self._automatic: dict[str, Limit] = {
            name: kept.of(AutoLimit, planned.reserve, about=(name, self._pools_behind(self.gates[name])))
            for name, planned in self.limits.items()
            if planned.max_concurrency == "auto"
        }
        self._automatic |= {batch_limit(name): part.depth for name, part in self.parts.items()}
        self.paces = kept.of(PerReplica, Paces)
        if peers is not None:
            peers.limits, peers.on_change = list(self.limits), self._take_shares
        self._take_shares()

    def _part(self, name: str, urls: list[str], upstream: Upstream, earlier: Part | None) -> Part:
        if earlier is not None and earlier.is_still(upstream, urls):
            pool, roster = earlier.pool, earlier.roster
        else:
            pool, roster = Pool([], upstream.ramp_s, self._luck), Roster(name)
        warden = Warden(pool, roster, urls, upstream.ramp_s, self._lookup)
        gate = self.gates[upstream.pool or name] if upstream.has_limit else None
        batch_gate = gate or self.gates.get(batch_limit(name))
        depth, retries = self._kept.of(Depth, about=pool), self._kept.of(RetryBudget, about=pool)
        return Part(name, upstream, DIALECTS[upstream.kind], pool, roster, warden, gate, batch_gate, depth, retries)

    def _pools_behind(self, gate: Gate) -> frozenset[Pool]:
        return frozenset(part.pool for part in self.parts.values() if part.gate is gate)

    def _take_shares(self) -> None:
        for name, planned in self.limits.items():
            position, gateways = (0, 1) if self._peers is None else self._peers.place(name)
            limit, reserve = self._automatic.get(name), planned.reserve  # each gateway finds its own automatic one
            share = limit or _share(planned, position, gateways)
            if limit is None:
                reserve = min(math.ceil(reserve / gateways), share.value - 1)
            self.gates[name].follow(share, reserve, planned.max_queue, now(), preempts=planned.preempt)

    def take_care_of(self, upstreams: Iterable[str], transport: Service) -> None:
        for part in (part for name in dict.fromkeys(upstreams) for part in self.by_upstream[name]):
            upstream, health = part.planned, part.planned.health or Health()
            path = (health.path or part.dialect.health_path) if upstream.health else None
            traits_path = part.dialect.traits_path if upstream.health else None
            care = Care(path, traits_path, health, upstream.warm_up, upstream.keep_warm_s)
            part.warden.take_care(part.addressed(receive(timeout(transport, Patience()))), care)

    async def look_after_replicas(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for part in self.parts.values():
                tasks.create_task(part.warden.run())


def _share(planned: capacity.Pool, position: int, gateways: int) -> Limit:
    """The shares add up to the limit, except that no gateway is left with none."""
    each, spare = divmod(int(planned.max_concurrency), gateways)
    return Limit(max(each + (position < spare), 1))
