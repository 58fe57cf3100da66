"""Releases a stream's events as their text passes. It reads on while a check is under way."""

import asyncio
import math

from gateway.core import Call, Outcome, Reply, now
from gateway.core.failures import DeadlineExceeded, Failure, Fault, UpstreamFailed
from gateway.core.reply import MAX_HELD_BYTES
from gateway.core.timers import PRECISION_S, Timer
from gateway.layers.finishing.transcript import Transcript
from gateway.layers.generation.events import Event, EventKind, EventStream, Step
from gateway.layers.guard.checks import Checks
from gateway.layers.guard.held_events import HeldEvents
from gateway.layers.guard.passages import Passages
from gateway.protocols.generation.answer import Answer

_MAX_UNSENT_BYTES = 256 << 10  # memory bound: about a thousand tokens. Past it, the upstream is not read.
_MARGIN_S = 0.004  # as for any deadline
_PING = Event(b":\n\n", EventKind.PING)  # in place of the server's own, which may say anything


class GuardedStream(Step):
    def __init__(self, call: Call, reply: Reply, source: EventStream, checks: Checks, refusal: str) -> None:
        self._checks, self._refusal = checks, refusal
        self._held, self._sent = HeldEvents(Passages(source.attempt.generation)), Transcript(source.attempt)
        self._own: Answer | None = None  # what the caller has, once that differs from what the upstream wrote
        self._failure: BaseException | None = None  # to raise after the events that are ready
        self._is_read = self._has_ended = False
        self._changed, self._has_room = asyncio.Event(), asyncio.Event()
        self._timer: Timer | None = None
        self._timer_at = math.inf
        super().__init__(call, reply, source)
        self.is_over = False
        # The upstream's part ends by itself, so that its slot is free during the last check, and no verdict blames it.
        self._close_source = reply.detach()
        self._reading: asyncio.Task[None] | None = asyncio.create_task(self._read())
        checks.on_verdict = self._review
        reply.on_close(self._close)

    @property
    def answer(self) -> Answer:
        return self._own or self.source.answer

    @property
    def has_said_all(self) -> bool:
        return not self.ready and (self.is_over or (not self._held and self.source.has_said_all))

    async def begin(self) -> bool:
        """Waits for the first text to pass. Returns False at an objection before that, and raises a failure."""
        while not (self._held.has_begun or self.is_over):
            await self.advance()
        return self._held.has_begun or self._checks.objection is None

    def transform(self, events: list[Event]) -> list[Event]:
        for event in events:
            if event.kind is not EventKind.PING:
                self._held.add(event, now())
        return [_PING] if self._held.has_begun and any(event.kind is EventKind.PING for event in events) else []

    async def advance(self) -> None:
        self._has_room.set()
        while not (self.ready or self._has_ended):
            self._changed.clear()
            await self._changed.wait()
        if not self.ready and self._failure is not None:
            raise self._take_failure()

    def _take_failure(self) -> BaseException:
        failure, self._failure = self._failure, None
        assert failure is not None
        return failure

    def stop(self, outcome: Outcome) -> None:
        self._close(outcome)
        self.is_over = True

    @property
    def _is_full(self) -> bool:
        """Only what a verdict or the caller will free counts. An opening event may repeat a long prompt."""
        asked_size = self._held.text_size if self._checks.is_running else 0
        return asked_size + sum(len(event.raw) for event in self.ready) > _MAX_UNSENT_BYTES

    async def _read(self) -> None:
        source, outcome = self.source, None
        try:
            self._review()
            while not (source.is_over or self._has_ended):
                while self._is_full:
                    self._has_room.clear()
                    await self._has_room.wait()
                try:
                    await source.advance()
                    if self._held.size > MAX_HELD_BYTES:
                        raise UpstreamFailed("upstream_invalid", "The upstream sent 8 MB of events with no text.")
                except Failure as failure:  # the text before it is still checked and sent
                    self._failure, outcome = failure.copy(), failure.outcome
                    source.stop(outcome)
                self.ready += self.transform(source.take())
                if not source.is_over:
                    self._review()
            self._is_read, self._reading = True, None
            self._close_source(outcome or self.reply.outcome)
            self._review()
        except Exception as error:  # a fault of the gateway's own, which the call raises
            self._failure, self._reading = error, None
            self._close(Outcome.CANCELLED)

    def _review(self) -> None:
        """Acts on a new event, a verdict or the timer."""
        if self._has_ended:
            return
        checks, held = self._checks, self._held
        if not checks.has_stopped:
            self._ask()
        if checks.may_release:
            self.ready += self._sent.add(held.take_passed(checks.passed, is_ending=self._is_read and not self._failure))
            if held.has_begun:
                checks.note_first_text()
        if checks.has_stopped:
            self._end_early()
        elif self._is_read and checks.may_release and not held.has_text:
            self._close(Outcome.CANCELLED)
            self.is_over = self._failure is None
        if self.ready:
            self._changed.set()
        elif not checks.is_running:
            self._has_room.set()

    def _ask(self) -> None:
        """One check at a time, so a slow classifier gets longer pieces. Only the last does not wait its turn."""
        checks, context = self._checks, self.call.context
        is_ending = self._is_read or self.attempt.has_finished(self.source.answer)
        if checks.is_checking_output and not is_ending:
            return
        held, is_first = self._held, context.until_first_token and not self._held.has_asked
        due_at = min(held.due_at, context.deadline_at) if is_first else held.due_at
        for passage, end in held.next_to_ask(is_due=now() >= due_at - PRECISION_S, is_ending=is_ending).items():
            checks.ask_about(passage, end)
        if self._is_read or (is_first and held.has_asked):
            checks.take_over()
        if is_first and not (held.has_asked or is_ending):
            self._await_first_word()
        if not checks.is_checking_output:
            self._wake_at(held.due_at)

    def _await_first_word(self) -> None:
        """A blank token has met the upstream's deadline, but the caller's is still open."""
        context = self.call.context
        gives_up_at = max(context.started_at + context.remaining_s - _MARGIN_S, context.deadline_at)
        if now() >= gives_up_at - PRECISION_S:
            self._checks.failure = DeadlineExceeded(Fault.GATEWAY, missed="begin")
        self._wake_at(context.deadline_at if now() < context.deadline_at - PRECISION_S else gives_up_at)

    def _wake_at(self, at: float) -> None:
        if at < self._timer_at:  # one that is too early only looks again
            self._stop_timer()
            self._timer, self._timer_at = Timer(at, self._woken), at

    def _woken(self) -> None:
        self._stop_timer()
        self._review()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, math.inf

    def _end_early(self) -> None:
        """Ends the answer at the last piece that has passed."""
        checks, trace = self._checks, self.call.trace
        self._close(Outcome.FILTERED if checks.objection else Outcome.CANCELLED)
        own, written = self._sent.read(), self.source.answer
        self._own, own.note, tokens = own, dict(self.attempt.output.note), self.attempt.output.tokens or 0
        self._failure = None if checks.objection else checks.take_failure()
        if checks.objection and self._held.has_begun:
            own.note |= checks.note_objection()
            ending = own.say("\n\n" * bool(own.text_length) + self._refusal)
            self.ready.append(Event(ending + own.end(written.usage(tokens), "content_filter"), is_final=True))
            self.reply.outcome = Outcome.FILTERED
        elif isinstance(failure := self._failure, Failure) and self.attempt.can_cut(own):
            trace.decide("cut", failure.cause)
            own.note |= {"cut": failure.code}
            self.ready.append(Event(own.end(written.usage(tokens)), is_final=True))
            self.reply.outcome, trace.error, self._failure = Outcome.PARTIAL, failure.code, None
        self.is_over = self._failure is None

    def _close(self, outcome: Outcome) -> None:
        self._has_ended = True
        self._checks.close()
        self._stop_timer()
        if (reading := self._reading) is not None:
            self._reading = None
            reading.cancel()
        self._close_source(outcome)
        self._changed.set()
