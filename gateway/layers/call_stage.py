"""Lets a layer call another stage of the same run, as a guard calls a safety model."""

from typing import Protocol

from gateway.core import Branch, Call, Context, Outcome, Reply, Request, Trace, now, unix_time
from gateway.core.failures import Failure, outcome_of
from gateway.core.http import headers as h
from gateway.layers.deadline import budget_headers
from gateway.layers.site import Site

_TRACING = (h.TRACEPARENT, b"tracestate")


class StageCaller(Protocol):
    async def __call__(self, origin: Call, request: Request, *, is_charged: bool = True) -> Reply:
        """Whoever gets the reply closes it. A call that is not charged to the run has the time of a new run."""


def stage_caller(site: Site, stage: str) -> StageCaller:
    """Returns a function that sends a request to `stage` on behalf of a call.

    The request has that stage's allowance, layers and line in the log. Only its origin says how the run went.
    """
    spec, services, recorder = site.pipeline.stages[stage], site.shared.services, site.shared.dependencies.recorder

    async def call_stage(origin: Call, request: Request, *, is_charged: bool = True) -> Reply:
        run, asked = origin.context, budget_headers.named_priority(origin.request.headers)
        left_s = max(run.started_at + run.remaining_s - now(), 0) if is_charged else run.budget_s
        ours = {h.BUDGET_ID: run.budget_id, h.REMAINING: f"{left_s * 1000:.3f}", h.PRIORITY: asked and asked.word}
        headers = h.without(request.headers, (*ours, *_TRACING))
        headers += [(name, value.encode()) for name, value in ours.items() if value]
        headers += [pair for pair in origin.request.headers if pair[0] in _TRACING]
        context = Context(now(), unix_time(), run.buffer_usage, run.pipeline, stage, spec.observed, run.budget_s)
        context.tenant, context.check_of, context.is_charged = run.tenant, run.stage, is_charged
        trace = Trace(context, spec.planned.owner, request_bytes=request.upload.size)
        recorder.call_began(call := Call(request.with_headers(headers), context, trace, Branch()))

        def finish(outcome: Outcome) -> None:
            trace.finish(outcome, now())
            recorder.call_ended(trace)

        try:
            reply = await services[spec.name](call)
        except BaseException as error:
            if isinstance(error, Failure):
                trace.status, trace.error = error.status, error.code
            finish(outcome_of(error))
            raise
        trace.status = reply.status
        if reply.output is not None:
            trace.output = reply.output
        finish(reply.reported_outcome) if reply.stream is None else reply.on_close(finish)
        return reply

    return call_stage
