"""Observe mode's view of generation: every byte passes as it is, and a copy is decoded for the figures."""

import math

from gateway.core import Call, Outcome, Reply, Service, Stream, now
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.reply import MAX_HELD_BYTES, Sink
from gateway.layers.generation.attempt import GenerationAttempt
from gateway.layers.generation.decoder import Decoder
from gateway.layers.site import Site


def measure(site: Site) -> Service:
    inner, protocol, spec, paces = site.inner(), site.protocol, site.route.generation, site.shared.paces

    async def measured(call: Call) -> Reply:
        if (generation := protocol.generation(call.request)) is None:
            return await inner(call)
        call = call.with_attempt(attempt := GenerationAttempt(call, generation, spec, paces))
        if (cap := attempt.choose_cap(sees_tokens=generation.streams_each_token)) is not None:
            call.trace.decide("would_cap", f"a limit of {cap} tokens")
        reply = await inner(call)
        if reply.is_token_stream:
            reply.stream = _Tap(Decoder(call, attempt), attempt, reply)
            return reply
        answer = attempt.learn_from_whole(reply)
        if answer is not None and answer.error is not None:
            reply.outcome, call.trace.error = Outcome.ERROR, "upstream_error"
        elif answer is not None and attempt.can_cut(answer) and (attempt.may_assemble or cap is not None):
            call.trace.cuttable_at = attempt.sent_at  # a stream or a cap would have saved some text
        return reply

    return measured if protocol.generates else inner


class _Tap(Stream):
    def __init__(self, decoder: Decoder, attempt: GenerationAttempt, reply: Reply) -> None:
        self._decoder, self._attempt, self._reply, self._source = decoder, attempt, reply, reply.stream or Stream()
        self._is_decoding, self._is_cuttable = True, False
        reply.on_close(decoder.learn)
        if reply.body:
            self._decode(reply.body)

    async def read(self) -> bytes:
        chunk = await self._source.read()
        if self._is_decoding:
            self._decode(chunk)
        return chunk

    def bypass(self, sink: Sink) -> None:
        def pass_token(chunk: bytes) -> bool:
            if not self._is_decoding:
                return sink(chunk)
            # Until then, each token might be the one from which enforcing could have cut the answer.
            is_settled = self._is_cuttable or not self._attempt.generation.is_plain_text or self._is_past_deadline
            return is_settled and self._decoder.passes_unread(chunk, now(), sink)

        self._source.bypass(pass_token)

    @property
    def _is_past_deadline(self) -> bool:
        return now() >= self._attempt.context.deadline_at

    def abort(self, failure: Failure) -> None:
        self._source.abort(failure)

    @property
    def has_said_all(self) -> bool:
        return self._decoder.answer.finished

    def _decode(self, chunk: bytes) -> None:
        attempt, answer = self._attempt, self._decoder.answer
        try:
            self._decoder.feed(chunk)
            if answer.error is not None:
                raise UpstreamFailed("upstream_error", answer.error_message)
            if not chunk:
                self._decoder.check_end()
        except Failure as failure:
            self._is_decoding, self._reply.outcome, attempt.trace.error = False, Outcome.ERROR, failure.code
        self._is_decoding &= answer.kept_bytes <= MAX_HELD_BYTES  # no deadline ends it, so the rest passes unread
        if not self._is_past_deadline and attempt.can_cut(answer) != self._is_cuttable:
            self._is_cuttable = not self._is_cuttable
            attempt.trace.cuttable_at = now() if self._is_cuttable else math.inf
