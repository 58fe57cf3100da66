"""The blocks that switch a mechanism on. Each works with `{}`."""

import re
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    Field,
    PlainSerializer,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from gateway.plan.problems import Mistake, suggest
from gateway.plan.schema.block import Block
from gateway.plan.schema.values import Count, Flag, Json, Milliseconds, Number, Seconds, SomeSeconds, Target, any_case


class Health(Block):
    """Active checks of each replica."""

    path: Target | None = None
    """Default: the kind's own route. Kind http is checked only if this is set."""
    interval_s: SomeSeconds = 5
    """The time between checks."""
    timeout_s: SomeSeconds = 2
    """How long a check may take."""
    read_load: Flag = True
    """For kind openai: read the server's queue and KV cache from its /metrics, to see other callers' traffic."""


class WarmUp(Block):
    """A request that readies a cold replica."""

    path: Target
    """Such as /v1/chat/completions."""
    document: Json = Field(None, alias="json")
    """The body of a POST. With none, it is a GET."""


class Hedge(Block):
    """A second copy of a call that is taking unusually long."""

    after_ms: Milliseconds | None = None
    """A fixed delay, in place of the measured quantile."""
    quantile: Number = Field(default=0.95, ge=0.5, lt=1)
    """The share of calls that answer before the copy would be sent."""
    max_extra: Number = Field(default=0.1, gt=0, le=1)
    """The most load that copies may add, as a share of calls."""


class Retry(Block):
    """Further attempts after a failure, inside the allowance and a retry budget."""

    attempts: Count = Field(default=2, ge=1, le=10)
    """In all, the first included."""


class Breaker(Block):
    """When to stop calling an upstream that is failing or slow."""

    window_s: SomeSeconds = 5
    """It opens after two slow windows in a row, each at least this long."""
    min_calls: Count = Field(default=20, ge=2, le=10_000)
    """And each with at least this many calls. It opens at once if half of the last so many were lost."""
    open_s: SomeSeconds = 5
    """The rest before it probes, doubling up to a minute."""
    slow_ms: Milliseconds | None = None
    """A call that takes longer is slow. Default: budget_ms or, if the stage borrows, the most that it can borrow."""


class Finish(Block):
    """Finishes an answer in time where that can be done, and otherwise ends it where a reader would."""

    notice: str | None = Field(default=None, min_length=1, max_length=1000)
    """Text that is added to a shortened answer, such as " [shortened]"."""
    brief: str | None = Field(default=None, min_length=1, max_length=1000)
    """Added to the prompt when the usual answer would not fit. {words} becomes the number that has time."""

    @field_validator("brief")
    @classmethod
    def _knows_its_placeholders(cls, brief: str | None) -> str | None:
        if unknown := re.search(r"\$?\{+\s*\w*\s*\}+", (brief or "").replace("{words}", "?")):
            raise Mistake(f"The brief has {unknown[0]}, which would reach the model as it is.", "Write {words}.")
        return brief


class Cache(Block):
    """Stored answers. Identical calls that overlap also share one upstream call."""

    ttl_s: Seconds = 0
    """How long a stored answer is served without calling the upstream."""
    stale_s: Seconds = 300
    """How much longer the cache fallback may use it."""


class Tokens(Block):
    """How generation is fitted to its allowance."""

    ms_per_token: Milliseconds | None = None
    """A first guess, replaced by measurements."""
    ttft_ms: Milliseconds | None = None
    """A first guess at the time to the first token."""
    min: Count = Field(default=1, ge=1)
    """The shortest answer worth asking for: no cap is lower."""


class Static(Block):
    """A fixed answer."""

    document: Json = Field(None, alias="json")
    """Sent as it is."""
    text: str | None = None
    """Wrapped in the shape that the caller asked for."""
    status: Count = Field(200, ge=200, le=599)
    """The answer's HTTP status."""

    @model_validator(mode="after")
    def _has_one_body(self) -> Self:
        if (self.document is None) == (self.text is None):
            raise Mistake("needs either `json` or `text`.", "Give exactly one of the two.")
        return self


class BlockStep(Block):
    """A fallback step: either `static`, or `upstream` with an optional `model`."""

    static: Static | None = None
    """A fixed answer."""
    upstream: str | None = None
    """Another upstream of the same kind."""
    model: str | None = None
    """The model to ask that upstream for."""

    @model_validator(mode="after")
    def _is_one_step(self) -> Self:
        if (self.static is None) == (self.upstream is None) or (self.static and self.model):
            raise Mistake(
                "has a step that is neither one thing nor the other.", "Give it `static`, or `upstream` and `model`."
            )
        return self


Word = Literal["skip", "cache"]


def _step(value: object, as_block: ValidatorFunctionWrapHandler) -> object:
    # Not a union, which would report each mistake once for every member.
    if isinstance(value, dict):
        return as_block(value)
    if (word := str(any_case(value))) in ("skip", "cache"):
        return word
    fix = suggest(word, ["skip", "cache", "static"])
    if word == "static":
        fix = "Write {static: {text: ...}} or {static: {json: ...}}."
    elif not fix.endswith("?"):
        fix = "Use skip, cache, {static: ...} or {upstream: NAME}."
    raise Mistake(f"has no step {word[:40]!r}.", fix)


if TYPE_CHECKING:
    Step = BlockStep | Word
else:
    Step = Annotated[BlockStep, WrapValidator(_step, BlockStep | Word), PlainSerializer(lambda step: step)]
