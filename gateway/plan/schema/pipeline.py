"""The keys of a pipeline and of its stages."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from gateway.core import ENTRY
from gateway.plan.schema.block import Block, as_flag, on_or_off
from gateway.plan.schema.capacity import Batch
from gateway.plan.schema.guard import Guard
from gateway.plan.schema.mechanisms import BlockStep, Breaker, Cache, Finish, Hedge, Retry, Step, Tokens
from gateway.plan.schema.targets import Percentiles, Targets
from gateway.plan.schema.values import (
    Correlate,
    Count,
    Flag,
    Milliseconds,
    MillisecondsOrAuto,
    Name,
    Patterns,
    TenantHeader,
    any_case,
    one_or_many,
)

DEFAULT_IDLE_MS = 30_000  # with `until: first_token`, nothing else would end a stream that stalls
GENERATION_KEYS = ("tokens", "finish", "partial")
_STREAM_KEYS = (*GENERATION_KEYS, "guard", "until", "first_token_ms", "idle_ms")

Mode = Annotated[Literal["enforce", "observe"], BeforeValidator(any_case)]
Until = Annotated[Literal["end", "first_token"], BeforeValidator(any_case)]
Priority = Annotated[Literal["high", "normal", "low"], BeforeValidator(any_case)]
Names = Annotated[list[str], BeforeValidator(one_or_many, list[str] | str)]


class Stage(Block):
    """One step of a pipeline."""

    name: Name
    """Its part of the address: /{pipeline}/{stage}/..."""
    upstream: str | None = None
    """Who answers it. With none, it is time reserved for the application itself."""
    budget_ms: MillisecondsOrAuto | None = None
    """Its share of the pipeline's time. Default: auto, which borrows, and learns its share from the stage's calls."""
    min_ms: Milliseconds | None = None
    """What earlier stages must leave it when the run is late. Default: budget_ms."""
    max_ms: Milliseconds | None = None
    """The most that it may take when the run is early. Default: budget_ms, or no limit if it borrows."""
    after: Names | None = None
    """The earlier stages that it waits for. Default: the one listed before it."""
    optional: Flag = False
    """Nothing is kept for it when the run is late, and its fallback chain ends in skip."""
    mode: Mode | None = None
    """Overrides the pipeline's mode."""
    owner: str | None = None
    """Who answers for its latency; shown by check, /status, the log and alerts."""
    targets: Percentiles | None = None
    """What `gateway report` holds its calls to."""
    priority: Priority = "normal"
    """Its place in a queue, and who is shed first. X-Budget-Priority can lower it for a call."""
    model: str | None = None
    """Replaces the model that the request names."""
    port: Count | None = Field(default=None, ge=1, le=65_535)
    """Also serve it here, with no path prefix."""
    grpc_port: Count | None = Field(default=None, ge=1, le=65_535)
    """Serve it over gRPC here. Stages may share one if callers send x-budget-stage: PIPELINE/STAGE."""
    until: Until = "end"
    """With first_token, the allowance covers only the wait for the first token or byte."""
    first_token_ms: Milliseconds | None = None
    """The longest wait for a first token."""
    idle_ms: Milliseconds | None = None
    """The longest wait between tokens. Default: 30 s with until: first_token, otherwise none."""
    stream_ms: Milliseconds | None = None
    """The longest that a session may last or, with until: first_token, a stream after its first token."""
    tokens: Annotated[Tokens | None, BeforeValidator(on_or_off, Tokens | bool)] = Tokens()
    """Guesses for the token cap; false leaves token limits and streaming as the caller set them."""
    partial: Flag = True
    """With false, an answer is never shortened: it comes whole or the fallback chain runs."""
    finish: Annotated[Finish | None, BeforeValidator(on_or_off, Finish | bool)] = None
    """Route, limit thinking and continue broken streams so that answers finish; end the others at a sentence."""
    guard: Guard | None = None
    """Have a later stage check generated text before the caller sees it."""
    last_call_ms: Milliseconds | None = None
    """With less than this left of the run, tool_choice becomes none, so that the model answers now."""
    idempotent: Patterns = []
    """For kinds http and grpc: true, or the path patterns or methods whose requests may be sent again."""
    hedge: Annotated[Hedge | None, BeforeValidator(on_or_off, Hedge | bool)] = None
    """Send a second copy of a call that is taking unusually long."""
    retry: Annotated[Retry | None, BeforeValidator(on_or_off, Retry | bool)] = None
    """Try a failed call again."""
    breaker: Annotated[Breaker | None, BeforeValidator(on_or_off, Breaker | bool)] = Breaker()
    """Stop calling an upstream that is failing or slow; false turns it off."""
    cache: Annotated[Cache | None, BeforeValidator(on_or_off, Cache | bool)] = None
    """Store answers. Naming the cache fallback also switches it on."""
    batch: Annotated[Batch | None, BeforeValidator(on_or_off, Batch | bool)] = None
    """Join calls that come close together into one request."""
    fallback: Annotated[list[Step], BeforeValidator(one_or_many, list[Step] | Step)] = []
    """Tried in order when the upstream fails or time runs out. With none, the stage fails closed."""

    @field_validator("idempotent", mode="before", json_schema_input_type=list[str] | str | bool)
    @classmethod
    def _every_path_or_none(cls, value: object) -> object:
        flag = as_flag(value)
        return value if flag is None else ["*"] if flag else []

    @property
    def chain(self) -> list[Step]:
        return [*self.fallback, "skip"] if self.optional and "skip" not in self.fallback else self.fallback

    @property
    def can_do_without(self) -> bool:
        """Whether its fallback chain has an answer with which a run can go on. An apology is not one."""
        statics = (step.static for step in self.chain if isinstance(step, BlockStep) and step.static)
        return "skip" in self.chain or any(static.text is None and static.status < 400 for static in statics)

    @property
    def has_generation_keys(self) -> bool:
        """Only a call's route shows whether a Triton stage generates text, so a plan is judged by these."""
        return not self.model_fields_set.isdisjoint(_STREAM_KEYS)

    @property
    def names_model(self) -> bool:
        """Whether it, or a step of its chain, replaces the request's model."""
        return bool(self.model) or any(isinstance(step, BlockStep) and step.model for step in self.fallback)

    @property
    def waits_ms(self) -> dict[str, float]:
        """The stated waits that have no effect unless the stage's allowance is longer, by key."""
        waits_ms = {
            "first_token_ms": self.first_token_ms,
            "hedge.after_ms": self.hedge.after_ms if self.hedge else None,
            "idle_ms": self.idle_ms if self.until == "end" else None,
        }
        return {key: wait_ms for key, wait_ms in waits_ms.items() if wait_ms}

    @property
    def caching(self) -> Cache | None:
        return self.cache or (Cache() if "cache" in self.fallback else None)

    @property
    def upstreams(self) -> list[str]:
        """The names of the stage's own upstream and of those that it falls back on."""
        others = (step.upstream for step in self.fallback if isinstance(step, BlockStep))
        return [name for name in (self.upstream, *others) if name is not None]


class Pipeline(Block):
    """The stages that one request crosses."""

    budget_ms: Milliseconds
    """The time that the user allows in all."""
    stages: list[Stage] = Field(min_length=1)
    """In calling order."""
    mode: Mode = "enforce"
    """observe changes and cuts nothing, and logs what enforce would have done."""
    borrow: Flag = False
    """A stage may use whatever time the later ones do not need, up to its max_ms."""
    targets: Targets = Targets()
    """What reports, dashboards and alerts hold its runs to."""
    entry: str | None = None
    """The upstream that is the application itself, reached at /{pipeline}/entry/..."""
    correlate: Correlate | None = None
    """Another header that names a run, such as traceparent or X-Request-Id."""
    tenant: TenantHeader | None = None
    """A header whose value tells its callers apart, so that each gets its share. A named key takes its place."""

    def observes(self, stage: Stage) -> bool:
        return (stage.mode or self.mode) == "observe"

    def is_auto(self, stage: Stage) -> bool:
        """Whether the stage's budget is learned. An observed one's is only beside an enforced one that is."""
        return stage.budget_ms is None and any(s.budget_ms is None and not self.observes(s) for s in self.stages)

    @property
    def entry_stage(self) -> Stage | None:
        """The application, as a stage that has all of the budget and is never edited, repeated or replaced."""
        if self.entry is None:
            return None
        stage = Stage(name=ENTRY, upstream=self.entry, budget_ms=self.budget_ms)
        streams = [each for each in self.stages if each.until == "first_token"]
        idle_ms = max([self.budget_ms, *(each.idle_ms or DEFAULT_IDLE_MS for each in streams)])
        timing = {"until": "first_token", "idle_ms": idle_ms} if streams else {}
        return stage.model_copy(update={"tokens": None, "breaker": None, **timing})

    @property
    def called(self) -> list[Stage]:
        """The stages that have an upstream, and so an address, including the entry stage."""
        return [stage for stage in (*self.stages, self.entry_stage) if stage is not None and stage.upstream]
