"""The waterfall log's lines. This is a stored format: add fields, but never rename or reuse one."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from gateway.core import Trace, WireProtocol, to_ms, unix_time
from gateway.core.attempt import AttemptRecord
from gateway.core.bodies.body import present
from gateway.runs.run import Run

FORMAT_VERSION = 1

Line = dict[str, Any]


def call_line(trace: Trace) -> Line:
    context = trace.context
    assert trace.ended_at is not None
    started_at, output, event = context.started_at, trace.output, _event(trace)
    line: Line = {"v": FORMAT_VERSION, "event": event, "ts": _timestamp(context.started_unix)}
    if context.stage:
        line["pipeline"], line["stage"] = context.pipeline, context.stage
    if event == "call":
        line["budget_id"], line["linked"] = context.budget_id, trace.linked
        line["budget_ms"], line["remaining_in_ms"] = to_ms(context.budget_s), to_ms(context.remaining_s)
        line["allowance_ms"] = to_ms(context.allowance_s)
        line["remaining_out_ms"] = to_ms(context.remaining_s - trace.elapsed_s)
    line["elapsed_ms"], line["outcome"], line["status"] = to_ms(trace.elapsed_s), trace.outcome, trace.status
    priority, queue_s = context.priority if trace.is_ranked else trace.asked_priority, trace.queue_s
    states_age = trace.is_correlated or context.check_of  # its id may name other runs too
    details = (
        ("protocol", None if context.wire is WireProtocol.HTTP else context.wire),
        ("session", context.is_session or None),
        ("grpc_status", None if trace.grpc_status is None else trace.grpc_status.name),
        ("check_of", context.check_of),
        ("charged", None if context.is_charged else False),
        ("error", trace.error),
        ("shortened", trace.shortened or None),
        ("apologised", trace.apologised or None),
        ("mode", "observe" if context.observed else None),
        ("would", trace.would),
        ("run_age_ms", to_ms(started_at - (trace.run_started_at or 0)) if states_age else None),
        ("stage_budget_ms", trace.stage_budget_s and to_ms(trace.stage_budget_s)),
        ("usable_ms", trace.stage_budget_s and trace.usable_s and to_ms(trace.usable_s)),
        ("paused_ms", (trace.paused_s and to_ms(trace.paused_s)) or None),
        ("owner", trace.owner),
        ("tenant", context.tenant.logged_name),
        ("trace_id", trace.trace_id),
        ("priority", None if priority is None else priority.word),
        ("batch_size", trace.batch_size),
        ("queue_ms", queue_s and to_ms(queue_s)),
        ("total_ms", to_ms(trace.ended_at - started_at) if context.is_charged_to_first_token or trace.guard else None),
        ("first_token_ms", output.first_token_at and to_ms(output.first_token_at - started_at)),
        ("first_text_ms", trace.guard and trace.first_shown_at and to_ms(trace.first_shown_at - started_at)),
        ("verdicts", trace.guard and dict(trace.guard.verdicts)),
        ("ms_per_token", output.s_per_token and to_ms(output.s_per_token)),
        ("tokens", output.tokens),
        ("token_limit", output.token_limit),
        ("token_cap", output.token_cap),
    )
    for key, value in details:
        if value is not None:
            line[key] = value
    line["request_bytes"] = trace.request_bytes
    line["attempts"] = [_attempt(attempt, started_at, trace.ended_at) for attempt in context.attempts]
    line["decisions"] = [decision._asdict() for decision in trace.decisions]
    return line


def run_line(run: Run) -> Line:
    stages = [
        {
            "stage": call.context.stage,
            "start_ms": to_ms(max(run.clock.less_pauses(call.context.started_at) - run.clock.started_at, 0)),
            "allowance_ms": to_ms(call.context.allowance_s),
            "elapsed_ms": to_ms(call.elapsed_s),
            "outcome": call.outcome,
        }
        for call in sorted(run.calls, key=lambda call: call.context.started_at)
    ]
    return {
        "v": FORMAT_VERSION,
        "event": "run",
        "ts": _timestamp(run.clock.started_unix),
        "pipeline": run.pipeline,
        "budget_id": run.id,
        **present({"tenant": run.tenant.logged_name}),
        "budget_ms": to_ms(run.budget_s),
        "remaining_in_ms": to_ms(run.clock.had_s),
        "elapsed_ms": to_ms(run.elapsed_s),
        "application_ms": to_ms(run.path.application_s),
        "on_time": run.on_time,
        "result": run.result,
        "reached_last_stage": run.reached_last_stage,
        "calls": run.call_count,
        "stages": stages,
    }


def plan_line(error: str | None) -> Line:
    line = {"v": FORMAT_VERSION, "event": "plan", "ts": _timestamp(unix_time()), "applied": error is None}
    return line | present({"error": error})


def _event(trace: Trace) -> str:
    return "side_call" if trace.context.is_side_call else "call" if trace.context.stage else "unrouted"


def _attempt(attempt: AttemptRecord, started_at: float, ended_at: float) -> Line:
    line: Line = {"upstream": attempt.upstream, "replica": attempt.replica, "role": attempt.role}
    line["start_ms"], line["elapsed_ms"] = to_ms(attempt.started_at - started_at), to_ms(attempt.duration_s(ended_at))
    if attempt.status is not None:
        line["status"] = attempt.status
    if attempt.error is not None:
        line["error"] = attempt.error
    return line


def _timestamp(unix_time: float) -> str:
    second, microseconds = divmod(round(unix_time * 1e6), 1_000_000)
    return f"{_date(second)}.{microseconds:06}Z"


@lru_cache(128)
def _date(second: int) -> str:
    return datetime.fromtimestamp(second, UTC).isoformat().removesuffix("+00:00")
