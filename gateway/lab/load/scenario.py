"""A scenario file: what to send to each stage, and the mix of sizes and priorities."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from gateway.core import ENTRY
from gateway.plan.loading import source
from gateway.plan.loading.explain import explain
from gateway.plan.loading.variables import Variables
from gateway.plan.problems import REMOVE, Finding, Location, Mistake, PlanError, Problem, suggest
from gateway.plan.schema.access import File
from gateway.plan.schema.block import Block
from gateway.plan.schema.pipeline import Priority
from gateway.plan.schema.plan import Plan
from gateway.plan.schema.values import Count, HeaderName, HeaderValue, Json, Milliseconds, Number, as_target

PLACEHOLDER = re.compile(r"\{\{\s*(\w[\w .-]*?)(?::(\d{1,4}))?\s*\}\}")
PLACEHOLDERS = ("prompt", "prompt_tokens", "answer_tokens", "answer", "run", "vector")


def _range(value: object) -> object:
    ends = value if isinstance(value, list) else re.split(r"\s*(?:-|\.\.|to)\s*", str(value).strip())
    texts = [re.sub(r"[,_]", "", str(end)) for end in ends]
    if not (1 <= len(texts) <= 2 and all(re.fullmatch(r"[1-9]\d{0,5}", text) for text in texts)):
        raise Mistake("is not a size.", "Write a number of tokens below a million, or a range like [50, 200].")
    return min(map(int, texts)), max(map(int, texts))


def _path(text: str) -> str:
    if "://" in text.partition("?")[0]:
        raise Mistake("is a whole URL.", "Give what the upstream gets after its address, like /v1/chat/completions.")
    return re.sub("%7B%7B.*?%7D%7D", lambda placeholder: unquote(placeholder[0]), as_target(text))


def _none_for_zero(value: object) -> object:
    return None if re.fullmatch(r"0+(\.0*)? ?(ms|s)?", str(value).strip()) else value


Range = Annotated[tuple[int, int], BeforeValidator(_range)]


class Request(Block):
    path: Annotated[str, AfterValidator(_path)]
    method: Annotated[str, BeforeValidator(lambda text: str(text).upper()), Field(pattern="^[A-Z]+$")] | None = None
    headers: dict[HeaderName, HeaderValue] = Field({})
    template: Json = Field(None, alias="json")
    samples: Annotated[list[Json] | File | None, Field(union_mode="left_to_right")] = None
    file: File | None = None
    think_ms: Annotated[Milliseconds | None, BeforeValidator(_none_for_zero)] = None
    calls: Count = Field(default=1, ge=1, le=100)

    @model_validator(mode="after")
    def _has_one_body(self) -> Self:
        if sum(body is not None for body in (self.template, self.samples, self.file)) > 1:
            raise Mistake("has more than one of `json`, `samples` and `file`.", "Keep one.")
        if self.samples == []:
            raise Mistake("has no `samples`.", "List at least one body.")
        return self


class Kind(Block):
    weight: Number = Field(default=1, ge=0, le=1e9)
    prompt_tokens: Range = (100, 100)
    answer_tokens: Range = (50, 50)
    priority: Priority | None = None


class Scenario(Block):
    pipeline: str | None = None
    stages: dict[str, Request] = Field(min_length=1)
    mix: list[Kind] = Field([Kind()], min_length=1)


def read(path: Path, plan: Plan) -> tuple[str, Scenario]:
    """Read a scenario file, and return its pipeline's name and the scenario. Raises PlanError."""
    try:
        root = source.read(path, Variables(os.environ, path.parent))
    except PlanError as error:
        raise PlanError(*map(_of_a_scenario, error.problems)) from None
    try:
        stated = {key: value for key, value in root.value.items() if not key.startswith("x-")}
        scenario = Scenario.model_validate(stated, context={"folder": path.parent})
        findings = list(_mistakes(scenario, plan))
    except ValidationError as error:
        findings = list(explain(error, _unknown_key))
    if findings:
        raise PlanError(*(Problem(str(path), root.line_of(each.location), each.cause, each.fix) for each in findings))
    return scenario.pipeline or next(iter(plan.pipelines)), scenario


def _of_a_scenario(problem: Problem) -> Problem:
    cause = problem.cause.replace("`upstreams` and `pipelines`", "`stages`").replace("plan", "scenario")
    fix = "Start from examples/scenario.yaml." if problem.fix.startswith("Start from") else problem.fix
    if cause == "A key must be a name.":
        fix = 'Put a placeholder in quotes: "{{prompt}}".'
    return Problem(problem.file, problem.line, cause, fix)


def _unknown_key(location: Location, key: str) -> Finding:
    if location in (("upstreams",), ("pipelines",)):
        return Finding(location, "This looks like a plan.", "Give the plan first, and then the scenario.")
    blocks: dict[str, type[Block]] = {"stages": Request, "mix": Kind}
    known = blocks.get(str(location[0]), Scenario) if len(location) > 1 else Scenario
    return Finding(
        location, f"The key {key[:80]!r} is not known here.", suggest({"body": "json"}.get(key, key), known.keys())
    )


def _mistakes(scenario: Scenario, plan: Plan) -> Iterator[Finding]:
    if scenario.pipeline is None and len(plan.pipelines) > 1:
        yield Finding((), "The plan has several pipelines.", f"Add `pipeline`. {suggest('', plan.pipelines)}")
        return
    if (pipeline := plan.pipelines.get(name := scenario.pipeline or next(iter(plan.pipelines)))) is None:
        yield Finding(("pipeline",), f"The plan has no pipeline {name!r}.", suggest(name, plan.pipelines))
        return
    if not any(kind.weight for kind in scenario.mix):
        yield Finding(("mix",), "Every weight is 0.", "Raise one.")
    called = {stage.name: plan.upstreams[stage.upstreams[0]] for stage in pipeline.called}
    for stage, request in scenario.stages.items():
        if stage not in called:
            yield Finding(
                ("stages", stage), f"Pipeline {name!r} has no stage {stage!r} to call.", suggest(stage, called)
            )
        elif not called[stage].speaks_http:
            yield Finding(("stages", stage), f"Stage {stage!r} speaks only gRPC, and a scenario sends HTTP.", REMOVE)
        elif stage == ENTRY and len(scenario.stages) > 1:
            yield Finding(("stages", stage), "Behind `entry` the application calls the stages.", "List it alone.")
        if request.path.startswith(prefix := f"/{name}/{stage}/"):
            fix = f"Write {request.path[len(prefix) - 1 :][:80]}."
            yield Finding(("stages", stage, "path"), "The path begins with the gateway's own prefix.", fix)
        yield from _wrong_placeholders(("stages", stage), request)


def _wrong_placeholders(at: Location, request: Request) -> Iterator[Finding]:
    for key, template in (("json", request.template), ("path", request.path), ("headers", request.headers)):
        for found in _placeholders(template):
            if found[1] not in PLACEHOLDERS:
                cause = f"The placeholder {found[1][:80]!r} is not known."
                yield Finding((*at, key), cause, suggest(found[1], PLACEHOLDERS))
            elif found[2] and found[1] != "vector":
                yield Finding((*at, key), f"{found[0]} takes no number.", "Sizes belong under `mix`.")
    if isinstance(request.samples, list) and any(found[1] in PLACEHOLDERS for found in _placeholders(request.samples)):
        yield Finding((*at, "samples"), "Samples are sent as they are.", "Placeholders belong under `json`.")


def _placeholders(template: Any) -> Iterator[re.Match[str]]:
    if isinstance(template, str):
        yield from PLACEHOLDER.finditer(template)
    elif isinstance(template, dict | list):
        for part in template.values() if isinstance(template, dict) else template:
            yield from _placeholders(part)
