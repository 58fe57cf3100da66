"""Holds a reply until its point of no return, so that a 200 followed by a stall can still fall back."""

import re

from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure, Fault, UpstreamFailed, outcome_of
from gateway.core.http import headers as h
from gateway.core.outcome import UNANSWERED, Outcome
from gateway.core.reply import EVENT_STREAM, MAX_HELD_BYTES, Reply, Stream
from gateway.core.trace import Attempt, Output

_STREAM_TYPES = (
    EVENT_STREAM,
    b"audio/",
    b"video/",
    b"multipart/x-mixed",
    b"application/x-ndjson",
    b"application/jsonl",
)
_PARSE_ERROR = re.compile(rb"json\.exception\.parse_error|failed to parse the request JSON")  # llama-server, Triton


def receive(inner: Service) -> Service:
    async def received(call: Call) -> Reply:
        assert call.replica is not None
        attempt = Attempt(call.replica.upstream, call.replica.url, call.branch.role, now())
        call.trace.attempts.append(attempt)
        if call.output is not None:
            call.output.attempt = attempt

        def end(outcome: Outcome) -> None:
            attempt.ended_at = now()
            if attempt.status == 200 and outcome in UNANSWERED:
                attempt.error = attempt.error or str(outcome)

        reply = None
        try:
            reply = await inner(call)
            attempt.status = reply.status
            reply.on_close(end)
            await _hold(call, reply)
        except BaseException as error:
            attempt.error = error.code if isinstance(error, Failure) else "cancelled"
            (end if reply is None else reply.close)(outcome_of(error))
            if isinstance(error, Failure) and not error.sent and error.outcome is Outcome.TIMEOUT:
                call.trace.attempts.remove(attempt)
            raise
        if reply.status >= 500:
            reply.close(Outcome.ERROR)
            answer = reply if reply.stream is None else None
            failure = UpstreamFailed("upstream_error", f"The upstream answered {reply.status}.", answer=answer)
            if _is_broken_json(call, reply):  # llama-server and Triton answer that with a 500
                failure.fault = Fault.CALLER
            raise failure
        return reply

    return received


def _is_broken_json(call: Call, reply: Reply) -> bool:
    if call.body is None or not h.media_type(call.headers).endswith(b"json"):
        return False
    if isinstance(call.body.content, bytes):
        return call.body.is_malformed
    return _PARSE_ERROR.search(reply.body, 0, 4096) is not None  # it is too large to check, so the server must say


async def _hold(call: Call, reply: Reply) -> None:
    if reply.has_events:
        return
    flows = reply.status < 400 and _is_a_stream(call, reply)
    if flows and call.trace.observed and reply.stream is not None:  # even its head is not held back
        reply.stream = _Timed(reply.stream, call.trace.output)
        return
    call.buffer_usage.grow(len(reply.body))
    if reply.stream is not None:
        chunks, size = [reply.body], len(reply.body)
        while size <= (0 if flows else MAX_HELD_BYTES):
            if not (chunk := await reply.stream.read()):
                reply.stream = None
                break
            call.buffer_usage.grow(len(chunk))
            chunks.append(chunk)
            size += len(chunk)
        reply.body = b"".join(chunks)
    if reply.stream is None:
        reply.close(Outcome.ERROR if reply.status >= 500 else Outcome.OK)
    if flows and reply.body and call.output is not None:
        call.output.begin(now())


def _is_a_stream(call: Call, reply: Reply) -> bool:
    media_type = h.media_type(reply.headers)
    if media_type.startswith(_STREAM_TYPES):
        return True
    if call.reads_tokens:
        return False
    has_no_length = h.first(reply.headers, h.CONTENT_LENGTH) is None
    return call.trace.until_first_token or (has_no_length and (call.trace.observed or not media_type.endswith(b"json")))


class _Timed:
    """Notes when a stream's first byte comes."""

    def __init__(self, stream: Stream, output: Output) -> None:
        self._stream, self._output = stream, output

    async def read(self) -> bytes:
        chunk = await self._stream.read()
        if chunk:
            self._output.begin(now())
        return chunk

    def abort(self, failure: Failure) -> None:
        self._stream.abort(failure)
