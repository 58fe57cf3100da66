"""From a file to a checked plan, or to every mistake in it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from gateway.plan import advice, capacity_rules, rules, source
from gateway.plan.explain import explain
from gateway.plan.problems import Finding, PlanError, Problem
from gateway.plan.schema import Plan


class Loaded(NamedTuple):
    plan: Plan
    warnings: list[Problem]


def load(path: Path, environment: Mapping[str, str] = os.environ) -> Loaded:
    root = source.read(path, environment)

    def placed(findings: Iterable[Finding]) -> list[Problem]:
        problems = (Problem(str(path), root.line_of(each.location), each.cause, each.fix) for each in findings)
        return sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0)

    try:
        plan = Plan.model_validate({key: value for key, value in root.value.items() if not key.startswith("x-")})
    except ValidationError as error:
        raise PlanError(*placed(explain(error))) from None
    if mistakes := placed([*rules.mistakes(plan), *capacity_rules.mistakes(plan)]):
        raise PlanError(*mistakes)
    return Loaded(plan, placed([*advice.warnings(plan), *capacity_rules.warnings(plan)]))
