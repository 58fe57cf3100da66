"""The concurrency limiters of a plan, and this gateway's share of each limit."""

import math
from functools import partial

from gateway.core import now
from gateway.core.registry import Owner, Registry
from gateway.layers.admission.adaptive_limit import AutoLimit, Limit
from gateway.layers.admission.limiter import ConcurrencyLimiter
from gateway.layers.batching.batch_concurrency import BatchConcurrency
from gateway.plan.schema.plan import Plan, batch_limit
from gateway.store.peers import Peers
from gateway.upstreams.replica_sets import ReplicaSet, Upstreams


class Limiters:
    def __init__(self, plan: Plan, upstreams: Upstreams, registry: Registry, peers: Peers | None) -> None:
        self._planned, self._registry, self._peers = plan.limits_by_name, registry, peers
        self.by_name = {
            name: registry.get("limiter", Owner(upstream=name), partial(ConcurrencyLimiter, name))
            for name in self._planned
        }
        replica_sets = upstreams.replica_sets.values()
        self._automatic: dict[str, Limit] = {batch_limit(each.name): self.batches_of(each) for each in replica_sets}
        for name, pool in self._planned.items():
            if pool.max_concurrency == "auto" and name not in self._automatic:
                servers = frozenset(each.members for each in replica_sets if self.of(each) is self.by_name[name])
                make = partial(AutoLimit, pool.reserve)
                self._automatic[name] = registry.get("limit", Owner(upstream=name), make, (pool.reserve, servers))
        registry.on_commit(self._commit)

    def of(self, replica_set: ReplicaSet, *, batches: bool = False) -> ConcurrencyLimiter | None:
        """The replica set's limiter. One with no limit in the plan still has one for the stages that batch."""
        if replica_set.planned.has_limit:
            return self.by_name[replica_set.planned.pool or replica_set.name]
        return self.by_name.get(batch_limit(replica_set.name)) if batches else None

    def batches_of(self, replica_set: ReplicaSet) -> BatchConcurrency:
        return self._registry.get("batches", Owner(upstream=replica_set.name), BatchConcurrency, replica_set.members)

    def _commit(self) -> None:
        if self._peers is not None:
            self._peers.limits, self._peers.on_change = list(self._planned), self._take_shares
        self._take_shares()

    def _take_shares(self) -> None:
        for name, pool in self._planned.items():
            limit, reserve = self._automatic.get(name), pool.reserve  # each gateway finds its own automatic limit
            if limit is None:
                # The shares add up to the limit, except that no gateway is left with none.
                position, gateways = (0, 1) if self._peers is None else self._peers.place(name)
                each, spare = divmod(int(pool.max_concurrency), gateways)
                limit = Limit(max(each + (position < spare), 1))
                reserve = min(math.ceil(reserve / gateways), limit.value - 1)
            self.by_name[name].follow(limit, reserve, pool.max_queue, now(), preempts=pool.preempt)
