"""Reads a token stream event by event, so that it always ends either validly or with an error event."""

import math

from gateway.core.bodies.body import dump
from gateway.core.clock import now
from gateway.core.failures import Failure, Fault, TimedOut, Unexplained, UpstreamFailed
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.reply import MAX_HELD_BYTES, Reply
from gateway.core.timers import Timeout
from gateway.layers.buffering.error_bodies import with_true_status
from gateway.layers.generation.attempt import Job
from gateway.layers.generation.backlog import Backlog
from gateway.layers.generation.failures import CalledATool, no_text_within_cap
from gateway.protocols.framing import Splitter

_COUNT_EVERY_BYTES = 32 << 10
_BROKE_OFF = "upstream_broke_off"


class Relay:
    def __init__(self, job: Job, upstream: Reply, cap: int | None) -> None:
        self._job = job
        self._trace = job.call.trace
        self._upstream = upstream
        self._first_chunk, self._source = upstream.body, upstream.stream
        self._cap = cap
        self.answer = job.new_answer()
        self._meter = job.new_meter(self.answer)
        self._backlog = Backlog(self.answer, self._meter, job.replica)
        self._splitter = Splitter(self.answer.framing)
        self.reply = Reply(200, h.without(upstream.headers, h.BODY_FINGERPRINTS))
        self._unsent = bytearray()
        self._at_cap: list[bytes] = []  # events that seem to end it at the cap, held until that is certain
        self.is_over = self.ran_out_of_time = False
        self._silent_s = 0.0  # since the last token
        self._closing_s = 0.0  # of silence since the answer finished
        self._uncounted_bytes = self._held_bytes = 0
        upstream.on_close(self._learn)

    async def begun(self) -> Reply:
        """For a caller that streams: returns at the first real token, unless the plan holds the stream for longer."""
        answer, job = self.answer, self._job
        while not self.is_over and len(self._unsent) < MAX_HELD_BYTES:
            if (answer.pieces or answer.garbled) and not (job.spec.holds_streams or job.output.is_thinking):
                break
            await self._advance()
        if answer.error is not None:
            return self.error_as_status()
        if answer.has_tool_call and job.is_last_call:
            raise CalledATool
        self.reply.body, self.reply.stream = self._take(), self
        self.reply.on_close(self._upstream.close)
        return self.reply

    async def skip_ahead(self) -> None:
        """For a caller that wants no events: takes in the next ones, and keeps only what they say."""
        await self._advance()
        self._unsent.clear()

    async def read(self) -> bytes:
        answer = self.answer
        try:
            while not (self.is_over or self._unsent):
                await self._advance()
        except Failure as failure:
            message = failure.describe(self._trace, now())
            self._end(failure.outcome, failure.outcome)
            self._unsent += answer.error_event(failure.status, failure.code, message)
            self._trace.error = failure.code
        if answer.error is not None:
            self._trace.error = "upstream_error"
        return self._take()

    def abort(self, failure: Failure) -> None:
        if self._source is not None:
            self._source.abort(failure)

    def _learn(self, _: Outcome) -> None:
        self._backlog.read()
        self._job.learn_from_stream(self.answer, self._meter, self._cap)

    def _give_way(self) -> bool:
        """Not with tools, since the text so far may only lead up to a call of one. Nor after its own try has ended:
        the slot is then that of the next try.
        """
        self._backlog.read()
        job, answer = self._job, self.answer
        is_useful = answer.has_text and answer.pieces >= job.spec.fewest_tokens and not answer.garbled
        if self._upstream.is_closed or self._has_finished or not (job.may_cut and is_useful) or job.request.has_tools:
            return False
        self._trace.decide("preempted", "a call of higher priority needed its slot")
        self.abort(TimedOut("preempted", "A call of higher priority needed its slot.", Fault.GATEWAY))
        return True

    @property
    def _has_finished(self) -> bool:
        """Some servers put a finish reason on every chunk, and then it says nothing."""
        answer = self.answer
        return answer.finished and not (answer.resumed or self._job.quirks.finishes_early)

    def _take(self) -> bytes:
        events = bytes(self._unsent)
        self._unsent.clear()
        self.reply.has_said_all = self.is_over or (self._has_finished and not self._at_cap)
        return events

    def error_as_status(self) -> Reply:
        """Nothing has been sent yet, so the error can have the status that it deserves."""
        self.reply.body = dump(self.answer.error)
        return with_true_status(self.reply, self.answer.error_status)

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
        self._take_in(events or [])
        if self._splitter.is_between_events and not self._job.output.is_thinking:
            self._backlog.open()
        if self._uncounted_bytes > _COUNT_EVERY_BYTES:
            self._count_held()
        if not (chunk or self.is_over):
            self._end_with_body(is_in_an_event=events is None)

    def _end_with_body(self, *, is_in_an_event: bool) -> None:
        if is_in_an_event and not self._has_finished:
            raise Unexplained(_BROKE_OFF, "The upstream's stream ended in the middle of an event.")
        if not self._job.may_end(self.answer):
            raise Unexplained(_BROKE_OFF, "The upstream's stream ended before its answer did.")
        self._complete(was_closed=True)

    def _ends_despite(self, error: Failure | TimeoutError) -> bool:
        """A TimeoutError is the end of the wait for a finished answer's stream to close."""
        self._backlog.read()
        answer, self.ran_out_of_time = self.answer, isinstance(error, TimedOut)
        if self._has_finished or isinstance(error, TimeoutError):
            if not isinstance(error, UpstreamFailed):
                self._job.quirks.saw_no_close(now(), self._closing_s)
            self._complete(was_closed=False)
        elif isinstance(error, TimedOut) and self._job.may_cut and answer.has_text and not answer.has_tool_call:
            self._cut(error)
        return self.is_over

    def _count_held(self) -> None:
        """The text is kept to the end, in case the answer has to be cut, assembled or stored."""
        held_bytes = self.answer.kept_bytes + self._splitter.held_bytes + len(self._unsent)
        self._job.call.buffer_usage.grow(max(held_bytes - self._held_bytes, 0))
        self._uncounted_bytes, self._held_bytes = 0, max(held_bytes, self._held_bytes)

    async def _next_chunk(self) -> bytes:
        """Only time spent waiting for the upstream is its silence, not time spent waiting for the caller."""
        if self._first_chunk or self._source is None:
            chunk, self._first_chunk = self._first_chunk, b""
            return chunk
        asked_at, output = now(), self._job.output
        try:
            if not self.answer.finished:
                return await self._source.read()
            left_s = self._job.call.deadline_at - asked_at  # none, once a stream outlives its first token's deadline
            wait_s = self._job.quirks.closing_wait_s(asked_at, self._closing_s + left_s if left_s > 0 else math.inf)
            async with Timeout(asked_at + wait_s - self._closing_s):
                return await self._source.read()
        finally:
            if self.answer.finished:
                self._closing_s += now() - asked_at
            elif self.answer.pieces:
                self._silent_s += now() - asked_at
                output.longest_gap_s = max(output.longest_gap_s, self._silent_s)

    def _take_in(self, events: list[bytes]) -> None:
        answer, pieces_before = self.answer, self.answer.pieces
        for event in events:
            self._pass_on(event)
            if answer.ended or answer.error is not None:
                break
        if answer.pieces > pieces_before:
            self._saw_tokens(are_first=not pieces_before)
        if answer.pieces > pieces_before or answer.garbled:
            self._upstream.progress()
        if answer.error is not None:
            self._fail()
        elif answer.ended:
            self._complete(was_closed=True)

    def _pass_on(self, event: bytes) -> None:
        answer, pieces_before = self.answer, self.answer.pieces
        is_data, has_tokens = answer.read(event), answer.pieces > pieces_before
        if is_data:
            self._closing_s = 0.0
        if (answer.is_error_hidden and not has_tokens) or not (is_data or (answer.pieces and event.strip())):
            return
        is_at_cap = answer.finished and self._cap is not None and self._job.stopped_at(self._cap, answer)
        if has_tokens or not is_at_cap:
            self._release()
        if not is_at_cap:
            self._unsent += event + answer.framing.separator
        elif is_data:
            self._at_cap.append(event)

    def _release(self) -> None:
        while self._at_cap:
            self._unsent += self._at_cap.pop(0) + self.answer.framing.separator

    def _saw_tokens(self, *, are_first: bool) -> None:
        job, output = self._job, self._job.output
        self._silent_s, job.replica.answered_at = 0.0, now()
        self._meter.saw(now(), self.answer.pieces, job.replica.load)
        if are_first:
            output.has_tokens = not job.request.streamed or job.request.streams_each_token
            job.call.offer_cut(self._give_way)
        if are_first or output.is_thinking:
            output.begin(now(), is_answer=not (job.spec.holds_reasoning and self.answer.is_only_thinking))

    def _fail(self) -> None:
        answer, status = self.answer, self.answer.error_status or 502
        self._job.output.refused_with = status if status < 500 else None
        self._end(Outcome.ERROR, Outcome.ERROR)
        if answer.is_error_hidden:
            self._unsent += answer.error_event(status, "upstream_error", answer.error_message)

    def _complete(self, *, was_closed: bool) -> None:
        job, answer, outcome = self._job, self.answer, Outcome.OK
        may_have_more = not was_closed and (job.quirks.is_known_to_close(now()) or not self._has_finished)
        job.output.is_storable = not (may_have_more or answer.is_filtered)
        if was_closed:
            job.quirks.saw_close(now())
        if self._cap is not None and job.stopped_at(self._cap, answer):
            last_events, self._at_cap, outcome = self._at_cap, [], Outcome.PARTIAL
            if not answer.has_text:
                raise no_text_within_cap(self._cap)
            self._end(outcome, Outcome.OK if was_closed else Outcome.CANCELLED)  # first, as in `_cut`
            self._unsent += answer.mark_capped(last_events, job.output.tokens or 0)
        elif job.call.cache_key and job.request.can_store_stream and answer.is_understood:
            job.output.whole = answer.whole()
        self._end(outcome, Outcome.OK if was_closed else Outcome.CANCELLED)
        if not was_closed:
            self._unsent += answer.closing

    def _cut(self, failure: TimedOut) -> None:
        self._end(Outcome.PARTIAL, Outcome.TIMEOUT)  # first, so that the ending is not taken for the server's
        self._trace.decide("cut", failure.cause)
        self._unsent += self.answer.cut(failure.code, self._job.output.tokens or 0)

    def _end(self, outcome: Outcome, upstream_outcome: Outcome) -> None:
        self._release()
        self.is_over, self.reply.outcome = True, outcome
        self._upstream.close(upstream_outcome)
