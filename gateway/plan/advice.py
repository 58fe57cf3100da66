"""Warnings: settings that are valid but cannot do what their author meant."""

import re
from collections.abc import Iterator

from gateway.plan.problems import Finding, Location, show_ms
from gateway.plan.rules import overspending
from gateway.plan.schedule import Schedule, schedule
from gateway.plan.schema import Pipeline, Plan, Stage

_GENERATION_KEYS = ("tokens", "partial")
_STREAM_KEYS = (*_GENERATION_KEYS, "until", "first_token_ms", "idle_ms")
_ENFORCING_KEYS = ("model", "last_call_ms", "idle_ms", "stream_ms")
_RESERVATION_KEYS = ("name", "budget_ms", "min_ms", "after", "optional", "owner", "mode")
_ROUTE_AT_END = re.compile(
    r"/v1/(chat/completions|completions|embeddings|responses|messages)$|/v2/models/.*|/collections.*"
)
_REMOVE = "Remove it."

Note = tuple[str, str, str]  # the key, why it cannot act, the fix


def warnings(plan: Plan) -> Iterator[Finding]:
    used = {stage.upstream for pipeline in plan.pipelines.values() for stage in pipeline.stages}
    for name, upstream in plan.upstreams.items():
        at: Location = ("upstreams", name)
        if name not in used:
            yield Finding(at, f"No stage calls upstream {name!r}.", "Name it in a stage, or remove it.")
        if len(set(upstream.urls)) < len(upstream.urls):
            yield Finding((*at, "urls"), f"Upstream {name!r} lists a URL twice.", "List each replica once.")
        for url in upstream.urls if upstream.kind != "http" else []:
            if route := _ROUTE_AT_END.search(url, url.index("//") + 2):
                cause = f"A URL of upstream {name!r} ends in the route {route[0]}, and callers add their own."
                yield Finding((*at, "urls"), cause, f"Write {url.removesuffix(route[0])}.")
        if upstream.kind == "http" and any(".." not in pattern for pattern in upstream.allow):
            yield Finding((*at, "allow"), "`allow` has no effect: kind http has no operator routes.", _REMOVE)
    for name, pipeline in plan.pipelines.items():
        yield from _pipeline(plan, name, pipeline)


def _pipeline(plan: Plan, name: str, pipeline: Pipeline) -> Iterator[Finding]:
    times = schedule(pipeline)
    yield from overspending(name, pipeline)
    if pipeline.borrow and (times.buffer_ms <= 0 or all(stage.max_ms for stage in pipeline.stages)):
        why = "the stages leave no buffer" if times.buffer_ms <= 0 else "every stage has its own max_ms"
        yield Finding(("pipelines", name, "borrow"), f"`borrow` has no effect: {why}.", _REMOVE)
    for position, stage in enumerate(pipeline.stages):
        at = ("pipelines", name, "stages", position)
        if stage.upstream is None:
            why = "it has no upstream, so it is never called"
            notes = [
                (key, why, "Remove it, or add `upstream`.") for key in _set_keys(stage) if key not in _RESERVATION_KEYS
            ]
        else:
            kind = plan.upstreams[stage.upstream].kind
            notes = [*_for_kind(stage, kind), *_for_mode(stage, pipeline), *_for_times(stage, times)]
            yield from _fallbacks(stage, kind, at)
            if stage.last_call_ms and stage.last_call_ms >= pipeline.budget_ms:
                cause = f"With this last_call_ms, stage {stage.name!r} can never call a tool: no run has more time."
                yield Finding((*at, "last_call_ms"), cause, "Lower it.")
        if stage.optional and stage.min_ms:
            notes.append(("min_ms", "nothing is kept for an optional stage", _REMOVE))
        for key, why, fix in notes:
            yield Finding((*at, key), f"`{key}` has no effect on stage {stage.name!r}: {why}.", fix)


def _set_keys(stage: Stage) -> list[str]:
    return [key for key in Stage.model_fields if key in stage.model_fields_set]


def _for_kind(stage: Stage, kind: str) -> Iterator[Note]:
    for key in _set_keys(stage):
        if key in _GENERATION_KEYS and kind in ("qdrant", "http"):
            yield key, f"kind {kind} has no text-generation routes", "Remove it, or check the upstream's kind."
        elif key == "last_call_ms" and kind != "openai":
            yield key, f"kind {kind} has no tool calls", _REMOVE
        elif key == "idempotent" and kind != "http":
            yield key, f"kind {kind} knows which of its routes are safe to repeat", _REMOVE
        elif key in ("model", "until", "idle_ms") and kind == "qdrant":
            yield key, "Qdrant has neither models nor streams", _REMOVE


def _for_mode(stage: Stage, pipeline: Pipeline) -> Iterator[Note]:
    if pipeline.observes(stage):
        for key in _set_keys(stage):
            if key in _ENFORCING_KEYS:
                yield key, "observe mode changes nothing", "It will act with `mode: enforce`."
    if stage.tokens and stage.tokens.model_fields_set:
        if stage.until == "first_token":
            yield "tokens", "nothing is capped with `until: first_token`", _REMOVE
        elif not stage.partial:
            yield "tokens", "nothing is capped with `partial: false`", _REMOVE


def _for_times(stage: Stage, times: Schedule) -> Iterator[Note]:
    time = times.stages[stage.name]
    if stage.stream_ms and stage.until != "first_token":
        yield "stream_ms", "the allowance already covers the whole stream", "Add `until: first_token`, or remove it."
    if stage.idle_ms and stage.stream_ms and stage.idle_ms >= stage.stream_ms:
        yield "idle_ms", "stream_ms always ends first", "Lower it."
    if stage.budget_ms is None:
        return
    reachable_ms = max(times.budget_ms - time.later_ms, stage.budget_ms)
    most = f"the stage never gets more than {show_ms(min(time.max_ms, reachable_ms))}"
    if stage.max_ms and stage.max_ms > reachable_ms:
        yield "max_ms", most, "Lower it."
    if stage.first_token_ms and stage.first_token_ms >= min(time.max_ms, reachable_ms):
        yield "first_token_ms", most, "Lower it."
    if stage.idle_ms and stage.until == "end" and stage.idle_ms >= min(time.max_ms, reachable_ms):
        yield "idle_ms", most, "Lower it."


def _fallbacks(stage: Stage, kind: str, at: Location) -> Iterator[Finding]:
    answered = False
    for position, step in enumerate(stage.fallback):
        here = (*at, "fallback", position)
        if answered:
            yield Finding(here, "This fallback step is never reached: an earlier one always answers.", _REMOVE)
        elif step is None:
            answered = kind == "http"
        elif step.static.text is None or step.static.status >= 400 or kind == "http":
            answered = True
        elif kind == "qdrant":
            yield Finding(here, "`static.text` has no effect: Qdrant has no text answers.", "Use `json` or `skip`.")
    # Only the route shows whether a Triton stage generates text, so go by the keys that it sets.
    generates = any(key in stage.model_fields_set for key in _STREAM_KEYS)
    if kind == "triton" and stage.chain and not (answered or generates):
        yield Finding(
            (*at, "fallback" if stage.fallback else "optional"),
            f"Stage {stage.name!r} has no fallback for Triton's infer, which `skip` and `static.text` cannot answer.",
            "Add {static: {json: ...}} with the outputs that the application reads; for generate, write `tokens: {}`.",
        )
