"""The plan's keys, as the layers take them: in seconds, with every default filled in."""

import math

from gateway.forecast.pace import Guess
from gateway.layers.deadline.timeout import Timeouts
from gateway.layers.generation import GenerationSpec
from gateway.plan.schema.capacity import Merge
from gateway.plan.schema.mechanisms import Tokens
from gateway.plan.schema.plan import DEFAULT_IDLE_MS, Stage, Upstream
from gateway.protocols.http.listed import Fields
from gateway.upstreams.health_signal import SlowThresholds

_TIMER_SLACK_S = 0.002  # a gap that idle_ms ended may measure a little less than idle_ms


def standard_of(stage: Stage) -> SlowThresholds:
    budget_s, timeouts = (stage.budget_ms or math.inf) / 1000, patience_of(stage)
    slow_s = stage.breaker.slow_ms / 1000 if stage.breaker and stage.breaker.slow_ms else budget_s
    if timeouts.until_first_token:
        return SlowThresholds(budget_s, min(slow_s, timeouts.first_token_s), timeouts.idle_s - _TIMER_SLACK_S, slow_s)
    # With no limits of its own, an answer is slow if one silence takes half of its time.
    first_token_s = timeouts.first_token_s if stage.first_token_ms else slow_s / 2
    return SlowThresholds(
        budget_s, first_token_s, timeouts.idle_s - _TIMER_SLACK_S if stage.idle_ms else slow_s / 2, slow_s
    )


def patience_of(stage: Stage) -> Timeouts:
    until_first_token = stage.until == "first_token"
    idle_ms = stage.idle_ms or (DEFAULT_IDLE_MS if until_first_token else None)
    limits_s = ((limit_ms or math.inf) / 1000 for limit_ms in (stage.first_token_ms, idle_ms, stage.stream_ms))
    return Timeouts(until_first_token, *limits_s)


def fitting_of(stage: Stage) -> GenerationSpec:
    tokens, covers_whole_answer = stage.tokens or Tokens(), stage.until == "end"
    return GenerationSpec(
        guess=Guess(tokens.ms_per_token and tokens.ms_per_token / 1000, tokens.ttft_ms and tokens.ttft_ms / 1000),
        fewest_tokens=tokens.min,
        may_edit=stage.tokens is not None,
        may_cap=stage.tokens is not None and stage.partial and covers_whole_answer,
        may_cut=stage.partial,
        holds_streams=not stage.partial and bool(stage.chain) and covers_whole_answer,
        holds_reasoning=bool(stage.chain) and covers_whole_answer,
    )


def fewest_shards(stage: Stage, upstream: Upstream) -> int:
    return upstream.min_shards if upstream.min_shards and stage.partial else len(upstream.shards)


def fields_of(merge: Merge | None) -> Fields:
    merge = merge or Merge(list=None)
    paths = merge.results, merge.score, merge.id, merge.limit, merge.offset
    results, score, name, limit, offset = (tuple(path.split(".")) if path else () for path in paths)
    totals = [tuple(path.split(".")) for path in merge.totals]
    return Fields(results, score, name, limit, offset, totals, merge.not_paging)
