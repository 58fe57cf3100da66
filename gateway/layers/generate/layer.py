"""Sends the fitted request, and takes the gateway's edits back one by one if the server refuses them."""

from collections.abc import Mapping

from gateway.core import headers as h
from gateway.core.body import dump
from gateway.core.call import Call, Replica, Service
from gateway.core.clock import now
from gateway.core.failures import Fault, TimedOut, outcome_of
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.dialects.generation.request import Generation
from gateway.dialects.http import Dialect
from gateway.layers.generate.fitting import Fitting, Job
from gateway.layers.generate.relay import CannotAssemble, Relay, no_text_within_cap
from gateway.policy.pace import Paces

_REFUSALS = (400, 422)


def generate(inner: Service, dialect: Dialect, fitting: Fitting, paces: Mapping[Replica, Paces]) -> Service:
    async def generated(call: Call) -> Reply:
        request = dialect.generation(call)
        if request is None:
            return await inner(call)
        job = Job(call, request, fitting, paces)
        try:
            return await (_assembled if job.may_assemble else _capped)(inner, job)
        except TimedOut as failure:
            if failure.fault is Fault.UPSTREAM and not job.output.has_tokens and request.can_cap:
                job.pace.saw_nothing_in_time()
            raise

    return generated


async def _assembled(inner: Service, job: Job) -> Reply:
    """Streams on the caller's behalf, unless the server turns out not to allow it."""
    trace, pace = job.call.trace, job.pace
    trace.until_first_token = False  # this caller sees nothing until the end, so all of the wait is charged
    try:
        reply = await _capped(inner, job, assembles=True)
    except CannotAssemble:
        pace.saw_assembly(now(), worked=False)
        trace.decide("unstream", "the upstream's stream could not be assembled faithfully")
        return await _capped(inner, job)
    if reply.status not in _REFUSALS or (pace.has_streamed and b"stream" not in reply.body.lower()):
        return reply

    reply.close(Outcome.ERROR)
    trace.decide("unstream", f"the upstream answered {reply.status} to the streamed request")
    was_the_stream = False
    try:
        reply = await _capped(inner, job)
        was_the_stream = reply.status == 200
    except TimedOut as failure:
        was_the_stream = failure.sent
        raise
    finally:
        if was_the_stream and not pace.has_streamed:
            pace.saw_no_stream(now())
    return reply


async def _capped(inner: Service, job: Job, *, assembles: bool = False) -> Reply:
    cap = job.cap(sees_tokens=assembles or job.request.streams_each_token)
    reply = await _attempt(inner, job, cap, assembles=assembles)
    if cap is None or reply.status not in _REFUSALS:
        return reply
    # Usually prompt plus cap exceeds the context. The wording differs in every release.
    reply.close(Outcome.ERROR)
    job.call.trace.decide("uncap", f"the upstream answered {reply.status} to the capped request")
    job.is_near_context_end = True
    return await _attempt(inner, job, None, assembles=assembles)


async def _attempt(inner: Service, job: Job, cap: int | None, *, assembles: bool) -> Reply:
    call, trace = _edited(job.call, job.request, cap, assembles=assembles), job.call.trace
    job.sent_at, job.output.token_cap = now(), cap
    job.output.is_whole_text = call.hides_first_token
    if cap is not None:
        trace.decide("cap", f"a limit of {cap} tokens, with {(call.deadline_at - now()) * 1000:.0f} ms left")
    reply = await inner(call)
    try:
        if not (call.reads_tokens and reply.has_readable_events):
            if assembles and reply.status == 200:
                job.pace.saw_no_stream(now())
            return _judged(job, reply, cap)
        relay = Relay(job, reply, cap)
        return await (relay.assembled() if assembles else relay.begun())
    except BaseException as error:
        reply.close(outcome_of(error))
        raise


def _edited(call: Call, request: Generation, cap: int | None, *, assembles: bool) -> Call:
    document = None if cap is None else request.capped(cap)
    if assembles:
        document = request.streaming(document or request.document)
    if document is not None:
        call = call.with_document(document)
    return call._replace(
        headers=h.replaced(call.headers, b"accept-encoding", b"identity"),
        reads_tokens=assembles or request.streamed or not request.readable,
        hides_first_token=not (assembles or request.streams_each_token),
    )


def _judged(job: Job, reply: Reply, cap: int | None) -> Reply:
    """An answer that came in one piece, marked if the cap ended it."""
    answer = job.learn_from_whole(reply, cap)
    if cap is None or reply.status != 200:
        return reply
    if answer is None:
        if job.request.mentions_a_limit(reply.body):
            reply.outcome = Outcome.PARTIAL
    elif job.stopped_at(cap, answer):
        if not answer.has_text:
            raise no_text_within_cap(cap)
        if answer.restate_as_capped():
            reply.headers, reply.body = h.without(reply.headers, h.BODY_FINGERPRINTS), dump(answer.whole())
        reply.outcome = Outcome.PARTIAL
    return reply
