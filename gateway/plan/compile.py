"""Turns a checked plan into each stage's specification: in seconds, with every default filled in. It has no effects."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gateway.plan.schedule import StageTime, schedule
from gateway.plan.schema.mechanisms import Finish, Tokens
from gateway.plan.schema.pipeline import DEFAULT_IDLE_MS, Pipeline, Stage
from gateway.plan.schema.plan import Plan

_TIMER_SLACK_S = 0.002  # timers have a precision of 1 ms, so a gap that idle_ms ended may measure a little less
_FAIR_SHARE = 0.8  # chosen: some time is always spent before sending, so asking for all would excuse every timeout


class Timeouts(NamedTuple):
    until_first_token: bool = False  # the deadline covers only that wait
    first_token_s: float = math.inf
    idle_s: float = math.inf
    stream_s: float = math.inf


class SlowThresholds(NamedTuple):
    """The times beyond which a stage counts an upstream as slow."""

    budget_s: float
    first_token_s: float
    token_gap_s: float
    slow_s: float

    def is_fair(self, allowed_s: float) -> bool:
        """Whether an upstream that had this long can be blamed for running out of time."""
        return allowed_s >= _FAIR_SHARE * self.budget_s

    def shows_slowness(self, waited_s: float) -> bool:
        return waited_s >= _FAIR_SHARE * self.slow_s


class Guess(NamedTuple):
    """The plan's figures for a model's pace, used until it has been measured."""

    s_per_token: float | None = None
    first_token_s: float | None = None


class GenerationSpec(NamedTuple):
    """What the plan lets a stage do to generated answers."""

    guess: Guess
    fewest_tokens: int
    may_edit: bool
    may_cap: bool
    may_cut: bool
    holds_streams: bool  # until they are whole, so that the fallback chain can still run
    holds_reasoning: bool  # until the answer begins, for the same reason
    finish: Finish | None = None


class RouteSpec(NamedTuple):
    """One upstream of a stage: its own, or a step of its fallback chain."""

    upstream: str
    model: str | None
    generation: GenerationSpec
    repeat: int  # how many earlier routes of the stage have the same upstream. Each learns for itself.


class StageSpec(NamedTuple):
    pipeline: str
    planned: Stage
    observed: bool
    time: StageTime | None  # None for the entry route
    timeouts: Timeouts
    thresholds: SlowThresholds
    routes: tuple[RouteSpec, ...]  # its own first

    @property
    def name(self) -> str:
        return f"{self.pipeline}/{self.planned.name}"


class PipelineSpec(NamedTuple):
    budget_s: float
    correlate: bytes | None
    stages: dict[str, StageSpec]  # those that can be called, the entry route among them
    last_stages: frozenset[str]
    longest_chain: int  # of calls, one after another
    has_pauses: bool
    has_priorities: bool  # some upstream has a limit, or is told each call's priority


@dataclass(slots=True, eq=False)
class StageBudget:
    """A stage's budget as it stands now. Its layers and policies all read this one object, which outlives a reload."""

    time: StageTime | None
    thresholds: SlowThresholds

    @property
    def budget_s(self) -> float:
        return self.thresholds.budget_s

    def follow(self, spec: StageSpec) -> None:
        self.time, self.thresholds = spec.time, spec.thresholds


def compile_plan(plan: Plan) -> dict[str, PipelineSpec]:
    return {name: _pipeline(plan, name, pipeline) for name, pipeline in plan.pipelines.items()}


def _pipeline(plan: Plan, name: str, pipeline: Pipeline) -> PipelineSpec:
    times = schedule(pipeline).stages
    upstreams = [plan.upstreams[upstream] for stage in pipeline.called for upstream in stage.upstreams]
    return PipelineSpec(
        budget_s=pipeline.budget_ms / 1000,
        correlate=pipeline.correlate.encode() if pipeline.correlate else None,
        stages={s.name: _stage(name, s, pipeline.observes(s), times.get(s.name)) for s in pipeline.called},
        last_stages=frozenset(stage for stage, time in times.items() if time.is_last),
        longest_chain=max(time.depth for time in times.values()) + 1,
        has_pauses=any(stage.until == "first_token" for stage in pipeline.stages),
        has_priorities=any(upstream.has_limit or upstream.forward for upstream in upstreams),
    )


def _stage(pipeline: str, stage: Stage, observed: bool, time: StageTime | None) -> StageSpec:
    until_first_token = stage.until == "first_token"
    idle_ms = stage.idle_ms or (DEFAULT_IDLE_MS if until_first_token else None)
    limits_s = ((limit_ms or math.inf) / 1000 for limit_ms in (stage.first_token_ms, idle_ms, stage.stream_ms))
    timeouts = Timeouts(until_first_token, *limits_s)
    return StageSpec(pipeline, stage, observed, time, timeouts, _thresholds(stage, timeouts), _routes(stage))


def _thresholds(stage: Stage, timeouts: Timeouts) -> SlowThresholds:
    budget_s, gap_s = (stage.budget_ms or math.inf) / 1000, timeouts.idle_s - _TIMER_SLACK_S
    slow_s = stage.breaker.slow_ms / 1000 if stage.breaker and stage.breaker.slow_ms else budget_s
    if timeouts.until_first_token:
        return SlowThresholds(budget_s, min(slow_s, timeouts.first_token_s), gap_s, slow_s)
    # With no limits of its own, an answer is slow if one silence takes half of its time.
    first_token_s = timeouts.first_token_s if stage.first_token_ms else slow_s / 2
    return SlowThresholds(budget_s, first_token_s, gap_s if stage.idle_ms else slow_s / 2, slow_s)


def _routes(stage: Stage) -> tuple[RouteSpec, ...]:
    tokens, covers_whole_answer = stage.tokens or Tokens(), stage.until == "end"
    generation = GenerationSpec(
        guess=Guess(tokens.ms_per_token and tokens.ms_per_token / 1000, tokens.ttft_ms and tokens.ttft_ms / 1000),
        fewest_tokens=tokens.min,
        may_edit=stage.tokens is not None,
        may_cap=stage.tokens is not None and stage.partial and covers_whole_answer,
        may_cut=stage.partial,
        holds_streams=not stage.partial and bool(stage.chain) and covers_whole_answer,
        holds_reasoning=bool(stage.chain) and covers_whole_answer,
        finish=stage.finish,
    )
    routes = [RouteSpec(stage.upstreams[0], stage.model, generation, 0)]
    unguessed = generation._replace(guess=Guess())  # the guesses are about the stage's own upstream
    for step in stage.chain:
        if not isinstance(step, str) and step.upstream is not None:
            repeat = sum(route.upstream == step.upstream for route in routes)
            routes.append(RouteSpec(step.upstream, step.model or stage.model, unguessed, repeat))
    return tuple(routes)
