"""Holds a reply until its point of no return, so that a 200 followed by a stall can still fall back."""

from gateway.core import UNANSWERED, Call, Classification, Outcome, Reply, Service, Stream, WireProtocol, now
from gateway.core.attempt import AttemptRecord
from gateway.core.failures import Failure, Fault, TimedOut, UpstreamFailed, outcome_of
from gateway.core.http import headers as h
from gateway.core.reply import EVENT_STREAM, MAX_HELD_BYTES, Sink
from gateway.layers.site import Site

_MEDIA_STREAMS = b"audio/", b"video/", b"multipart/x-mixed"
_STREAM_TYPES = EVENT_STREAM, b"application/x-ndjson", b"application/jsonl", *_MEDIA_STREAMS


def buffer_response(site: Site) -> Service:
    inner, protocol = site.inner(), site.protocol

    async def buffered(call: Call) -> Reply:
        replica = call.attempt.replica
        record = call.attempt.output.record = AttemptRecord(replica.upstream, replica.url, call.branch.role, now())
        call.context.attempts.append(record)

        def end(outcome: Outcome) -> None:
            record.ended_at = now()
            if record.status == 200 and outcome in UNANSWERED:
                record.error = record.error or str(outcome)

        reply = None
        try:
            reply = await inner(call)
            record.status = reply.status
            reply.on_close(end)
            await _hold(call, reply)
        except BaseException as error:
            record.error = error.code if isinstance(error, Failure) else "cancelled"
            (end if reply is None else reply.close)(outcome_of(error))
            if isinstance(error, TimedOut) and not error.sent:
                call.context.attempts.remove(record)
            raise
        reply.classification = protocol.classify(call.request, reply)
        if reply.status >= 500:  # a 4xx is the upstream's answer, and a 5xx is left to retries and fallbacks
            reply.close(Outcome.ERROR)
            raise _server_error(reply)
        return reply

    return buffered


def _server_error(reply: Reply) -> Failure:
    answer = reply if reply.stream is None else None
    failure = UpstreamFailed("upstream_error", f"The upstream answered {reply.status_name}.", answer=answer)
    failure.fault = Fault.CALLER if reply.classification is Classification.CALLER_ERROR else Fault.UPSTREAM
    return failure


async def _hold(call: Call, reply: Reply) -> None:
    if reply.is_token_stream:
        return
    if reply.is_session:
        call.begin_output()
        return
    if call.context.wire is WireProtocol.GRPC:  # its transport has held the reply for as long as it can be
        flows = passes_at_once = reply.stream is not None
    else:
        flows = not reply.is_error and _is_a_stream(call, reply)
        passes_at_once = flows and call.context.observed  # even its head is not held back
    if passes_at_once and reply.stream is not None:
        reply.stream = _FirstByteWatch(reply.stream, call)
        return
    call.context.buffer_usage.grow(len(reply.body))
    if reply.stream is not None:
        chunks, size = [reply.body], len(reply.body)
        while size <= (0 if flows else MAX_HELD_BYTES):
            if not (chunk := await reply.stream.read()):
                reply.stream = None
                break
            call.context.buffer_usage.grow(len(chunk))
            chunks.append(chunk)
            size += len(chunk)
        reply.body = b"".join(chunks)
    if reply.stream is None:
        reply.close(Outcome.ERROR if reply.status >= 500 else Outcome.OK)
    if flows and reply.body:
        call.begin_output()


def _is_a_stream(call: Call, reply: Reply) -> bool:
    media_type = h.media_type(reply.headers)
    if media_type.startswith(_STREAM_TYPES):
        return True
    if call.attempt.reads_tokens:
        return False
    has_no_length = h.first(reply.headers, h.CONTENT_LENGTH) is None
    return call.context.is_charged_to_first_token or (
        has_no_length and (call.context.observed or not media_type.endswith(b"json"))
    )


class _FirstByteWatch(Stream):
    """Notes when a stream's first byte comes."""

    def __init__(self, stream: Stream, call: Call) -> None:
        self._stream, self._call = stream, call

    async def read(self) -> bytes:
        chunk = await self._stream.read()
        if chunk:
            self._call.begin_output()
        return chunk

    def bypass(self, sink: Sink) -> None:
        output = self._call.attempt.output
        self._stream.bypass(lambda chunk: output.first_token_at is not None and sink(chunk))

    def abort(self, failure: Failure) -> None:
        self._stream.abort(failure)
