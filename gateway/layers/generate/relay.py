"""Reads a token stream event by event, so that it always ends either validly or with an error event."""

import asyncio

from gateway.core import headers as h
from gateway.core.body import dump
from gateway.core.clock import now
from gateway.core.failures import Failure, Fault, TimedOut, UpstreamFailed
from gateway.core.outcome import Outcome
from gateway.core.reply import MAX_HELD_BYTES, Reply
from gateway.dialects import sse
from gateway.dialects.generation.answer import NOTE_KEY
from gateway.layers.generate.backlog import Backlog
from gateway.layers.generate.fitting import Job

# How long a finished answer waits for its usage and closing event. Some servers never send them.
_CLOSING_WAIT_S = 0.25
_COUNT_EVERY_BYTES = 32 << 10


class CannotAssemble(Exception):
    """Some event could not be read, so an assembled answer might differ from the server's own."""


def no_text_within_cap(cap: int) -> TimedOut:
    return TimedOut("no_answer_text", f"The {cap} tokens that had time held no answer text, only reasoning.")


class Relay:
    def __init__(self, job: Job, upstream: Reply, cap: int | None) -> None:
        assert upstream.stream is not None
        self._job = job
        self._trace = job.call.trace
        self._upstream = upstream
        self._source = upstream.stream
        self._cap = cap
        self._answer = job.request.new_answer()
        self._meter = job.new_meter(self._answer)
        self._backlog = Backlog(self._answer, self._meter, job.replica)
        self._splitter = sse.Splitter()
        self._reply = Reply(200, h.without(upstream.headers, h.BODY_FINGERPRINTS))
        self._unsent = bytearray()
        self._finished_at: float | None = None
        self._over = False
        self._silent_s = 0.0
        self._uncounted_bytes = self._held_bytes = 0
        upstream.on_close(self._learn)

    async def begun(self) -> Reply:
        """For a caller that streams: returns at the first real token."""
        holds, answer = self._job.fitting.holds_streams, self._answer
        while (
            not self._over and len(self._unsent) < MAX_HELD_BYTES and (holds or not (answer.pieces or answer.garbled))
        ):
            await self._advance()
        if answer.error is not None:
            return self._error_as_status()
        self._reply.body, self._reply.stream = self._take(), self
        self._reply.on_close(self._upstream.close)
        return self._reply

    async def assembled(self) -> Reply:
        """For a caller that does not: the answer in one piece."""
        answer = self._answer
        while not self._over:
            await self._advance()
            self._unsent.clear()
            if answer.garbled and answer.error is None:
                raise CannotAssemble
        if answer.error is not None:
            return self._error_as_status()
        whole = answer.whole()
        if answer.ended and self._reply.outcome is Outcome.OK:
            self._job.pace.saw_assembly(now(), worked=NOTE_KEY not in whole)  # it has a note if usage was lacking
        return self._as_json(200, whole)

    async def read(self) -> bytes:
        try:
            while not (self._over or self._unsent):
                await self._advance()
        except Failure as failure:
            message = failure.describe(self._trace, now())
            self._unsent += self._answer.error_event(failure.status, failure.code, message)
            self._trace.error = failure.code
            self._end(failure.outcome, failure.outcome)
        if self._answer.error is not None:
            self._trace.error = "upstream_error"
        return self._take()

    def abort(self, failure: Failure) -> None:
        self._source.abort(failure)

    def _learn(self, _: Outcome) -> None:
        self._backlog.read()
        self._job.learn_from_stream(self._answer, self._meter, self._cap)

    def _give_way(self) -> bool:
        """Not with tools, since the text so far may only lead up to a call of one."""
        self._backlog.read()
        job, answer = self._job, self._answer
        is_useful = answer.has_text and answer.pieces >= job.fitting.fewest_tokens and not answer.garbled
        if self._over or answer.finished or not (job.may_cut and is_useful) or job.request.has_tools:
            return False
        self._trace.decide("preempted", "a call of higher priority needed its slot")
        self._source.abort(TimedOut("preempted", "A call of higher priority needed its slot.", Fault.GATEWAY))
        return True

    def _take(self) -> bytes:
        events = bytes(self._unsent)
        self._unsent.clear()
        return events

    def _as_json(self, status: int, document: object) -> Reply:
        reply = self._reply
        reply.status, reply.body = status, dump(document)
        reply.headers = h.replaced(reply.headers, h.CONTENT_TYPE, b"application/json")
        return reply

    def _error_as_status(self) -> Reply:
        """Nothing has been sent yet, so the error can have the status that it deserves."""
        reply = self._as_json(self._answer.error_status, self._answer.error)
        if reply.status >= 500:
            raise UpstreamFailed("upstream_error", "The upstream sent an error event.", answer=reply)
        reply.outcome = Outcome.OK
        return reply

    async def _advance(self) -> None:
        """Take in the next bytes. Raises Failure if the answer is lost."""
        try:
            chunk = await self._next_chunk()
            self._uncounted_bytes += len(chunk)
            if self._backlog.takes(chunk):
                self._unsent += chunk
                self._silent_s = 0.0
                self._upstream.progress()
                return
            events = self._splitter.feed(chunk) if chunk else self._splitter.finish()
        except (Failure, TimeoutError) as error:
            if not self._ends_despite(error):
                raise
            return
        self._backlog.read()
        self._take_in(events)
        if self._splitter.is_between_events:
            self._backlog.open()
        if self._uncounted_bytes > _COUNT_EVERY_BYTES:
            self._count_held()
        if not (chunk or self._over):
            if not self._answer.may_end_here:
                raise UpstreamFailed("upstream_broke_off", "The upstream's stream ended before its answer did.")
            self._complete(Outcome.OK)

    def _ends_despite(self, error: Failure | TimeoutError) -> bool:
        self._backlog.read()
        answer = self._answer
        if answer.finished:
            self._complete(Outcome.CANCELLED)
        elif isinstance(error, TimedOut) and self._job.may_cut and answer.has_text and not answer.has_tool_call:
            self._cut(error)
        return self._over

    def _count_held(self) -> None:
        """The text is kept to the end, in case the answer has to be cut, assembled or stored."""
        held_bytes = self._answer.kept_bytes + self._splitter.held_bytes + len(self._unsent)
        self._job.call.holding.grow(max(held_bytes - self._held_bytes, 0))
        self._uncounted_bytes, self._held_bytes = 0, max(held_bytes, self._held_bytes)

    async def _next_chunk(self) -> bytes:
        if self._finished_at is not None:
            async with asyncio.timeout_at(self._finished_at + _CLOSING_WAIT_S):
                return await self._source.read()
        asked_at, output = now(), self._job.output
        try:
            return await self._source.read()
        finally:
            # Only time spent waiting for the upstream is its silence, not time spent waiting for the caller.
            if self._answer.pieces:
                self._silent_s += now() - asked_at
                output.longest_gap_s = max(output.longest_gap_s, self._silent_s)

    def _take_in(self, events: list[bytes]) -> None:
        answer, pieces_before = self._answer, self._answer.pieces
        for event in events:
            if answer.read(event):
                self._unsent += self._unless_capped(event + b"\n\n")
            elif answer.pieces and event.strip():
                self._unsent += event + b"\n\n"
            if answer.ended or answer.error is not None:
                break
        if answer.pieces > pieces_before:
            self._silent_s = 0.0
            self._meter.saw(now(), answer.pieces, self._job.replica.load)
            if not pieces_before:
                self._job.output.has_tokens = not self._job.request.streamed or self._job.request.streams_each_token
                self._job.output.begin(now())
                self._job.call.offer_cut(self._give_way)
        if answer.pieces > pieces_before or answer.garbled:
            self._upstream.progress()
        if answer.error is not None:
            self._end(Outcome.ERROR, Outcome.ERROR)
        elif answer.ended:
            self._complete(Outcome.OK)

    def _unless_capped(self, event: bytes) -> bytes:
        """The event, unless it ends the answer at the cap and would not tell the caller the truth."""
        answer = self._answer
        if not answer.finished:
            self._finished_at = None
        elif self._finished_at is None:
            self._finished_at = now()
            if self._is_capped():
                return answer.restate_as_capped() or event
        return event

    def _is_capped(self) -> bool:
        if self._cap is None or not self._job.stopped_at(self._cap, self._answer):
            return False
        if not self._answer.has_text:
            raise no_text_within_cap(self._cap)
        return True

    def _complete(self, upstream_outcome: Outcome) -> None:
        outcome = Outcome.PARTIAL if self._is_capped() else Outcome.OK
        if self._answer.finished and not self._answer.ended:
            self._unsent += self._answer.closing
        if self._job.call.cache_key and self._job.request.without_streaming() and not self._answer.garbled:
            self._job.output.whole = self._answer.whole()
        self._end(outcome, upstream_outcome)

    def _cut(self, failure: TimedOut) -> None:
        self._end(Outcome.PARTIAL, Outcome.TIMEOUT)  # first, so that the ending is not taken for the server's
        self._trace.decide("cut", failure.cause)
        self._unsent += self._answer.cut(failure.code, self._job.output.tokens or 0)

    def _end(self, outcome: Outcome, upstream_outcome: Outcome) -> None:
        self._over, self._reply.outcome = True, outcome
        self._upstream.close(upstream_outcome)
