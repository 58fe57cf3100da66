"""The attributes of spans. Like the log, they hold no prompt, answer, path or credential."""

from typing import Any
from urllib.parse import urlsplit

from gateway.core import Call, WireProtocol, to_ms
from gateway.core.attempt import AttemptRecord
from gateway.core.bodies.body import present, short_name
from gateway.plan.schema.plan import Plan
from gateway.protocols import PROTOCOLS
from gateway.runs.run import Run

Attributes = dict[str, Any]

_INT64 = range(1 << 63)


def of_run(run: Run) -> Attributes:
    return {
        "budget.pipeline": run.pipeline,
        "budget.id": run.id,
        "budget.total_ms": to_ms(run.budget_s),
        "budget.elapsed_ms": to_ms(run.elapsed_s),
        "budget.application_ms": to_ms(run.path.application_s),
        "budget.result": run.result.value,
        "budget.on_time": run.on_time,
    }


def of_call(call: Call) -> Attributes:
    trace, context = call.trace, call.context
    budget = {
        "budget.id": context.budget_id,
        "budget.linked": trace.linked,
        "budget.total_ms": to_ms(context.budget_s),
        "budget.remaining_in_ms": to_ms(context.remaining_s),
        "budget.allowance_ms": to_ms(context.allowance_s),
        "budget.elapsed_ms": to_ms(trace.elapsed_s),
        "budget.remaining_out_ms": to_ms(context.remaining_s - trace.elapsed_s),
    }
    general = {
        **_of_protocol(call, trace.status),
        "rpc.response.status_code": None if trace.grpc_status is None else trace.grpc_status.name,
        "budget.pipeline": context.pipeline,
        "budget.stage": context.stage,
        "budget.owner": trace.owner,
        "budget.priority": context.priority.word if trace.is_ranked else None,
        "budget.outcome": trace.outcome.value,
        "budget.error": trace.error,
        "budget.token_cap": _count(trace.output.token_cap),
        "budget.would": trace.would and trace.would.value,
        "budget.decisions": [f"{action}: {reason}" for action, reason in trace.decisions] or None,
    }
    return present(general) | (budget if context.budget_id else {})


def of_inference(plan: Plan, sent: Call) -> Attributes:
    """Return the GenAI conventions' attributes. `sent` is the request that was answered, or else the caller's."""
    trace, context, output = sent.trace, sent.context, sent.trace.output
    stage = next(stage for stage in plan.pipelines[context.pipeline].called if stage.name == context.stage)
    kind = plan.upstreams[stage.upstreams[0]].kind
    protocol = PROTOCOLS[kind]
    if (operation_name := protocol.operation_name(sent.request)) is None:
        return {}
    generation, first_token_at = protocol.generation(sent.request), trace.first_token_at
    if generation is not None and sent.chosen is not None:
        generation = generation.for_server(sent.chosen.replica.traits)
    return present(
        {
            "gen_ai.operation.name": operation_name,
            "gen_ai.provider.name": kind,
            "gen_ai.request.model": protocol.model(sent.request),
            "gen_ai.request.max_tokens": generation and _count(generation.own_limit),
            "gen_ai.response.time_to_first_chunk": first_token_at and first_token_at - context.started_at,
            "gen_ai.usage.input_tokens": _count(output.prompt_tokens),
            "gen_ai.usage.output_tokens": _count(output.tokens),
        }
    )


def of_attempt(attempt: AttemptRecord, sent: Call) -> Attributes:
    replica, context = urlsplit(sent.attempt.url), sent.context
    return present(
        {
            **_of_protocol(sent, attempt.status),
            "server.address": replica.hostname,
            "server.port": replica.port or (443 if replica.scheme == "https" else 80),
            "budget.upstream": attempt.upstream,
            "budget.role": attempt.role,
            "budget.allowance_ms": None if context.observed else to_ms(context.deadline_at - attempt.started_at),
            "budget.cancelled": attempt.error == "cancelled" or None,
        }
    )


def _of_protocol(call: Call, status: int | None) -> Attributes:
    if call.context.wire is WireProtocol.GRPC:
        return {"rpc.system.name": "grpc", "rpc.method": short_name(call.request.route.removeprefix("/"))}
    return {"http.request.method": call.request.method, "http.response.status_code": status}


def error_of(attempt: AttemptRecord) -> str | None:
    """Return an attempt's error type. A hedge that lost its race has none."""
    if attempt.status is not None and attempt.status >= 400:
        return str(attempt.status)
    return None if attempt.error == "cancelled" else attempt.error


def _count(number: int | None) -> int | None:
    """Return a number only if OTLP can hold it, since one that it cannot would lose its whole batch."""
    return number if number is not None and number in _INT64 else None
