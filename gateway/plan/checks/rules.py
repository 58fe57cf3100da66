"""Mistakes that show only when one part of a plan is held against another."""

from collections.abc import Iterator

from gateway.core import ENTRY
from gateway.plan.auto_budgets import LEAST_AUTO_MS, least_budgets_ms
from gateway.plan.loading.source import Node
from gateway.plan.problems import Finding, Location, show_ms, suggest
from gateway.plan.schedule import schedule
from gateway.plan.schema.pipeline import Pipeline, Stage
from gateway.plan.schema.plan import Plan

_NEVER_BLANK = {
    "upstream": "Name one; or remove it, if this is the application's own time.",
    "guard": "Indent its keys below it; or remove it, if nothing is to be checked.",
}


def mistakes(plan: Plan, *, needs_budgets: bool = True) -> Iterator[Finding]:
    for name, pipeline in plan.pipelines.items():
        found: list[Finding] = []
        earlier: dict[str, Stage] = {}
        for position, stage in enumerate(pipeline.stages):
            at = ("pipelines", name, "stages", position)
            found += _references(plan, stage, earlier, at)
            found += _times(stage, at) if needs_budgets else ()
            earlier[stage.name] = stage
        yield from found
        if needs_budgets and not found and pipeline.mode == "enforce":
            yield from overspending(name, pipeline)


def blank_keys(root: Node) -> Iterator[Finding]:
    """Refuse a blank key that would do harm if it were treated as absent."""
    for name, pipeline in root.children["pipelines"].children.items():
        for position, stage in pipeline.children["stages"].children.items():
            for key, fix in _NEVER_BLANK.items():
                if key in stage.children and stage.children[key].is_blank:
                    yield Finding(("pipelines", name, "stages", position, key), f"`{key}` is blank.", fix)


def overspending(name: str, pipeline: Pipeline) -> Iterator[Finding]:
    times = schedule(pipeline)
    if times.buffer_ms < 0:
        largest = max(times.longest_chain, key=least_budgets_ms(pipeline).__getitem__)
        has_auto = any(times.stages[stage].is_auto for stage in times.longest_chain)
        counting = f", counting each auto stage as its min_ms or {show_ms(LEAST_AUTO_MS)}" * has_auto
        meant_seconds = (
            pipeline.budget_ms <= 60 and pipeline.budget_ms * 10 < times.chain_ms <= pipeline.budget_ms * 1000
        )
        hint = f"Did you mean {pipeline.budget_ms:g}s? " if meant_seconds else ""
        yield Finding(
            ("pipelines", name, "budget_ms"),
            f"Pipeline {name!r} has {show_ms(pipeline.budget_ms)}, but its longest chain "
            f"({' > '.join(times.longest_chain)}) adds up to {show_ms(times.chain_ms)}{counting}.",
            f"{hint}Cut {show_ms(-times.buffer_ms)} (the largest stage is {largest!r}), raise its budget_ms, "
            "or mark stages that run side by side with `after`.",
        )


def _references(plan: Plan, stage: Stage, earlier: dict[str, Stage], at: Location) -> Iterator[Finding]:
    if stage.name in earlier:
        yield Finding((*at, "name"), f"This pipeline already has a stage {stage.name!r}.", "Rename one of the two.")
    if stage.name == ENTRY:
        yield Finding((*at, "name"), "The stage name 'entry' is reserved.", "Choose another.")
    if stage.upstream is not None and stage.upstream not in plan.upstreams:
        fix = suggest(stage.upstream, plan.upstreams) if plan.upstreams else "Define it under `upstreams`."
        yield Finding((*at, "upstream"), f"There is no upstream {stage.upstream!r}.", fix)
    if "cache" in stage.fallback and "cache" in stage.model_fields_set and stage.cache is None:
        cause = f"Stage {stage.name!r} has `cache: false`, but its `cache` fallback would store answers."
        yield Finding((*at, "cache"), cause, "Remove one of the two.")
    for position, step in enumerate(stage.fallback):
        if isinstance(step, str) or step.upstream is None:
            continue
        here, own = (*at, "fallback", position, "upstream"), plan.upstreams.get(stage.upstream or "")
        if (other := plan.upstreams.get(step.upstream)) is None:
            yield Finding(here, f"There is no upstream {step.upstream!r}.", suggest(step.upstream, plan.upstreams))
        elif own is not None and other.kind != own.kind:
            cause = f"Upstream {step.upstream!r} is of kind {other.kind}, and this stage's calls are for {own.kind}."
            yield Finding(here, cause, "Fall back on an upstream of the same kind.")
    for position, awaited in enumerate(stage.after or []):
        if awaited not in earlier:
            yield Finding(
                (*at, "after", position),
                f"Stage {stage.name!r} waits for {awaited!r}, which is not listed before it.",
                suggest(awaited, earlier) if earlier else "List stages in calling order.",
            )


def _times(stage: Stage, at: Location) -> Iterator[Finding]:
    if stage.budget_ms is None:
        if stage.min_ms and stage.max_ms and stage.min_ms > stage.max_ms:
            cause = f"min_ms ({show_ms(stage.min_ms)}) is above max_ms ({show_ms(stage.max_ms)})."
            yield Finding((*at, "min_ms"), cause, "Lower it.")
        return
    budget = f"the stage's budget_ms ({show_ms(stage.budget_ms)})"
    if stage.min_ms and stage.min_ms > stage.budget_ms:
        yield Finding((*at, "min_ms"), f"min_ms ({show_ms(stage.min_ms)}) is above {budget}.", "Lower it.")
    if stage.max_ms and stage.max_ms < stage.budget_ms:
        yield Finding((*at, "max_ms"), f"max_ms ({show_ms(stage.max_ms)}) is below {budget}.", "Raise it.")
