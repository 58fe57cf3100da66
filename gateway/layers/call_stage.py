"""Lets a layer call another stage of the same run, as a guard calls a safety model."""

from collections.abc import Awaitable, Callable

from gateway.core import Branch, Call, Context, Outcome, Reply, Request, Trace, now, unix_time
from gateway.core.failures import Failure, outcome_of
from gateway.core.http import headers as h
from gateway.layers.site import Site


def stage_caller(site: Site, stage: str) -> Callable[[Call, Request], Awaitable[Reply]]:
    """Returns a function that sends a request to `stage` on behalf of a call. Whoever gets the reply closes it.

    The request is a call like the application's own: it has that stage's allowance, layers and line in the log.
    """
    spec, services, recorder = site.pipeline.stages[stage], site.shared.services, site.shared.dependencies.recorder

    async def call_stage(origin: Call, request: Request) -> Reply:
        run = origin.context
        left_ms = max(run.started_at + run.remaining_s - now(), 0) * 1000
        ours = {h.BUDGET_ID: run.budget_id, h.REMAINING: f"{left_ms:.3f}", h.PRIORITY: run.priority.word}
        headers = h.without(request.headers, ours) + [(name, value.encode()) for name, value in ours.items()]
        context = Context(now(), unix_time(), run.buffer_usage, run.pipeline, stage, spec.observed, run.budget_s)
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
