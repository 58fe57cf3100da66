"""Turns a checked plan into each stage's specification: in seconds, with every default filled in. It has no effects."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gateway.core import ENTRY, WireProtocol
from gateway.plan.schedule import Schedule, StageTime, schedule
from gateway.plan.schema.mechanisms import Finish, Tokens
from gateway.plan.schema.pipeline import DEFAULT_IDLE_MS, Pipeline, Stage
from gateway.plan.schema.plan import Plan
from gateway.plan.stage_graph import StageGraph

_TIMER_SLACK_S = 0.002  # timers have a precision of 1 ms, so a gap that idle_ms ended may measure a little less
_WEBSOCKET_IDLE_MS = 300_000  # as Envoy's stream idle timeout. Nothing else would free a session whose caller is gone.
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
    slow_s: float  # for an answer
    late_s: float  # for a wait that ended with none

    def is_fair(self, allowed_s: float) -> bool:
        """Whether an upstream that had this long can be blamed for running out of time."""
        return allowed_s >= _FAIR_SHARE * self.budget_s

    def shows_slowness(self, waited_s: float) -> bool:
        return waited_s >= _FAIR_SHARE * self.late_s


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
    time: StageTime | None  # before anything is learned; None for the entry route
    timeouts: Timeouts
    session_timeouts: dict[WireProtocol, Timeouts]  # once one is open
    thresholds: SlowThresholds
    routes: tuple[RouteSpec, ...]  # its own first

    @property
    def name(self) -> str:
        return f"{self.pipeline}/{self.planned.name}"


class PipelineSpec(NamedTuple):
    budget_s: float
    correlate: bytes | None
    tenant_header: bytes | None
    stages: dict[str, StageSpec]  # those that can be called, the entry route among them
    last_stages: frozenset[str]
    longest_chain: int  # of calls, one after another
    has_pauses: bool
    has_auto_budgets: bool
    has_priorities: bool  # some upstream has a limit, or is told each call's priority


@dataclass(slots=True, eq=False)
class StageBudget:
    """A stage's budget as it stands now. Its layers and policies all read this one object, which outlives a reload."""

    time: StageTime | None
    thresholds: SlowThresholds

    @property
    def budget_s(self) -> float:
        """The time that its upstream is held to. For an auto stage it is at least an equal share."""
        return self.thresholds.budget_s

    @property
    def reserve_s(self) -> float:
        """The budget in force, however tight."""
        return self.time.budget_ms / 1000 if self.time and self.time.budget_ms else self.budget_s

    def follow(self, spec: StageSpec, times: Schedule) -> None:
        self.time, self.thresholds = (
            times.stages.get(spec.planned.name),
            slow_thresholds(spec.planned, times),
        )


def compile_plan(plan: Plan) -> dict[str, PipelineSpec]:
    return {name: _pipeline(plan, name, pipeline) for name, pipeline in plan.pipelines.items()}


def _pipeline(plan: Plan, name: str, pipeline: Pipeline) -> PipelineSpec:
    times = schedule(pipeline, plan.upstreams)
    upstreams = [plan.upstreams[upstream] for stage in pipeline.called for upstream in stage.upstreams]
    return PipelineSpec(
        budget_s=pipeline.budget_ms / 1000,
        correlate=pipeline.correlate.encode() if pipeline.correlate else None,
        tenant_header=pipeline.tenant.encode() if pipeline.tenant else None,
        stages={s.name: _stage(name, s, pipeline.observes(s), times) for s in pipeline.called},
        last_stages=_last_stages(pipeline, times),
        longest_chain=max(time.depth for time in times.stages.values()) + 1,
        has_pauses=any(stage.until == "first_token" for stage in pipeline.stages),
        has_auto_budgets=any(map(pipeline.is_auto, pipeline.stages)),
        has_priorities=any(upstream.has_limit or upstream.forward for upstream in upstreams),
    )


def _last_stages(pipeline: Pipeline, times: Schedule) -> frozenset[str]:
    """A guarded stage is one if only its checks follow it, since the application need not make those."""
    graph, last = StageGraph(pipeline), {name for name, time in times.stages.items() if time.is_last}
    for stage in pipeline.stages:
        if stage.guard is not None and not pipeline.observes(stage):
            others = {each.name: 1 for each in pipeline.stages if each.upstream and each.name != stage.guard.stage}
            last |= set() if graph.later(others)[stage.name] else {stage.name}
    return frozenset(last)


def _stage(pipeline: str, stage: Stage, observed: bool, times: Schedule) -> StageSpec:
    time, thresholds = times.stages.get(stage.name), slow_thresholds(stage, times)
    return StageSpec(
        pipeline, stage, observed, time, _timeouts(stage), _session_timeouts(stage), thresholds, _routes(stage)
    )


def _timeouts(stage: Stage) -> Timeouts:
    until_first_token = stage.until == "first_token"
    idle_ms = stage.idle_ms or (DEFAULT_IDLE_MS if until_first_token else None)
    limits_s = ((limit_ms or math.inf) / 1000 for limit_ms in (stage.first_token_ms, idle_ms, stage.stream_ms))
    return Timeouts(until_first_token, *limits_s)


def _session_timeouts(stage: Stage) -> dict[WireProtocol, Timeouts]:
    own = _timeouts(stage)
    idle_ms = None if stage.name == ENTRY else stage.idle_ms  # an entry stage's is meant for a stream of tokens
    return {
        WireProtocol.GRPC: own,
        WireProtocol.WEBSOCKET: Timeouts(idle_s=(idle_ms or _WEBSOCKET_IDLE_MS) / 1000, stream_s=own.stream_s),
    }


def slow_thresholds(stage: Stage, times: Schedule) -> SlowThresholds:
    time, timeouts = times.stages.get(stage.name), _timeouts(stage)
    gap_s = timeouts.idle_s - _TIMER_SLACK_S
    slow_s = late_s = budget_s = ((time.fair_ms if time else stage.budget_ms) or math.inf) / 1000
    if stage.breaker and stage.breaker.slow_ms:
        slow_s = late_s = stage.breaker.slow_ms / 1000
    elif time and time.borrows:  # an answer that left the later stages their budgets did no harm
        slow_s = max(budget_s, min(time.max_ms, times.budget_ms - time.later_ms) / 1000)
    if timeouts.until_first_token:
        return SlowThresholds(budget_s, min(slow_s, timeouts.first_token_s), gap_s, slow_s, late_s)
    # With no limits of its own, an answer is slow if one silence takes half of its time.
    first_token_s = timeouts.first_token_s if stage.first_token_ms else slow_s / 2
    return SlowThresholds(budget_s, first_token_s, gap_s if stage.idle_ms else slow_s / 2, slow_s, late_s)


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
