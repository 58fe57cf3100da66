"""The keys of an upstream."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from gateway.core.http.credentials import is_credential
from gateway.plan.schema.access import ClientTls
from gateway.plan.schema.block import Block, on_or_off
from gateway.plan.schema.capacity import Merge, Shard
from gateway.plan.schema.mechanisms import Health, WarmUp
from gateway.plan.schema.values import (
    Concurrency,
    Count,
    HeaderName,
    HeaderValue,
    Patterns,
    Seconds,
    SomeSeconds,
    Urls,
    any_case,
    one_or_many,
)

Kind = Annotated[Literal["openai", "triton", "qdrant", "http"], BeforeValidator(any_case)]
Order = Annotated[Literal["asc", "desc"], BeforeValidator(any_case)]
Forwarded = Annotated[Literal["priority", "timeout"], BeforeValidator(any_case)]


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
