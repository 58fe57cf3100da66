"""The plan's top-level keys. The schema has only keys that act, so none is ever accepted and ignored."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from gateway.plan.problems import Mistake
from gateway.plan.schema.access import LOOPBACK, Auth, Cors, ListenerTls, Networks, Store, store_or_url
from gateway.plan.schema.block import Block
from gateway.plan.schema.capacity import Pool
from gateway.plan.schema.pipeline import Pipeline
from gateway.plan.schema.upstream import Upstream
from gateway.plan.schema.values import (
    Count,
    Megabytes,
    Milliseconds,
    Name,
)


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

    def key_header(self, pipeline: str) -> dict[str, str]:
        """What a caller of the pipeline must send, for the gateway's own load generator."""
        key = self.auth and self.auth.key_for(pipeline)
        return {"X-Gateway-Key": key} if key else {}

    @property
    def called_over_grpc(self) -> list[str]:
        """The upstreams of the stages that have a gRPC port."""
        stages = (stage for pipeline in self.pipelines.values() for stage in pipeline.called if stage.grpc_port)
        return list(dict.fromkeys(name for stage in stages for name in stage.upstreams))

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
