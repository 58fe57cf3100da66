"""Judges a generated answer that came in one piece."""

from gateway.core.bodies.body import MAX_PARSED_BYTES
from gateway.core.bodies.compression import decompressed_start
from gateway.core.clock import now
from gateway.core.failures import Unexplained
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.reply import Reply
from gateway.layers.generation.attempt import Job
from gateway.layers.generation.failures import CalledATool, NotUnderstood, no_text_within_cap


def judge_whole(job: Job, reply: Reply, cap: int | None, *, asked_for_stream: bool) -> Reply:
    """The reply, marked if the cap ended it. Raises Failure if it is no answer."""
    if reply.status != 200:
        return reply
    request, answer = job.request, job.learn_from_whole(reply, cap)
    if answer is None:
        _check_unread(job, reply, cap, asked_for_stream=asked_for_stream)
        has_failed, is_capped = request.skim(reply.body)
    else:
        has_failed, is_capped = answer.error is not None, cap is not None and job.stopped_at(cap, answer)
        job.output.is_storable = answer.pieces > 0 or answer.finished
    if has_failed:
        raise Unexplained("upstream_error", "The upstream gave up on its answer.")
    if asked_for_stream:  # this server ignores `stream`
        job.quirks.assembling.saw_failure(now())
    if answer is not None and answer.has_tool_call and job.is_last_call:
        raise CalledATool
    if cap is not None and is_capped:
        if answer is not None and not answer.has_text:
            raise no_text_within_cap(cap)
        reply.outcome, reply.headers = Outcome.PARTIAL, h.without(reply.headers, h.BODY_FINGERPRINTS)
        if reply.stream is None:
            reply.body = request.marked_as_capped(reply.body, answer)
    return reply


def _check_unread(job: Job, reply: Reply, cap: int | None, *, asked_for_stream: bool) -> None:
    """An answer of unknown shape passes only if the gateway's edits cannot have changed it unseen."""
    request = job.request
    if cap is not None and h.is_compressed(reply.headers):
        job.quirks.capping.saw_failure(now())
        raise NotUnderstood("it is compressed")
    if asked_for_stream:
        raise NotUnderstood("it is neither events nor an answer")
    # It may be a failure in an unknown shape. A large one is only unread for its size.
    job.output.is_storable = len(reply.body) > MAX_PARSED_BYTES and not h.is_compressed(reply.headers)
    if h.is_compressed(reply.headers):
        is_labelled = h.media_type(reply.headers) == request.framing.media_type
        is_stream = is_labelled or request.framing.begins(decompressed_start(reply.body))
        if is_stream and request.knows_shape and not request.streamed:
            raise NotUnderstood("it is a compressed stream, and the caller asked for JSON")
