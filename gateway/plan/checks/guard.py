"""Mistakes and warnings about guards. One that could not check every text in time is refused."""

from collections.abc import Iterator

from gateway.plan.problems import Finding, Location, suggest
from gateway.plan.schema.pipeline import Pipeline, Stage
from gateway.plan.schema.plan import Plan
from gateway.plan.stage_graph import StageGraph


def mistakes(plan: Plan) -> Iterator[Finding]:
    for at, pipeline, stage, name in _guarded(plan):
        if (kind := plan.upstreams[stage.upstreams[0]].kind) not in ("openai", "triton"):
            yield Finding(at, f"A guard cannot read the answers of kind {kind}.", "Use kind openai or triton.")
        if stage.grpc_port is not None:
            cause = f"Stage {stage.name!r} has a guard, and its calls over gRPC would not be checked."
            yield Finding(at, cause, "Remove its grpc_port.")
        if finding := _safety_stage(plan, pipeline, stage, name):
            yield Finding((*at, "stage"), *finding)


def warnings(plan: Plan) -> Iterator[Finding]:
    for at, pipeline, _, name in _guarded(plan):
        chain = next(each for each in pipeline.stages if each.name == name).chain
        if any(step == "skip" or (not isinstance(step, str) and step.static) for step in chain):
            cause = f"To a guard, a skipped or static answer of stage {name!r} is no verdict, so the text is dropped."
            yield Finding((*at, "stage"), cause, "To keep answering, give that stage replicas or a fallback upstream.")


def _guarded(plan: Plan) -> Iterator[tuple[Location, Pipeline, Stage, str]]:
    """Each guard's place, pipeline and stage, and the name of its safety stage."""
    for name, pipeline in plan.pipelines.items():
        for position, stage in enumerate(pipeline.stages):
            if stage.guard is not None and stage.upstream is not None:
                yield ("pipelines", name, "stages", position, "guard"), pipeline, stage, stage.guard.stage


def _safety_stage(plan: Plan, pipeline: Pipeline, stage: Stage, name: str) -> tuple[str, str] | None:
    others = {each.name: each for each in pipeline.stages if each is not stage}
    if (safety := others.get(name)) is None:
        fix = suggest(name, others) if others else "Add a stage for the classifier, after this one."
        return f"This pipeline has no other stage {name!r}.", fix
    if safety.upstream is None or not plan.upstreams[safety.upstream].speaks_http:
        return f"Stage {name!r} has no upstream that takes a check over HTTP.", "Give it one, with `urls`."
    if safety.optional:
        return f"Stage {name!r} is optional, so a late run would keep no time for the last check.", "Remove `optional`."
    if safety.guard is not None:
        return f"Stage {name!r} has a guard itself, so each check would be checked.", "Remove that guard."
    if not StageGraph(pipeline).before({stage.name: 1})[name]:
        cause = f"Stage {name!r} does not wait for {stage.name!r}, so no time is kept for the last check."
        return cause, f"List it after {stage.name!r}. To check the prompt as well, set `input: true`."
    if pipeline.observes(safety) and not pipeline.observes(stage):
        return f"Stage {name!r} is only observed, so a check would have no time limit.", "Give it `mode: enforce`."
    return None
