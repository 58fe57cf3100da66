"""Reads a generation's reply: a token stream becomes events, and an answer that came in one piece is checked."""

import math

from gateway.core import Call, Classification, Outcome, Reply, Service, Stream, now
from gateway.core.bodies.body import MAX_PARSED_BYTES
from gateway.core.bodies.compression import decompressed_start
from gateway.core.failures import Failure, TimedOut, Unexplained, UpstreamFailed
from gateway.core.http import headers as h
from gateway.core.reply import ClosedOnError, Sink
from gateway.core.timers import Timeout
from gateway.layers.generation.attempt import GenerationAttempt
from gateway.layers.generation.decoder import Decoder
from gateway.layers.generation.events import Event, EventKind, EventStream, NotUnderstood
from gateway.layers.generation.last_tool_call import CalledATool
from gateway.layers.generation.mark_capped import no_text_within_cap
from gateway.layers.site import Site
from gateway.protocols.budget_field import NOTE_KEY, with_note
from gateway.protocols.generation.answer import Answer

_COUNT_EVERY_BYTES = 32 << 10  # half of what a call may hold uncounted


def decode(site: Site) -> Service:
    inner = site.inner()

    async def decoded(call: Call) -> Reply:
        upstream = await inner(call)
        if not isinstance(attempt := call.attempt, GenerationAttempt):
            return upstream
        with ClosedOnError(upstream):
            if not upstream.is_token_stream:
                return _checked(attempt, upstream) if upstream.status == 200 else upstream
            reply = Reply(200, h.without(upstream.headers, h.BODY_FINGERPRINTS), trailers=upstream.trailers)
            reply.stream = _DecodedStream(call, attempt, upstream, reply)
        reply.on_close(upstream.close)
        return reply

    return decoded if site.protocol.generates else inner


class _DecodedStream(EventStream):
    def __init__(self, call: Call, attempt: GenerationAttempt, upstream: Reply, reply: Reply) -> None:
        self._decoder = Decoder(call, attempt)
        super().__init__(attempt)
        self._upstream, self._reply = upstream, reply
        self._first_chunk, self._source = upstream.body, upstream.stream or Stream()
        self._asked_at = now()  # when the wait for the next chunk began
        self._silent_s = 0.0  # since the last token, before that wait
        self._closing_s = 0.0  # of silence since the answer finished
        self._uncounted_bytes = self._held_bytes = 0
        upstream.on_close(self._decoder.learn)

    @property
    def answer(self) -> Answer:
        return self._decoder.answer

    async def advance(self) -> None:
        answer, decoder = self._decoder.answer, self._decoder
        try:
            chunk = await self._next_chunk()
        except (Failure, TimeoutError) as error:  # a TimeoutError ends the wait for a finished answer's stream to close
            decoder.catch_up()
            self.attempt.ran_out_of_time = isinstance(error, TimedOut)
            if not (self.attempt.has_finished(self.answer) or isinstance(error, TimeoutError)):
                raise
            if not isinstance(error, UpstreamFailed):
                self.attempt.quirks.saw_no_close(now(), self._closing_s)
            return self._complete(was_closed=False)
        self._uncounted_bytes += len(chunk)
        if decoder.passes_unread(chunk, now()):
            self.ready.append(Event(chunk, EventKind.TOKENS))
            self._silent_s = 0.0
            return self._source.progress()
        self.ready += (events := decoder.feed(chunk))
        kinds = {event.kind for event in events}
        if kinds - {EventKind.PING}:
            self._closing_s = 0.0
        if EventKind.TOKENS in kinds:
            self._silent_s = 0.0
        if EventKind.TOKENS in kinds or answer.garbled:
            self._source.progress()
        if self._uncounted_bytes > _COUNT_EVERY_BYTES:  # the text is kept, in case it has to be cut or stored
            self.attempt.context.buffer_usage.grow(max(decoder.held_bytes - self._held_bytes, 0))
            self._uncounted_bytes, self._held_bytes = 0, max(decoder.held_bytes, self._held_bytes)
        if answer.error is not None:
            self._fail()
        elif answer.ended or not chunk:
            if not answer.ended:
                decoder.check_end()
            self._complete(was_closed=True)
        return None

    def bypass(self, sink: Sink) -> None:
        decoder, output = self._decoder, self.attempt.output

        def pass_token(chunk: bytes) -> bool:
            if not decoder.passes_unread(chunk, arrived_at := now(), sink):
                return False
            if (gap_s := self._silent_s + arrived_at - self._asked_at) > output.longest_gap_s:
                output.longest_gap_s = gap_s
            self._asked_at, self._silent_s = arrived_at, 0.0
            self._uncounted_bytes += len(chunk)
            return True

        self._source.bypass(pass_token)

    async def _next_chunk(self) -> bytes:
        """Reads a chunk, and counts the wait as the upstream's silence. Waiting for the caller does not count."""
        if self._first_chunk:
            chunk, self._first_chunk = self._first_chunk, b""
            return chunk
        asked_at = self._asked_at = now()
        attempt = self.attempt
        try:
            if not self.answer.finished:
                return await self._source.read()
            left_s = attempt.context.deadline_at - asked_at  # none, once a stream outlives its first token's deadline
            wait_s = attempt.quirks.closing_wait_s(asked_at, self._closing_s + left_s if left_s > 0 else math.inf)
            with Timeout(asked_at + wait_s - self._closing_s):
                return await self._source.read()
        finally:
            if self.answer.finished:
                self._closing_s += now() - asked_at
            elif self.answer.pieces:
                self._silent_s += now() - self._asked_at
                attempt.output.longest_gap_s = max(attempt.output.longest_gap_s, self._silent_s)

    def _fail(self) -> None:
        """Ends the stream after the server has reported an error inside it."""
        answer, status = self.answer, self.answer.error_status or 502
        self._reply.outcome, self._reply.error_status = Outcome.ERROR, status
        self._reply.classification = Classification.of(status) if status < 500 else Classification.FAILED
        self.stop(Outcome.ERROR)
        if answer.is_error_hidden:
            self.ready.append(Event(answer.error_event(status, "upstream_error", answer.error_message)))

    def _complete(self, *, was_closed: bool) -> None:
        quirks, has_finished = self.attempt.quirks, self.attempt.has_finished(self.answer)
        may_have_more = not was_closed and (quirks.is_known_to_close(now()) or not has_finished)
        self.attempt.output.is_storable = not (may_have_more or self.answer.is_filtered)
        if was_closed:
            quirks.saw_close(now())
        elif self.answer.closing:
            self.ready.append(Event(self.answer.closing, is_final=True))
        self.stop(Outcome.OK if was_closed else Outcome.CANCELLED)

    def stop(self, outcome: Outcome) -> None:
        self.is_over = True
        self._upstream.close(outcome)

    def catch_up(self) -> None:
        self._decoder.catch_up()

    def abort(self, failure: Failure) -> None:
        self._source.abort(failure)

    @property
    def has_said_all(self) -> bool:
        return not self.ready and (self.is_over or self.attempt.has_finished(self.answer))


def _checked(attempt: GenerationAttempt, reply: Reply) -> Reply:
    """An answer that came in one piece, marked if the cap ended it. Raises Failure if it is no answer."""
    generation, answer = attempt.generation, attempt.learn_from_whole(reply)
    if answer is None:
        _check_unread(attempt, reply)
        has_failed, is_capped = generation.skim(reply.body)
    else:
        has_failed, is_capped = answer.error is not None, attempt.stopped_at_cap(answer)
        attempt.output.is_storable = answer.pieces > 0 or answer.finished
    if has_failed:
        raise Unexplained("upstream_error", "The upstream gave up on its answer.")
    if attempt.streams:  # this server ignores `stream`
        attempt.quirks.assembling.saw_failure(now())
    if answer is not None and attempt.breaks_last_call(answer):
        raise CalledATool(attempt.replica)
    note = attempt.output.note
    if attempt.cap is not None and is_capped:
        if answer is not None and not answer.has_text:
            raise no_text_within_cap(attempt)
        reply.outcome, note = Outcome.PARTIAL, note | {"cut": "cap"}
        reply.body = generation.as_stopped_at_limit(reply.body, answer)
    if note:
        reply.headers = h.without(reply.headers, h.BODY_FINGERPRINTS)
        if reply.stream is None:
            reply.body = with_note(reply.body, {NOTE_KEY: note})
    return reply


def _check_unread(attempt: GenerationAttempt, reply: Reply) -> None:
    """Raises NotUnderstood if the gateway's edits may have changed an answer that it cannot read."""
    generation, is_compressed = attempt.generation, h.is_compressed(reply.headers)
    if attempt.cap is not None and is_compressed:
        attempt.quirks.capping.saw_failure(now())
        raise NotUnderstood("it is compressed")
    if attempt.streams:
        raise NotUnderstood("it is neither events nor an answer")
    # It may be a failure in an unknown shape. A large one is only unread for its size.
    attempt.output.is_storable = len(reply.body) > MAX_PARSED_BYTES and not is_compressed
    if is_compressed and generation.knows_shape and not generation.streamed:
        is_labelled = h.media_type(reply.headers) == generation.framing.media_type
        if is_labelled or generation.framing.begins(decompressed_start(reply.body)):
            raise NotUnderstood("it is a compressed stream, and the caller asked for JSON")
