"""The allowance formula: how much of what is left a stage may take."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gateway.plan.schema.pipeline import Pipeline


@dataclass(frozen=True, slots=True)
class StageTime:
    budget_ms: float | None  # None only in observe mode
    min_ms: float
    max_ms: float
    optional: bool
    before_ms: float  # the longest chain of budgets that it waits for
    later_ms: float  # the longest chain of budgets that waits for it
    need_ms: float  # the same for min_ms, with optional stages counting 0
    depth: int  # the longest chain of called stages that it waits for
    later_calls: int  # the same for those that wait for it

    @property
    def is_last(self) -> bool:
        return not self.later_calls

    def allowance_ms(self, remaining_ms: float) -> float:
        spare_ms = remaining_ms - self.later_ms
        if self.budget_ms is None:
            allowance_ms = spare_ms
        elif spare_ms >= self.budget_ms:
            allowance_ms = min(self.max_ms, spare_ms)
        elif self.optional:
            allowance_ms = min(self.budget_ms, remaining_ms - self.need_ms)
        else:
            fair_share_ms = remaining_ms * self.min_ms / (self.min_ms + self.need_ms)
            allowance_ms = min(self.budget_ms, max(remaining_ms - self.need_ms, fair_share_ms))
        return max(allowance_ms, 0.0)


@dataclass(frozen=True)
class Schedule:
    budget_ms: float
    stages: dict[str, StageTime]
    waits_for: dict[str, list[str]]
    longest_chain: list[str]
    chain_ms: float

    @property
    def buffer_ms(self) -> float:
        return round(self.budget_ms - self.chain_ms, 6)


def schedule(pipeline: Pipeline) -> Schedule:
    names = [stage.name for stage in pipeline.stages]
    waits_for = {
        stage.name: names[max(position - 1, 0) : position] if stage.after is None else stage.after
        for position, stage in enumerate(pipeline.stages)
    }
    awaited_by: dict[str, list[str]] = {name: [] for name in names}
    for name in names:
        for earlier in waits_for[name]:
            awaited_by[earlier].append(name)

    budgets = {stage.name: stage.budget_ms or 0.0 for stage in pipeline.stages}
    minimums = {stage.name: stage.min_ms or budgets[stage.name] for stage in pipeline.stages}
    needs = {stage.name: 0.0 if stage.optional else minimums[stage.name] for stage in pipeline.stages}
    called = {stage.name: float(stage.upstream is not None) for stage in pipeline.stages}
    before, called_before = (_longest(names, waits_for, each) for each in (budgets, called))
    later, need, called_later = (_longest(reversed(names), awaited_by, each) for each in (budgets, needs, called))

    chain: list[str] = []
    candidates = [name for name in names if not waits_for[name]]
    while candidates:
        chain.append(max(candidates, key=lambda name: budgets[name] + later[name]))
        candidates = awaited_by[chain[-1]]
    chain_ms = round(sum(budgets[name] for name in chain), 6)
    borrowed_ms = max(pipeline.budget_ms - chain_ms, 0.0) if pipeline.borrow else 0.0

    times = {
        name: StageTime(
            budget_ms=stage.budget_ms,
            min_ms=minimums[name],
            max_ms=stage.max_ms or budgets[name] + borrowed_ms,
            optional=stage.optional,
            before_ms=before[name],
            later_ms=later[name],
            need_ms=need[name],
            depth=int(called_before[name]),
            later_calls=int(called_later[name]),
        )
        for name, stage in zip(names, pipeline.stages, strict=True)
    }
    return Schedule(pipeline.budget_ms, times, waits_for, chain, chain_ms)


def _longest(
    order: Iterable[str], neighbours: Mapping[str, list[str]], weights: Mapping[str, float]
) -> dict[str, float]:
    """Return each stage's heaviest chain of neighbours. A stage's neighbours must precede it in `order`."""
    longest: dict[str, float] = {}
    for name in order:
        longest[name] = max((weights[other] + longest[other] for other in neighbours[name]), default=0.0)
    return longest
