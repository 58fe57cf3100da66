"""What the gateway knows of the upstreams, which every stage that calls them shares."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

from gateway.core.call import Replica, Service
from gateway.dialects import DIALECTS
from gateway.dialects.http import Dialect
from gateway.layers.address import address
from gateway.layers.receive import receive
from gateway.layers.timeout import Patience, timeout
from gateway.layers.upkeep import Care, Upkeep
from gateway.plan import capacity
from gateway.plan.mechanisms import Health
from gateway.plan.schema import Plan, Upstream
from gateway.policy.gate import Gate
from gateway.policy.limit import AutoLimit, Limit
from gateway.policy.pace import Paces
from gateway.policy.pool import Pool
from gateway.policy.retry_budget import RetryBudget


@dataclass(slots=True, eq=False)
class Part:
    """One set of replicas: an upstream, or one of its shards."""

    name: str
    planned: Upstream
    dialect: Dialect
    pool: Pool
    gate: Gate | None
    retry_budget: RetryBudget

    def addressed(self, service: Service) -> Service:
        return address(service, self.dialect, self.pool, self.planned.headers)


class Fleet:
    def __init__(self, plan: Plan, luck: Random) -> None:
        self.gates = {name: _gate(name, pool) for name, pool in plan.pools.items()}
        self.by_upstream = {
            name: [self._part(part, urls, upstream, luck) for part, urls in upstream.parts(name).items()]
            for name, upstream in plan.upstreams.items()
        }
        self.parts = {part.name: part for parts in self.by_upstream.values() for part in parts}
        self.paces = {replica: Paces() for part in self.parts.values() for replica in part.pool.replicas}
        self._upkeeps: list[Upkeep] = []

    def _part(self, name: str, urls: list[str], upstream: Upstream, luck: Random) -> Part:
        gate = None if upstream.pool is None else self.gates[upstream.pool]
        if upstream.max_concurrency is not None:
            gate = self.gates[name] = _gate(name, capacity.Pool(max_concurrency=upstream.max_concurrency))
        pool = Pool([Replica(name, url) for url in dict.fromkeys(urls)], upstream.ramp_s, luck)
        return Part(name, upstream, DIALECTS[upstream.kind], pool, gate, RetryBudget())

    def take_care_of(self, upstreams: Iterable[str], transport: Service) -> None:
        for part in (part for name in dict.fromkeys(upstreams) for part in self.by_upstream[name]):
            upstream, health = part.planned, part.planned.health or Health()
            path = (health.path or part.dialect.health_path) if upstream.health else None
            care = Care(path, health.path is not None, health.interval_s, upstream.warm_up, upstream.keep_warm_s)
            send = part.addressed(receive(timeout(transport, Patience())))
            self._upkeeps += [Upkeep(send, part.pool, replica, care) for replica in part.pool.replicas]

    async def look_after_replicas(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for upkeep in self._upkeeps:
                tasks.create_task(upkeep.run())


def _gate(name: str, planned: capacity.Pool) -> Gate:
    limit = AutoLimit(planned.reserve) if planned.max_concurrency == "auto" else Limit(planned.max_concurrency)
    return Gate(name, limit, planned.reserve, planned.max_queue, preempts=planned.preempt)
