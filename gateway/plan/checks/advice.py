"""Warnings: settings that are valid but cannot do what their author meant."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from gateway.plan.checks.rules import overspending
from gateway.plan.problems import REMOVE, Finding, Ineffective, Location, no_effect, show_ms
from gateway.plan.schedule import Schedule, schedule
from gateway.plan.schema.pipeline import GENERATION_KEYS, Pipeline, Stage
from gateway.plan.schema.plan import Plan
from gateway.plan.schema.upstream import Upstream
from gateway.plan.schema.values import DNS

WHEN_ENFORCED = "It will act with `mode: enforce`."

_OPEN_KINDS = ("http", "grpc")  # whose routes the gateway does not know
_BUT_A_SESSION = ", unless it carries WebSockets"
_SESSION_KEYS = ("first_token_ms", "idle_ms", "stream_ms")
_FOR_STREAMS = "Add `until: first_token`, which suits those too; or remove it."
_MECHANISMS = ("hedge", "retry", "cache", "batch")
_OFF_BY_DEFAULT = (*_MECHANISMS, "finish")
# Not `finish`: like a budget or a fallback, it belongs in a first plan, ready for the day that it is enforced.
_ENFORCING_KEYS = (*_MECHANISMS, "guard", "model", "last_call_ms", "idle_ms", "stream_ms", "priority", "breaker")
_RESERVATION_KEYS = ("name", "budget_ms", "min_ms", "after", "optional", "owner", "mode")
_ROUTE_AT_END = re.compile(
    r"/v1/(chat/completions|completions|embeddings|responses|messages)$|/v2/models/.*|/collections.*"
)


def warnings(plan: Plan) -> Iterator[Finding]:
    used = {name for pipeline in plan.pipelines.values() for stage in pipeline.called for name in stage.upstreams}
    for name, upstream in plan.upstreams.items():
        at: Location = ("upstreams", name)
        if name not in used:
            yield Finding(at, f"No stage calls upstream {name!r}.", "Name it in a stage, or remove it.")
        if len({url.removesuffix("/v1") for url in upstream.all_urls}) < len(upstream.all_urls):
            yield Finding((*at, "urls"), f"Upstream {name!r} lists a URL twice.", "List each server once.")
        for url in upstream.all_urls if upstream.kind not in _OPEN_KINDS else []:
            if route := _ROUTE_AT_END.search(url, url.index("//") + 2):
                cause = f"A URL of upstream {name!r} ends in the route {route[0]}, and callers add their own."
                yield Finding((*at, "urls"), cause, f"Write {url.removesuffix(route[0])}.")
        yield from no_effect(at, f"upstream {name!r}", _for_replicas(upstream))
        if upstream.kind in _OPEN_KINDS and any(".." not in pattern for pattern in upstream.allow):
            yield Finding(
                (*at, "allow"), f"`allow` has no effect: kind {upstream.kind} has no operator routes.", REMOVE
            )
    for name, pipeline in plan.pipelines.items():
        yield from _pipeline(plan, name, pipeline)


def bare_switches(stated: dict[str, Any]) -> Iterator[Finding]:
    """Warn of mechanisms whose key has no value. That counts as absent, which leaves them off."""
    for name, pipeline in stated["pipelines"].items():
        for position, stage in enumerate(pipeline["stages"]):
            for key in (key for key in _OFF_BY_DEFAULT if stage.get(key, True) is None):
                at = ("pipelines", name, "stages", position, key)
                yield Finding(at, f"`{key}` has no value, so it is off.", f"Write `{key}: true`, or remove it.")


def _pipeline(plan: Plan, name: str, pipeline: Pipeline) -> Iterator[Finding]:
    times = schedule(pipeline, plan.upstreams)
    yield from overspending(name, pipeline)
    yield from _targets(pipeline, ("pipelines", name, "targets"))
    if why := _why_not_borrowed(pipeline):
        yield Finding(("pipelines", name, "borrow"), f"`borrow` has no effect: {why}.", REMOVE)
    for position, stage in enumerate(pipeline.stages):
        at = ("pipelines", name, "stages", position)
        if stage.upstream is None:
            why, fix = "it has no upstream, so it is never called", "Remove it, or add `upstream`."
            allowed = (*_RESERVATION_KEYS, "max_ms") if stage.budget_ms is None else _RESERVATION_KEYS
            notes = [(key, why, fix) for key in _set_keys(stage) if key not in allowed]
            if pipeline.is_auto(stage) and not _is_measured(stage, pipeline, times):
                cause = f"The time of stage {stage.name!r} cannot be learned: no call comes right after it."
                yield Finding(at, cause, "Give it a budget_ms.")
        else:
            kind = plan.upstreams[stage.upstream].kind
            has_sessions = kind == "triton" and stage.grpc_port is not None
            notes = [
                *_for_kind(stage, kind, has_shards=bool(plan.upstreams[stage.upstream].shards)),
                *_for_mode(stage, pipeline),
                *(note for note in _for_times(stage, times) if not (has_sessions and note[0] in _SESSION_KEYS)),
                *_for_repeats(stage, kind),
            ]
            yield from _fallbacks(stage, kind, at)
            if stage.last_call_ms and stage.last_call_ms >= pipeline.budget_ms:
                cause = f"With this last_call_ms, stage {stage.name!r} can never call a tool: no run has more time."
                yield Finding((*at, "last_call_ms"), cause, "Lower it.")
        if stage.optional and stage.min_ms and stage.budget_ms:
            notes.append(("min_ms", "nothing is kept for an optional stage", REMOVE))
        yield from no_effect(at, f"stage {stage.name!r}", notes)


def _is_measured(stage: Stage, pipeline: Pipeline, times: Schedule) -> bool:
    """The application's own time shows only as the gap before a call."""
    return any(other.upstream and stage.name in times.waits_for[other.name] for other in pipeline.stages)


def warnings_about_times(pipeline: Pipeline, times: Schedule) -> int:
    """Count the warnings that another split of the pipeline's time could remove."""
    notes = [note for stage in pipeline.stages if stage.upstream for note in _for_times(stage, times)]
    return len(notes) + bool(_why_not_borrowed(pipeline))


def _why_not_borrowed(pipeline: Pipeline) -> str | None:
    is_pointless = pipeline.borrow and all(stage.max_ms == stage.budget_ms is not None for stage in pipeline.stages)
    return "every stage's max_ms is its budget_ms" if is_pointless else None


def _targets(pipeline: Pipeline, at: Location) -> Iterator[Finding]:
    targets_ms = pipeline.targets.percentiles_ms
    for (lower, lower_ms), (higher, higher_ms) in pairwise(targets_ms.items()):
        if lower_ms > higher_ms:
            cause = f"The {lower} target ({show_ms(lower_ms)}) is above the {higher} target ({show_ms(higher_ms)})."
            yield Finding((*at, f"{lower}_ms"), cause, "Swap them, or lower it.")
    for name, target_ms in targets_ms.items():
        if target_ms > pipeline.budget_ms and not any(map(pipeline.observes, pipeline.stages)):
            cause = f"The {name} target ({show_ms(target_ms)}) is above the budget, which ends every call sooner."
            yield Finding((*at, f"{name}_ms"), cause, f"Lower it to {show_ms(pipeline.budget_ms)} or less.")


def _set_keys(stage: Stage) -> list[str]:
    return [key for key in Stage.model_fields if key in stage.model_fields_set]


def _for_kind(stage: Stage, kind: str, *, has_shards: bool) -> Iterator[Ineffective]:
    for key in _set_keys(stage):
        if key in GENERATION_KEYS and kind in ("qdrant", *_OPEN_KINDS) and not (key == "partial" and has_shards):
            yield key, f"kind {kind} has no text-generation routes", "Remove it, or check the upstream's kind."
        elif key == "last_call_ms" and kind != "openai":
            yield key, f"kind {kind} has no tool calls", REMOVE
        elif key == "idempotent" and kind not in _OPEN_KINDS:
            yield key, f"kind {kind} knows which of its routes are safe to repeat", REMOVE
        elif key in ("model", "until", "idle_ms") and kind == "qdrant":
            yield key, "Qdrant has neither models nor streams", REMOVE
        elif key == "model" and kind == "grpc":
            yield key, "the gateway does not know the fields of this service", REMOVE


def _for_replicas(upstream: Upstream) -> Iterator[Ineffective]:
    if upstream.keep_warm_s and not upstream.warm_up:
        yield "keep_warm_s", "there are no warm_up requests to send", "Add `warm_up`."
    if "ramp_s" in upstream.model_fields_set and all(map(_is_one_replica, upstream.parts("").values())):
        yield "ramp_s", "a single replica takes every call", REMOVE
    has_no_path = upstream.health and not upstream.health.path
    if upstream.kind == "http" and "health" in upstream.model_fields_set and has_no_path:
        yield "health", "kind http has no health route of its own", "Give it a `path`."


def _is_one_replica(urls: list[str]) -> bool:
    return len(urls) == 1 and not urls[0].startswith(DNS)


def _for_repeats(stage: Stage, kind: str) -> Iterator[Ineffective]:
    if kind == "http" and "idempotent" not in stage.model_fields_set:
        fix = "Set `idempotent` to true or to the safe paths; or to false if GETs are all that you need."
        for key, is_on in (("hedge", stage.hedge), ("retry", stage.retry), ("cache", stage.caching)):
            if is_on:
                yield key, "on kind http it acts only on GET, since no POST is known to be safe to repeat", fix
    if kind == "grpc" and not stage.idempotent:
        uses = {"hedge": stage.hedge, "retry": stage.retry, "cache": stage.caching, "optional": stage.optional}
        for key in (key for key, is_on in (uses | {"fallback": "skip" in stage.fallback}).items() if is_on):
            yield key, "no method is known to be safe to repeat or skip", "List the reads under `idempotent`."
    if stage.hedge and stage.hedge.after_ms and "quantile" in stage.hedge.model_fields_set:
        yield "hedge.quantile", "after_ms fixes the delay", REMOVE
    if stage.retry and stage.retry.attempts == 1:
        yield "retry", "attempts counts the first one too", "Raise it to 2."
    if stage.cache and "stale_s" in stage.cache.model_fields_set and "cache" not in stage.fallback:
        yield "cache.stale_s", "only the cache fallback uses stale answers", "Add `cache` to its `fallback`."
    if "cache" in stage.fallback and stage.cache and not stage.cache.stale_s:
        yield "fallback", "with a stale_s of 0 the cache step never has an answer", "Raise stale_s."


def _for_mode(stage: Stage, pipeline: Pipeline) -> Iterator[Ineffective]:
    if pipeline.observes(stage):
        for key in _set_keys(stage):
            if key in _ENFORCING_KEYS:
                yield key, "observe mode changes nothing", WHEN_ENFORCED
    if stage.tokens and stage.tokens.model_fields_set:
        if stage.until == "first_token":
            yield "tokens", "nothing is capped with `until: first_token`", REMOVE
        elif not stage.partial:
            yield "tokens", "nothing is capped with `partial: false`", REMOVE
    if stage.finish and stage.finish.notice and not stage.partial:
        yield "finish.notice", "nothing is shortened with `partial: false`", REMOVE
    if stage.finish and stage.finish.brief and stage.until == "first_token":
        yield "finish.brief", "every answer has time with `until: first_token`", REMOVE


def _for_times(stage: Stage, times: Schedule) -> Iterator[Ineffective]:
    time = times.stages[stage.name]
    if stage.stream_ms and stage.until != "first_token":
        yield "stream_ms", f"the allowance covers the whole stream{_BUT_A_SESSION}", _FOR_STREAMS
    if stage.idle_ms and stage.stream_ms and stage.idle_ms >= stage.stream_ms:
        yield "idle_ms", "stream_ms always ends first", "Lower it."
    if time.budget_ms is None:
        return
    reachable_ms = times.reachable_ms(stage.name)
    most_ms = min(time.max_ms, reachable_ms)
    why = f"the stage never gets more than {show_ms(most_ms)}"
    if stage.max_ms and stage.max_ms > reachable_ms:
        yield "max_ms", why, "Lower it."
    for key, wait_ms in stage.waits_ms.items():
        if wait_ms >= most_ms:
            yield (key, why + _BUT_A_SESSION, _FOR_STREAMS) if key == "idle_ms" else (key, why, "Lower it.")


def _fallbacks(stage: Stage, kind: str, at: Location) -> Iterator[Finding]:
    answered = False
    for position, step in enumerate(stage.fallback):
        here = (*at, "fallback", position)
        if answered:
            yield Finding(here, "This fallback step is never reached: an earlier one always answers.", REMOVE)
        elif step == "cache" and "skip" in stage.fallback[:position] and kind != "triton":
            yield Finding(here, "`cache` is not reached wherever `skip` has an answer.", "Put `cache` first.")
        elif isinstance(step, str):
            continue
        elif step.static is None:
            if step.upstream == stage.upstream and step.model in (None, stage.model):
                yield Finding(here, "This step asks the same upstream for the same model.", "Use `retry` for that.")
        elif step.static.text is None or step.static.status >= 400 or kind == "http":
            answered = True
        elif kind == "qdrant":
            yield Finding(here, "`static.text` has no effect: Qdrant has no text answers.", "Use `json` or `skip`.")
    has_useless_step = any(step == "skip" or (not isinstance(step, str) and step.static) for step in stage.chain)
    if kind == "triton" and has_useless_step and not (answered or stage.has_generation_keys):
        yield Finding(
            (*at, "fallback" if stage.fallback else "optional"),
            f"Stage {stage.name!r} has no fallback for Triton's infer, which `skip` and `static.text` cannot answer.",
            "Add {static: {json: ...}} with the outputs that the application reads; for generate, write `tokens: {}`.",
        )
