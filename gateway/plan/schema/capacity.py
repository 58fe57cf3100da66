"""The blocks that make fixed hardware go further: pools, batches and shards."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from gateway.plan.schema.block import Block
from gateway.plan.schema.values import Concurrency, Count, Flag, Milliseconds, Urls, one_or_many


class Pool(Block):
    """A limit that upstreams on the same hardware share."""

    max_concurrency: Concurrency = "auto"
    """The most calls that they get at once, together: a number, or auto. The rest queue."""
    reserve: Count = Field(default=0, ge=0)
    """Slots that only calls of high priority may take."""
    preempt: Flag = False
    """A call that would miss its allowance ends a generation of lower priority early, and takes its slot."""
    max_queue: Count = Field(default=1000, ge=0, le=100_000)
    """The most calls that may wait."""


class Batch(Block):
    """Joins calls for embeddings, or to Triton's infer, into one request."""

    window_ms: Milliseconds = 5
    """The longest that a call waits for others while the server has room."""
    max_size: Count = Field(default=32, ge=2, le=4096)
    """The most inputs in one request."""


class Shard(Block):
    """One part of the data."""

    urls: Urls
    """Its replicas."""


class Merge(Block):
    """Where a search's JSON has what merging needs. Write a nested field with dots: data.hits."""

    results: str | None = Field(None, alias="list")
    """The answer's list of results. Default: the answer is the list."""
    score: str = Field(default="score", min_length=1)
    """Each result's score."""
    id: str | None = None
    """Each result's id, so that one that two shards have, with the same score, is kept once."""
    limit: str | None = None
    """The request's field or query parameter for how many results it wants. Default: all are kept."""
    offset: str | None = None
    """The same for how many it skips. Default: a request for a later page is refused."""
    totals: Annotated[list[str], BeforeValidator(one_or_many, list[str] | str)] = Field(default=[])
    """The answer's counts that are added up. Its other figures are the first shard's, and it says so."""
    not_paging: Annotated[list[str], BeforeValidator(one_or_many, list[str] | str)] = Field(default=[])
    """Request fields that only seem to ask for a later page: a name such as after, or one value, such as page=1."""
