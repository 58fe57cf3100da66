"""Turns a stream into the answer that the server would have sent unstreamed, or says that it cannot."""

from gateway.core.bodies.body import dump
from gateway.core.clock import now
from gateway.core.failures import Unexplained
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.layers.generation.attempt import Job
from gateway.layers.generation.decode import Relay
from gateway.layers.generation.failures import CalledATool, NotUnderstood


async def assemble(job: Job, relay: Relay, *, can_ask_again: bool) -> Reply:
    """Raises NotUnderstood. Without `can_ask_again`, the server streamed although it was not asked to."""
    answer, reply = relay.answer, relay.reply
    try:
        while not (relay.is_over or answer.garbled):
            await relay.skip_ahead()
            if answer.has_tool_call and job.is_last_call:
                raise CalledATool
    except Unexplained:
        if not (answer.pieces and can_ask_again):
            raise
    if answer.error is not None:
        return relay.error_as_status()
    if not (relay.is_over and answer.is_understood):
        raise NotUnderstood("its stream has an event that cannot be read, or no finish reason")
    reply.body, reply.headers = dump(answer.whole()), h.replaced(reply.headers, h.CONTENT_TYPE, b"application/json")
    if relay.ran_out_of_time or not can_ask_again:
        return reply
    if (answer.is_filtered or answer.is_in_doubt) and reply.outcome is Outcome.OK and job.has_time_to_repeat:
        why = "a filter objected to it" if answer.is_filtered else "its stream lacks something, such as the usage"
        raise NotUnderstood(why, reply, is_habit=not answer.is_filtered)
    if not answer.is_in_doubt:
        job.quirks.assembling.saw_success()
    elif not answer.is_filtered:
        job.quirks.assembling.saw_failure(now())
    return reply
