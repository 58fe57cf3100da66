"""Stands where the fallback chain would, and only records what enforcing would have done."""

from gateway.core.call import Call, Service
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.layers.resilience.local_fallbacks import LocalFallback
from gateway.plan.compile import Timeouts


def observe(inner: Service, chain: list[LocalFallback], has_other_upstream: bool, timeouts: Timeouts) -> Service:
    def judge(call: Call) -> None:
        trace = call.trace
        first_token_s = 0.0 if trace.first_token_at is None else trace.first_token_at - trace.started_at
        is_late = trace.elapsed_s > trace.allowance_s
        if first_token_s > timeouts.first_token_s:
            lost, why = Outcome.TIMEOUT, f"its first token took {first_token_s * 1000:.0f} ms, over first_token_ms"
        elif is_late:
            lost = Outcome.PARTIAL if trace.cuttable_at < call.deadline_at else Outcome.TIMEOUT
            why = f"it took {trace.elapsed_s * 1000:.0f} ms of an allowance of {trace.allowance_s * 1000:.0f} ms"
        elif trace.outcome is Outcome.ERROR:
            lost, why = Outcome.ERROR, "the upstream failed"
        else:
            trace.would = trace.outcome
            return
        # A stream that had begun in time is past any fallback.
        had_begun = trace.first_token_at is not None and first_token_s <= min(timeouts.first_token_s, trace.allowance_s)
        answers = (step.outcome for step in chain if step.answer(call) is not None)
        if lost is Outcome.PARTIAL or had_begun:
            trace.would = lost
        else:
            trace.would = Outcome.FALLBACK if has_other_upstream and call.repeatable else next(answers, lost)
        trace.decide("would", f"{trace.would}: {why}")

    async def observed(call: Call) -> Reply:
        call.trace.on_finish.append(lambda: judge(call))
        return await inner(call)

    return observed
