"""Mistakes and warnings about pools, priorities, forwarding, batches and shards."""

import math
from collections.abc import Iterator

from gateway.plan.problems import REMOVE, Finding, Ineffective, Location, no_effect, suggest
from gateway.plan.schema.pipeline import Stage
from gateway.plan.schema.plan import Plan
from gateway.plan.schema.upstream import Upstream

_FORWARDS = {"openai": ["priority"], "triton": ["priority", "timeout"], "qdrant": ["timeout"]}


def mistakes(plan: Plan) -> Iterator[Finding]:
    for name, upstream in plan.upstreams.items():
        yield from _addresses(name, upstream, ("upstreams", name))
        at = ("upstreams", name, "pool")
        if upstream.pool is not None and upstream.pool not in plan.pools:
            fix = suggest(upstream.pool, plan.pools) if plan.pools else "Define it under `pools`."
            yield Finding(at, f"There is no pool {upstream.pool!r}.", fix)
        if upstream.pool is not None and upstream.max_concurrency is not None:
            cause = f"Upstream {name!r} has both a pool and a max_concurrency of its own."
            yield Finding(at, cause, "Remove one. A pool's `reserve` keeps slots free for high priority.")
        if name in plan.pools and upstream.max_concurrency is not None:
            cause = f"Upstream {name!r} has a limit of its own under this name."
            yield Finding(("pools", name), cause, "Rename the pool.")
    for name, pool in plan.pools.items():
        if pool.max_concurrency != "auto" and pool.reserve >= pool.max_concurrency:
            cause = f"Pool {name!r} reserves all of its {pool.max_concurrency} slots for high priority."
            yield Finding(("pools", name, "reserve"), cause, "Lower it.")


def _addresses(name: str, upstream: Upstream, at: Location) -> Iterator[Finding]:
    if not upstream.shards:
        if not (upstream.urls or upstream.grpc_urls):
            yield Finding((*at, "urls"), "`urls` is missing.", "Add it to the block that starts here.")
        return
    if upstream.urls:
        yield Finding((*at, "shards"), f"Upstream {name!r} has both urls and shards.", "Give each shard its urls.")
    if upstream.kind not in ("qdrant", "http"):
        cause = f"Answers of kind {upstream.kind} cannot be merged."
        yield Finding((*at, "shards"), cause, "If these are copies of one service, list them under `urls`.")
    elif upstream.kind == "http" and upstream.merge is None:
        cause = f"Upstream {name!r} has shards, but does not say how to merge their answers."
        yield Finding((*at, "shards"), cause, "Add a line like merge: {list: results, score: score, limit: top_k}.")
    elif upstream.merge and upstream.merge.offset and not upstream.merge.limit:
        cause = f"Upstream {name!r} has a merge.offset, but no merge.limit to say where a page ends."
        yield Finding((*at, "merge", "offset"), cause, "Add the request's field for it, like limit: top_k.")
    if (upstream.min_shards or 0) > len(upstream.shards):
        yield Finding((*at, "min_shards"), f"Upstream {name!r} has only {len(upstream.shards)} shards.", "Lower it.")


def warnings(plan: Plan) -> Iterator[Finding]:
    for name, upstream in plan.upstreams.items():
        yield from no_effect(("upstreams", name), f"upstream {name!r}", _for_upstream(upstream))
    for name in plan.pools:
        yield from _for_pool(plan, name)
    for name, pipeline in plan.pipelines.items():
        for position, stage in enumerate(pipeline.stages):
            at = ("pipelines", name, "stages", position)
            if stage.upstream:
                yield from no_effect(at, f"stage {stage.name!r}", _for_stage(plan, stage))
            if stage.batch and stage.budget_ms and stage.batch.window_ms >= stage.budget_ms:
                cause = f"Stage {stage.name!r} has a batch window as long as its budget, so calls may wait to the last."
                yield Finding((*at, "batch"), cause, "Lower window_ms; a few milliseconds are usual.")
            sharded = [plan.upstreams[each] for each in stage.upstreams if plan.upstreams[each].shards]
            if not stage.partial and any((each.min_shards or math.inf) < len(each.shards) for each in sharded):
                cause = f"With `partial: false`, stage {stage.name!r} needs every shard, whatever min_shards says."
                yield Finding((*at, "partial"), cause, "Remove one of the two.")
            if any(each.kind == "http" for each in sharded):
                yield from _for_http_shards(stage, at)


def _for_http_shards(stage: Stage, at: Location) -> Iterator[Finding]:
    if "idempotent" not in stage.model_fields_set:
        cause = f"Stage {stage.name!r} will refuse every POST, since a write must not go to all shards."
        yield Finding(at, cause, "List its search routes under `idempotent`; or set it to false for GETs.")
    elif stage.idempotent == ["*"]:
        cause = f"Stage {stage.name!r} will send every POST to all shards, even one that is a write."
        yield Finding((*at, "idempotent"), cause, "List its search routes in place of true.")


def _for_upstream(upstream: Upstream) -> Iterator[Ineffective]:
    for field in upstream.forward:
        if field not in _FORWARDS.get(upstream.kind, ()):
            yield "forward", f"kind {upstream.kind} has no field for a {field}", f"Remove {field}."
    for key in ("min_shards", "order", "merge"):
        if getattr(upstream, key) is not None and not upstream.shards:
            yield key, "it has no shards", REMOVE
    if upstream.merge and upstream.shards and upstream.kind == "qdrant":
        yield "merge", "Qdrant's answers are merged as they are", REMOVE


def _for_pool(plan: Plan, name: str) -> Iterator[Finding]:
    pool, members = plan.pools[name], {each for each, upstream in plan.upstreams.items() if upstream.pool == name}
    stages = [
        stage for pipeline in plan.pipelines.values() for stage in pipeline.called if members & {*stage.upstreams}
    ]
    if not members:
        yield Finding(("pools", name), f"No upstream is in pool {name!r}.", f"Give one `pool: {name}`, or remove it.")
        return
    if pool.reserve and not any(stage.priority == "high" for stage in stages):
        cause = f"Pool {name!r} reserves slots that no call can use: none of its stages has high priority."
        yield Finding(("pools", name, "reserve"), cause, "Give one `priority: high`, or remove it.")
    generating = [stage for stage in stages if plan.upstreams[stage.upstreams[0]].kind in ("openai", "triton")]
    if pool.preempt and not (any(stage.partial for stage in generating) and any(s.priority != "low" for s in stages)):
        cause = f"`preempt` has no effect on pool {name!r}: it has no generation that may be cut, or nothing above low."
        yield Finding(("pools", name, "preempt"), cause, REMOVE)


def _for_stage(plan: Plan, stage: Stage) -> Iterator[Ineffective]:
    upstreams = [plan.upstreams[name] for name in stage.upstreams]
    acts = any(each.has_limit or "priority" in {*each.forward} & {*_FORWARDS.get(each.kind, ())} for each in upstreams)
    if "priority" in stage.model_fields_set and not acts:
        fix = "Give its upstream `max_concurrency`, a `pool` or `forward: [priority]`."
        yield "priority", "it has neither a queue nor `forward` to act on", fix
    if stage.batch and upstreams[0].kind not in ("openai", "triton"):
        yield "batch", "only OpenAI's embeddings and Triton's infer are batched", REMOVE
