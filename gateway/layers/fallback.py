"""Answers in the upstream's place when it fails or time runs out, and says so."""

from gateway.core.call import Call, Service
from gateway.core.failures import Failure, Rejected
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply, json_reply
from gateway.dialects.http import Dialect
from gateway.plan.schema import Static, Step


def fallback(inner: Service, dialect: Dialect, chain: list[Step]) -> Service:
    async def covered(call: Call) -> Reply:
        try:
            return await inner(call)
        except Rejected:
            raise
        except Failure as failure:
            found = stand_in(call, dialect, chain)
            if found is None:
                call.trace.decide("no_fallback", "no step of the chain has an answer for this route")
                raise
            step, reply = found
            call.trace.error = failure.code
            call.trace.apologised = step is not None and step.static.text is not None
            call.trace.decide("skip" if step is None else "static", failure.cause)
            return reply

    return covered


def stand_in(call: Call, dialect: Dialect, chain: list[Step]) -> tuple[Step, Reply] | None:
    """The first step that has an answer for this route, and that answer."""
    for step in chain:
        reply = dialect.neutral_answer(call) if step is None else _static(call, dialect, step.static)
        if reply is not None:
            reply.outcome = Outcome.SKIPPED if step is None else Outcome.STATIC
            return step, reply
    return None


def _static(call: Call, dialect: Dialect, static: Static) -> Reply | None:
    is_error = static.status >= 400
    request = None if is_error else dialect.generation(call)
    if static.text is None:
        reply = json_reply(static.document) if request is None else request.reply_with(static.document)
    elif is_error:
        reply = dialect.error(call.route, static.status, "static_fallback", static.text)
    else:
        reply = dialect.text_answer(call, static.text)
    if reply is not None:
        reply.status = static.status
    return reply
