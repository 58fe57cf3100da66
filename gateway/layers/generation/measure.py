"""Observe mode's view of generation: every byte passes as it is, and a copy is read for the figures."""

import math
from collections.abc import Mapping

from gateway.core.call import Call, Replica, Service
from gateway.core.clock import now
from gateway.core.failures import Failure
from gateway.core.outcome import Outcome
from gateway.core.reply import MAX_HELD_BYTES, Reply, Stream
from gateway.forecast.pace import Paces
from gateway.layers.generation.attempt import Job
from gateway.plan.compile import GenerationSpec
from gateway.protocols.framing import Splitter
from gateway.protocols.http.protocol import HttpProtocol


def measure_generation(
    inner: Service, protocol: HttpProtocol, spec: GenerationSpec, paces: Mapping[Replica, Paces]
) -> Service:
    async def measured(call: Call) -> Reply:
        request = protocol.generation(call)
        if request is None:
            return await inner(call)
        job = Job(call, request, spec, paces)
        cap = job.cap(sees_tokens=request.streams_each_token)
        if cap is not None:
            call.trace.decide("would_cap", f"a limit of {cap} tokens")
        reply = await inner(call._replace(reads_tokens=True))
        if reply.has_events:
            tap = reply.stream = _Tap(job, reply)
            reply.on_close(lambda _: tap.learn())
            return reply
        answer = job.learn_from_whole(reply, None)
        if answer is not None and answer.error is not None:
            reply.outcome, call.trace.error = Outcome.ERROR, "upstream_error"
        elif answer is not None and job.may_cut and answer.has_text and not answer.has_tool_call:
            # When its first token came is not known; a stream or a cap would have saved some text.
            call.trace.cuttable_at = job.sent_at if job.may_assemble or cap is not None else math.inf
        return reply

    return measured


class _Tap:
    def __init__(self, job: Job, reply: Reply) -> None:
        self._job = job
        self._reply = reply
        self._source: Stream | None = reply.stream
        self._answer = job.new_answer()
        self._meter = job.new_meter(self._answer)
        self._splitter: Splitter | None = Splitter(self._answer.framing)
        if reply.body:
            self._look_at(reply.body)

    async def read(self) -> bytes:
        chunk = b"" if self._source is None else await self._source.read()
        self._look_at(chunk)
        return chunk

    def abort(self, failure: Failure) -> None:
        if self._source is not None:
            self._source.abort(failure)

    def _look_at(self, chunk: bytes) -> None:
        if self._splitter is None:
            return
        try:
            events = self._splitter.feed(chunk) if chunk else self._splitter.finish()
        except Failure as failure:
            self._note_error(failure.code)
            return
        self._measure(events or [])
        self._reply.has_said_all = self._answer.finished or self._answer.ended
        if self._answer.error is not None:
            self._note_error("upstream_error")
        elif events is None or not (chunk or self._job.may_end(self._answer)):
            self._note_error("upstream_broke_off")
        elif self._answer.kept_bytes > MAX_HELD_BYTES:  # no deadline ends it, so the rest passes unread
            self._splitter = None

    def learn(self) -> None:
        self._job.learn_from_stream(self._answer, self._meter, None)

    def _note_error(self, code: str) -> None:
        self._splitter, self._reply.outcome, self._job.call.trace.error = None, Outcome.ERROR, code

    def _measure(self, events: list[bytes]) -> None:
        answer, trace, pieces_before = self._answer, self._job.call.trace, self._answer.pieces
        for event in events:
            answer.read(event)
        if answer.pieces == pieces_before:
            return
        self._meter.saw(now(), answer.pieces, self._job.replica.load)
        self._job.output.begin(now())
        if now() < self._job.call.deadline_at:
            if answer.has_tool_call:
                trace.cuttable_at = math.inf
            elif self._job.may_cut and trace.cuttable_at == math.inf and answer.has_text:
                trace.cuttable_at = now()
