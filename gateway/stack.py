"""The only place that knows the order of layers. Each stage's stack is built once, innermost first."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gateway.core.call import Replica, Service
from gateway.dialects import DIALECTS
from gateway.dialects.http import Dialect
from gateway.layers.balance import balance
from gateway.layers.budget import budget
from gateway.layers.dispatch import dispatch
from gateway.layers.fallback import fallback
from gateway.layers.generate import Fitting, generate, measure_generation
from gateway.layers.intake import intake
from gateway.layers.observe import observe
from gateway.layers.receive import receive
from gateway.layers.rewrite import last_call, rename_model
from gateway.layers.timeout import Patience, timeout
from gateway.plan.schedule import StageTime, schedule
from gateway.plan.schema import Plan, Stage, Tokens
from gateway.policy.pace import Guess, Paces
from gateway.store.run import Run
from gateway.store.runs import Runs

_DEFAULT_IDLE_MS = 30_000  # with `until: first_token`, nothing else would end a stream that stalls


@dataclass(frozen=True, slots=True)
class Endpoint:
    stage: Stage
    observed: bool
    dialect: Dialect
    service: Service


class Stacks:
    """Every stage's stack, and the state that they share."""

    def __init__(self, plan: Plan, transport: Service, report_run: Callable[[Run], None]) -> None:
        self.plan = plan
        self.replicas = {name: [Replica(name, url) for url in each.urls] for name, each in plan.upstreams.items()}
        self.paces = {replica: Paces() for replicas in self.replicas.values() for replica in replicas}
        self.runs: dict[str, Runs] = {}
        self.endpoints: dict[str, dict[str, Endpoint]] = {}
        self._transport = transport
        for name, pipeline in plan.pipelines.items():
            times = schedule(pipeline).stages
            last_stages = {stage for stage, time in times.items() if time.is_last}
            runs = self.runs[name] = Runs(name, pipeline.budget_ms / 1000, last_stages, report_run)
            self.endpoints[name] = {
                stage.name: self._endpoint(stage, stage.upstream, times[stage.name], runs, pipeline.observes(stage))
                for stage in pipeline.stages
                if stage.upstream is not None
            }

    def _endpoint(self, stage: Stage, name: str, time: StageTime, runs: Runs, observed: bool) -> Endpoint:
        upstream, dialect = self.plan.upstreams[name], DIALECTS[self.plan.upstreams[name].kind]
        work = self._observed_stack(stage, name, dialect) if observed else self._enforced_stack(stage, name, dialect)
        # Above the fallback chain, which needs the body to answer in the shape that was asked for.
        work = intake(work, dialect, stage.idempotent)
        work = budget(work, time, runs, until_first_token=stage.until == "first_token")
        side = intake(self._side_stack(stage, name, dialect, observed), dialect, [])
        side_call_s = math.inf if observed else self.plan.limits.side_call_ms / 1000
        return Endpoint(stage, observed, dialect, dispatch(work, side, dialect, upstream.allow, side_call_s))

    def _enforced_stack(self, stage: Stage, upstream: str, dialect: Dialect) -> Service:
        # Innermost, because a timer further out would look like the caller leaving, and nothing could be cut.
        service = receive(timeout(self._transport, _patience(stage)))
        # Below the balancer: the cap comes from the chosen replica's pace.
        service = generate(service, dialect, _fitting(stage), self.paces)
        service = self._balanced(service, upstream, dialect)
        # Above generate, which keeps pace by model and must see that no tool can be called.
        if stage.last_call_ms is not None:
            service = last_call(service, dialect, stage.last_call_ms / 1000)
        if stage.model is not None:
            service = rename_model(service, dialect, stage.model)
        # Catches every failure below.
        return fallback(service, dialect, stage.chain) if stage.chain else service

    def _observed_stack(self, stage: Stage, upstream: str, dialect: Dialect) -> Service:
        service = measure_generation(receive(self._transport), dialect, _fitting(stage), self.paces)
        return observe(self._balanced(service, upstream, dialect), dialect, stage.chain, _patience(stage))

    def _side_stack(self, stage: Stage, upstream: str, dialect: Dialect, observed: bool) -> Service:
        service = receive(self._transport if observed else timeout(self._transport, Patience()))
        service = self._balanced(service, upstream, dialect)
        return service if observed or stage.model is None else rename_model(service, dialect, stage.model)

    def _balanced(self, service: Service, upstream: str, dialect: Dialect) -> Service:
        return balance(service, dialect, self.replicas[upstream], self.plan.upstreams[upstream].headers)


def _patience(stage: Stage) -> Patience:
    until_first_token = stage.until == "first_token"
    idle_ms = stage.idle_ms or (_DEFAULT_IDLE_MS if until_first_token else None)
    limits_s = ((limit_ms or math.inf) / 1000 for limit_ms in (stage.first_token_ms, idle_ms, stage.stream_ms))
    return Patience(until_first_token, *limits_s)


def _fitting(stage: Stage) -> Fitting:
    tokens, covers_whole_answer = stage.tokens or Tokens(), stage.until == "end"
    return Fitting(
        guess=Guess(tokens.ms_per_token and tokens.ms_per_token / 1000, tokens.ttft_ms and tokens.ttft_ms / 1000),
        fewest_tokens=tokens.min,
        may_edit=stage.tokens is not None,
        may_cap=stage.tokens is not None and stage.partial and covers_whole_answer,
        may_cut=stage.partial,
        holds_streams=not stage.partial and bool(stage.chain) and covers_whole_answer,
    )
