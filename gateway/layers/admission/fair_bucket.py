"""A token bucket for each tenant. New tokens go by weight to those that are not full, so none is wasted."""

from dataclasses import dataclass

from gateway.core.tenant import OTHERS, Tenant

_MAX_BUCKETS = 32  # chosen: each new run fills them all. Past it, further tenants that a header names share one.


@dataclass(slots=True)
class _Bucket:
    weight: float
    lacking: float = 0.0  # tokens, against a full bucket


class FairBuckets:
    def __init__(self) -> None:
        self._buckets: dict[Tenant, _Bucket] = {}  # only those that are not full

    def _key(self, tenant: Tenant) -> Tenant:
        has_room = len(self._buckets) < _MAX_BUCKETS or tenant.source != "header" or tenant in self._buckets
        return tenant if has_room else OTHERS

    def lacking(self, tenant: Tenant) -> float:
        bucket = self._buckets.get(self._key(tenant))
        return 0 if bucket is None else bucket.lacking

    def take(self, tenant: Tenant, tokens: float, weight: float) -> None:
        bucket = self._buckets.setdefault(self._key(tenant), _Bucket(weight))
        bucket.weight, bucket.lacking = weight, bucket.lacking + tokens

    def fill(self, tokens: float) -> None:
        weights = sum(bucket.weight for bucket in self._buckets.values())
        for tenant, bucket in sorted(self._buckets.items(), key=lambda each: each[1].lacking / each[1].weight):
            given = min(bucket.lacking, tokens * bucket.weight / max(weights, bucket.weight))
            bucket.lacking, tokens, weights = bucket.lacking - given, tokens - given, weights - bucket.weight
            if bucket.lacking <= 0:
                del self._buckets[tenant]

    def clear(self) -> None:
        self._buckets.clear()
