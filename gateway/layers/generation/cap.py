"""Edits a generation to fit its time, and takes the edits back one by one if they may be what went wrong.

There are two edits: a lower token limit, and a stream where the caller asked for none, so that there is text to cut.
"""

import math

from gateway.core import Branch, Call, Outcome, Reply, Service, now
from gateway.core.failures import Failure, Fault, TimedOut, Unexplained, UpstreamFailed
from gateway.layers.generation.attempt import GenerationAttempt
from gateway.layers.generation.events import NotUnderstood
from gateway.layers.site import Site

REFUSALS = (400, 413, 422)  # how servers refuse a request's content
_CRASHES = (500, 501)  # how a simple server refuses what it has not implemented


def cap(site: Site) -> Service:
    inner, protocol, spec, paces = site.inner(), site.protocol, site.route.generation, site.shared.paces

    async def capped(call: Call) -> Reply:
        if (generation := protocol.generation(call.request)) is None:
            return await inner(call)
        if not isinstance(attempt := call.attempt, GenerationAttempt):
            attempt = GenerationAttempt(call, generation, spec, paces)
            attempt.streams = attempt.may_assemble
            attempt.cap = attempt.choose_cap(sees_tokens=attempt.streams or generation.streams_each_token)
            call.context.is_assembled |= attempt.streams
        while True:
            try:
                reply = await inner(_edited(call, attempt))
            except Failure as failure:
                may_resend = call.request.repeatable or isinstance(failure, NotUnderstood)
                if not (may_resend and take_back_after(attempt, failure)):
                    _learn(attempt, failure)
                    raise
            else:
                if not take_back_if_refused(attempt, reply):
                    _learn(attempt, reply)
                    return reply
            start_again(attempt, call.branch)

    return capped if protocol.generates else inner


def _edited(call: Call, attempt: GenerationAttempt) -> Call:
    generation, output, request = attempt.generation, attempt.output, attempt.request.asking_uncompressed()
    document = None if attempt.cap is None else generation.capped(attempt.cap)
    if attempt.streams:
        document = generation.streaming(document or generation.document)
    attempt.sent_at, output.token_cap = now(), attempt.cap
    output.is_whole_text = not (attempt.streams or generation.streams_each_token)
    if attempt.cap is not None:
        left_ms = (call.context.deadline_at - now()) * 1000
        call.trace.decide("cap", f"a limit of {attempt.cap} tokens, with {left_ms:.0f} ms left")
    return call.with_request(request if document is None else request.with_document(document)).with_attempt(attempt)


def start_again(attempt: GenerationAttempt, branch: Branch) -> None:
    """Forgets a try whose output will not be used. One that may still be used keeps its place in a race."""
    output = attempt.output
    if output.first_token_at is not None and not attempt.has_second_best:
        output.first_token_at, output.has_tokens, output.is_thinking = None, False, False
        branch.restarted()


def take_back_if_refused(attempt: GenerationAttempt, reply: Reply) -> bool:
    """Takes an edit back if the server refused the request. Returns whether to send it again."""
    if is_refused := reply.status in REFUSALS and attempt.is_edited:
        reply.close(Outcome.ERROR)
        _take_one_back(attempt, f"The upstream answered {reply.status}.")
    return is_refused


def take_back_after(attempt: GenerationAttempt, failure: Failure) -> bool:
    """Takes edits back if they may have caused the failure. Returns whether to send the request again."""
    if not (attempt.is_edited and isinstance(failure, UpstreamFailed) and failure.fault is Fault.UPSTREAM):
        return False
    if isinstance(failure, NotUnderstood):
        if attempt.streams and failure.is_habit:
            attempt.quirks.assembling.saw_failure(now())
        attempt.output.is_storable = True
        # Only a cap can save an answer that has just been seen to be too long for the time left.
        is_too_long = not attempt.has_time_to_repeat or (attempt.output.tokens or 0) >= (attempt.cap or math.inf)
        _take_all_back(attempt, failure.cause, keeps_a_cap=attempt.streams and is_too_long)
    elif attempt.output.has_tokens or not attempt.quirks.asking_again.is_over(now()):
        return False
    elif isinstance(failure, Unexplained):
        attempt.has_crashed = failure.status in _CRASHES
        _take_one_back(attempt, failure.cause)
    elif failure.status in _CRASHES and attempt.streams and not attempt.pace.has_streamed:
        attempt.suspects_stream = attempt.has_crashed = True
        _take_all_back(attempt, failure.cause, keeps_a_cap=False)
    else:
        return False
    return True


def _take_one_back(attempt: GenerationAttempt, cause: str) -> None:
    """Takes the cap back first: usually prompt plus cap exceeds the context, and servers word that differently."""
    if attempt.cap is not None:
        attempt.trace.decide("uncap", cause)
        attempt.cap, attempt.is_near_context_end = None, True
    else:
        attempt.suspects_stream = not attempt.pace.has_streamed
        _take_all_back(attempt, cause, keeps_a_cap=attempt.suspects_stream)


def _take_all_back(attempt: GenerationAttempt, cause: str, *, keeps_a_cap: bool) -> None:
    attempt.trace.decide("unstream" if attempt.streams else "uncap", cause)
    attempt.streams, attempt.cap = False, attempt.choose_cap(sees_tokens=False) if keeps_a_cap else None


def _learn(attempt: GenerationAttempt, last: Reply | Failure) -> None:
    """Learns from the last try which edits this replica cannot take."""
    was_accepted = last.status == 200 or (isinstance(last, TimedOut) and last.sent)
    if was_accepted and attempt.suspects_stream:
        attempt.quirks.assembling.saw_failure(now())
    elif attempt.has_crashed and last.status in _CRASHES:  # it is failing anyway, and should not get every call twice
        attempt.quirks.asking_again.saw_failure(now())
    is_late = isinstance(last, TimedOut) and last.fault is Fault.UPSTREAM
    if is_late and not attempt.output.has_tokens and attempt.generation.can_cap:
        attempt.pace.saw_nothing_in_time()
