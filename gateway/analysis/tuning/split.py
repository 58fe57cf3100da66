"""A split of a pipeline's time among its stages."""

import math
from collections.abc import Callable, Container

from gateway.plan.auto_budgets import least_budgets_ms
from gateway.plan.schema.pipeline import Pipeline
from gateway.plan.stage_graph import StageGraph

KEYS = ("budget_ms", "min_ms", "max_ms")

Split = dict[tuple[str, str], float]  # by stage and key


def applied(pipeline: Pipeline, split: Split) -> Pipeline:
    stages = [
        stage.model_copy(update={key: split[stage.name, key] for key in KEYS if (stage.name, key) in split})
        for stage in pipeline.stages
    ]
    return pipeline.model_copy(update={"stages": stages})


def chain_ms(pipeline: Pipeline, budgets_ms: dict[str, float]) -> float:
    """Return the longest chain with these budgets, in which an auto stage counts as the least that it must have."""
    return round(max(StageGraph(pipeline).through(least_budgets_ms(pipeline) | budgets_ms).values()), 6)


def rounded(time_ms: float, way: Callable[[float], int] = math.ceil) -> float:
    """Round a time to a step that a person would choose, upwards by default."""
    step = next((step for below, step in ((5, 0.1), (100, 1), (500, 5), (5000, 10)) if time_ms < below), 100)
    return round(max(way(round(time_ms / step, 6)), 1) * step, 1)


def highest(holds: Callable[[float], bool], most: float) -> float:
    """Return the highest number from 0 to `most` for which `holds` is true, by bisection."""
    low, high = 0.0, most
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def around_budgets(pipeline: Pipeline, budgets_ms: dict[str, float], pinned: Container[tuple[str, str]]) -> Split:
    """Return a split with these budgets, moving a stated min_ms or max_ms where a budget would cross it."""
    split: Split = {}
    for stage in (each for each in pipeline.stages if each.name in budgets_ms):
        budget_ms = budgets_ms[stage.name]
        for key, nearer, further in (("min_ms", min, max), ("max_ms", max, min)):
            if (stated_ms := getattr(stage, key)) is not None and (stage.name, key) in pinned:
                budget_ms = further(budget_ms, stated_ms)
            elif stated_ms is not None:
                split[stage.name, key] = nearer(stated_ms, budget_ms)
        split[stage.name, "budget_ms"] = budget_ms
    return split
