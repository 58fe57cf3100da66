"""Loads and checks a plan file, and reports every mistake in it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from gateway.plan.checks import access as access_rules
from gateway.plan.checks import advice, rules
from gateway.plan.checks import capacity as capacity_rules
from gateway.plan.checks import grpc as grpc_rules
from gateway.plan.checks import guard as guard_rules
from gateway.plan.loading import source
from gateway.plan.loading.explain import explain
from gateway.plan.loading.variables import Variables
from gateway.plan.problems import Finding, PlanError, Problem
from gateway.plan.schema.plan import Plan


class Loaded(NamedTuple):
    plan: Plan
    warnings: list[Problem]
    files: list[Path]  # the secrets and certificates that it names
    unset: list[str]  # the secrets that it did without


def load(
    path: Path,
    environment: Mapping[str, str] = os.environ,
    *,
    needs_secrets: bool = True,
    needs_budgets: bool = True,
    text: str | None = None,
) -> Loaded:
    """Return the checked plan with its warnings, or raise PlanError. `text` replaces the file's contents.

    A command that calls no upstream needs no secrets, and `tune` needs no budgets.
    """
    variables = Variables(environment, path.parent, needs_secrets=needs_secrets)
    root = source.read(path, variables, text)

    def placed(findings: Iterable[Finding]) -> list[Problem]:
        problems = (
            Problem(str(path), root.line_of(each.location), variables.hide(each.cause), variables.hide(each.fix))
            for each in findings
        )
        return sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0)

    try:
        stated = {key: value for key, value in root.value.items() if not key.startswith("x-")}
        plan = Plan.model_validate(stated, context={"folder": path.parent})
    except ValidationError as error:
        raise PlanError(*placed(explain(error))) from None
    found = [*rules.blank_keys(root), *rules.mistakes(plan, needs_budgets=needs_budgets)]
    found += [*capacity_rules.mistakes(plan), *access_rules.mistakes(plan)]
    found = found or [*grpc_rules.mistakes(plan), *guard_rules.mistakes(plan)]  # these follow the plan's references
    if needs_secrets:
        found += [*access_rules.unreadable(plan), *access_rules.shared_keys(plan), *grpc_rules.missing_extra(plan)]
    if mistakes := placed(found):
        raise PlanError(*mistakes)
    advised = [
        *advice.warnings(plan),
        *advice.bare_switches(stated),
        *grpc_rules.warnings(plan),
        *guard_rules.warnings(plan),
    ]
    warnings = placed([*advised, *capacity_rules.warnings(plan), *access_rules.warnings(plan)])
    certificates = (Path(file) for block in access_rules.certificates(plan).values() for file in block.files)
    return Loaded(plan, warnings, [*variables.files, *certificates], variables.unset)
