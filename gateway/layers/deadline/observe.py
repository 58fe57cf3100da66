"""Observe mode: records what enforcing would have done."""

from functools import partial

from gateway.core import Call, Outcome, Reply, Service, Trace
from gateway.layers.resilience.local_fallbacks import local_fallback
from gateway.layers.site import Site


def observe(site: Site) -> Service:
    inner, timeouts, has_other_upstream = site.inner(), site.stage.timeouts, len(site.stage.routes) > 1
    chain = [local for step in site.stage.planned.chain if step != "cache" and (local := local_fallback(site, step))]

    def judge(call: Call, trace: Trace) -> None:
        context = call.context
        first_token_s = 0.0 if trace.first_token_at is None else trace.first_token_at - context.started_at
        is_late = trace.elapsed_s > context.allowance_s
        if first_token_s > timeouts.first_token_s:
            lost, why = Outcome.TIMEOUT, f"its first token took {first_token_s * 1000:.0f} ms, over first_token_ms"
        elif is_late:
            lost = Outcome.PARTIAL if trace.cuttable_at < context.deadline_at else Outcome.TIMEOUT
            why = f"it took {trace.elapsed_s * 1000:.0f} ms of an allowance of {context.allowance_s * 1000:.0f} ms"
        elif trace.outcome is Outcome.ERROR:
            lost, why = Outcome.ERROR, "the upstream failed"
        else:
            trace.would = trace.outcome
            return
        # A stream that had begun in time is past any fallback.
        had_begun = trace.first_token_at is not None and first_token_s <= min(
            timeouts.first_token_s, context.allowance_s
        )
        answers = (step.outcome for step in chain if step.answer(call) is not None)
        if lost is Outcome.PARTIAL or had_begun:
            trace.would = lost
        else:
            trace.would = Outcome.FALLBACK if has_other_upstream and call.request.repeatable else next(answers, lost)
        trace.decide("would", f"{trace.would}: {why}")

    async def observed(call: Call) -> Reply:
        call.trace.on_finish(partial(judge, call))
        return await inner(call)

    return observed
