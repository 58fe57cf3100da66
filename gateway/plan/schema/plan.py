"""The plan's keys. Only keys that act are here, so none is ever accepted and ignored."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from gateway.core import ENTRY
from gateway.core.http.credentials import is_credential
from gateway.plan.problems import Mistake
from gateway.plan.schema.access import LOOPBACK, Auth, ClientTls, Cors, ListenerTls, Networks, Store, store_or_url
from gateway.plan.schema.block import Block, as_flag, on_or_off
from gateway.plan.schema.capacity import Batch, Merge, Pool, Shard
from gateway.plan.schema.mechanisms import BlockStep, Breaker, Cache, Health, Hedge, Retry, Step, Tokens, WarmUp
from gateway.plan.schema.targets import Percentiles, Targets
from gateway.plan.schema.values import (
    Concurrency,
    Correlate,
    Count,
    Flag,
    HeaderName,
    HeaderValue,
    Megabytes,
    Milliseconds,
    Name,
    PathPattern,
    Seconds,
    SomeSeconds,
    Urls,
    any_case,
    one_or_many,
)

DEFAULT_IDLE_MS = 30_000  # with `until: first_token`, nothing else would end a stream that stalls

Kind = Annotated[Literal["openai", "triton", "qdrant", "http"], BeforeValidator(any_case)]
Mode = Annotated[Literal["enforce", "observe"], BeforeValidator(any_case)]
Until = Annotated[Literal["end", "first_token"], BeforeValidator(any_case)]
Priority = Annotated[Literal["high", "normal", "low"], BeforeValidator(any_case)]
Order = Annotated[Literal["asc", "desc"], BeforeValidator(any_case)]
Forwarded = Annotated[Literal["priority", "timeout"], BeforeValidator(any_case)]
Names = Annotated[list[str], BeforeValidator(one_or_many, list[str] | str)]
Patterns = Annotated[list[PathPattern], BeforeValidator(one_or_many, list[str] | str)]


class Upstream(Block):
    """A service that stages call."""

    kind: Kind
    """The protocol that it speaks."""
    urls: Urls = []
    """Its replicas. After dns+, as in dns+http://vllm:8000, each address of the name is one."""
    shards: list[Shard] = Field([], max_length=256)
    """In place of urls: each holds a part of the data, so all are asked and their answers merged."""
    min_shards: Count | None = Field(None, ge=1)
    """How many must answer; with fewer than all, the answer is partial. Default: all."""
    order: Order | None = None
    """Whether low or high scores are best. Default: by Qdrant's collection, and desc for kind http."""
    merge: Annotated[Merge | None, BeforeValidator(on_or_off, Merge | bool)] = None
    """For shards of kind http: where their answers have the results and scores."""
    max_concurrency: Concurrency | None = None
    """The most calls that it, or each of its shards, gets at once: a number, or auto. The rest queue."""
    pool: str | None = None
    """In place of max_concurrency: a limit shared with other upstreams on the same hardware."""
    forward: Annotated[list[Forwarded], BeforeValidator(one_or_many, list[Forwarded] | Forwarded)] = []
    """Also set the server's own fields for a call's priority and timeout."""
    headers: dict[HeaderName, HeaderValue] = Field({}, repr=False)
    """Set on every request to it, in place of the caller's. With a key among them, it gets no caller's credentials."""
    pass_headers: Annotated[list[HeaderName], BeforeValidator(one_or_many, list[HeaderName] | HeaderName)] = []
    """The caller's credentials that it gets all the same, such as Cookie."""
    tls: ClientTls | None = None
    """For https URLs: a private authority, or a client certificate."""
    allow: Patterns = []
    """Path patterns to forward although they are operator routes. Each may begin with a method."""
    health: Annotated[Health | None, BeforeValidator(on_or_off, Health | bool)] = Health()
    """Active checks of each replica; false turns them off."""
    warm_up: Annotated[list[WarmUp], BeforeValidator(one_or_many, list[WarmUp] | WarmUp)] = []
    """Requests for a new or recovered replica, before it gets calls."""
    ramp_s: Seconds = 15
    """How long a recovered replica takes to get its full share again."""
    keep_warm_s: SomeSeconds | None = None
    """Send the warm-up requests to a replica that has been idle for this long."""

    def parts(self, name: str) -> dict[str, list[str]]:
        """The URLs of each set of replicas, by the name under which the log and the metrics show it."""
        return {f"{name}/{number}": shard.urls for number, shard in enumerate(self.shards, 1)} or {name: self.urls}

    @property
    def all_urls(self) -> list[str]:
        return [url for urls in self.parts("").values() for url in urls]

    @property
    def has_credentials(self) -> bool:
        return any(
            is_credential(name.lower().encode()) or value.lower().startswith(("bearer ", "basic "))
            for name, value in self.headers.items()
        )

    @property
    def has_limit(self) -> bool:
        return self.max_concurrency is not None or self.pool is not None


class Stage(Block):
    """One step of a pipeline."""

    name: Name
    """Its part of the address: /{pipeline}/{stage}/..."""
    upstream: str | None = None
    """Who answers it. With none, it is time reserved for the application itself."""
    budget_ms: Milliseconds | None = None
    """Its share of the pipeline's time. It may be left out in observe mode."""
    min_ms: Milliseconds | None = None
    """What earlier stages must leave it when the run is late. Default: budget_ms."""
    max_ms: Milliseconds | None = None
    """The most that it may take when the run is early. Default: budget_ms."""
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
    until: Until = "end"
    """With first_token, the allowance covers only the wait for the first token or byte."""
    first_token_ms: Milliseconds | None = None
    """The longest wait for a first token."""
    idle_ms: Milliseconds | None = None
    """The longest wait between tokens. Default: 30 s with until: first_token, otherwise none."""
    stream_ms: Milliseconds | None = None
    """With until: first_token, the longest that a stream may go on after its first token."""
    tokens: Annotated[Tokens | None, BeforeValidator(on_or_off, Tokens | bool)] = Tokens()
    """Guesses for the token cap; false leaves token limits and streaming as the caller set them."""
    partial: Flag = True
    """With false, an answer is never shortened: it comes whole or the fallback chain runs."""
    last_call_ms: Milliseconds | None = None
    """With less than this left of the run, tool_choice becomes none, so that the model answers now."""
    idempotent: Patterns = []
    """For kind http: true, or the path patterns whose requests may be sent again."""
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
    """Each stage's max_ms defaults to its budget plus the buffer."""
    targets: Targets = Targets()
    """What reports, dashboards and alerts hold its runs to."""
    entry: str | None = None
    """The upstream that is the application itself, reached at /{pipeline}/entry/..."""
    correlate: Correlate | None = None
    """Another header that names a run, such as traceparent or X-Request-Id."""

    def observes(self, stage: Stage) -> bool:
        return (stage.mode or self.mode) == "observe"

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


class Limits(Block):
    """Limits on what the gateway takes and keeps."""

    max_body_mb: Megabytes = Field(default=64, gt=0, le=4096)
    """A larger request gets 413."""
    buffer_mb: Megabytes = Field(default=256, gt=0, le=65_536)
    """The most that all calls' requests and answers may hold together; never less than twice max_body_mb."""
    max_connections: Count = Field(default=4096, ge=1, le=1_000_000)
    """The most callers' connections, on all ports together. Further ones get 503."""
    cache_mb: Megabytes = Field(default=64, gt=0, le=65_536)
    """The most memory that stored answers may take, for all stages together."""
    side_call_ms: Milliseconds = 60_000
    """The time limit for model lists, health checks, metadata and writes."""


class Plan(Block):
    """A latency-budget gateway plan."""

    # Keys that start with `x-` only hold YAML anchors, as in a compose file.
    model_config = ConfigDict(json_schema_extra={"patternProperties": {"^x-": {}}})

    version: Count = 1
    """The plan format: 1."""
    upstreams: dict[Name, Upstream] = {}
    """The services that stages call, by name."""
    pools: dict[Name, Pool] = {}
    """Limits that upstreams on the same hardware share, by name."""
    pipelines: dict[Name, Pipeline] = Field(min_length=1)
    """The pipelines, by name."""
    limits: Limits = Limits()
    """Limits on what the gateway takes and keeps."""
    store: Annotated[Store | None, BeforeValidator(store_or_url, Store | str)] = None
    """Where gateways share runs, the cache and limits: a URL, or a block. Default: each keeps its own."""
    auth: Auth | None = None
    """The keys that callers must send."""
    cors: Cors | None = None
    """Which web pages may call it from a browser."""
    trusted_proxies: Networks = LOOPBACK
    """The addresses or networks whose X-Forwarded-* headers the entry route believes. Default: loopback."""
    tls: ListenerTls | None = None
    """Serve callers over HTTPS."""

    @model_validator(mode="before")
    @classmethod
    def _guards_are_not_empty(cls, data: Any) -> Any:
        """Make an empty `auth` or `tls` an error. Treated as absent, it would silently leave the gateway open."""
        if not isinstance(data, dict):
            return data
        return data | {key: {} for key in ("auth", "tls") if data.get(key, "") is None}

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != 1:
            raise Mistake(f"is {version}, but this gateway reads version 1.", "Write `version: 1`, or upgrade it.")
        return version

    @property
    def limits_by_name(self) -> dict[str, Pool]:
        """The pools, each upstream or shard that has a limit of its own, and the batches of those that have none."""
        own = {
            part: Pool(max_concurrency=upstream.max_concurrency)
            for name, upstream in self.upstreams.items()
            if upstream.max_concurrency is not None
            for part in upstream.parts(name)
        }
        batched = (name for each in self.pipelines.values() for s in each.called if s.batch for name in s.upstreams)
        return self.pools | own | {batch_limit(name): Pool() for name in batched if not self.upstreams[name].has_limit}


def batch_limit(upstream: str) -> str:
    """Return the name of the limit that applies only to an upstream's batching stages."""
    return f"{upstream}/batches"


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Plan.model_json_schema()}
    return json.dumps(schema, indent=2) + "\n"
