"""The steps that end a stream validly: at the cap, at the deadline, or with an error event."""

from gateway.core import Call, Outcome, Reply, now
from gateway.core.failures import Failure, Fault, TimedOut
from gateway.layers.generation.attempt import GenerationAttempt
from gateway.layers.generation.events import Event, EventKind, EventStream, Step


def no_text_within_cap(attempt: GenerationAttempt) -> TimedOut:
    return TimedOut("no_answer_text", f"The {attempt.cap} tokens that had time held no answer text, only reasoning.")


class _MarkCapped(Step):
    """Says in its last events that the cap ended an answer. Those that seem to be the last wait until that is sure."""

    _held: tuple[Event, ...] = ()

    @staticmethod
    def is_needed(attempt: GenerationAttempt) -> bool:
        return attempt.cap is not None

    def transform(self, events: list[Event]) -> list[Event]:
        answer, passed = self.answer, list[Event]()
        if not (answer.finished or self._held or self.is_over):
            return events
        is_at_cap = answer.error is None and self.attempt.stopped_at_cap(answer)
        for event in events:
            is_last = is_at_cap and event.is_final
            if event.kind is EventKind.TOKENS or not is_last:
                passed += self._release()
            if not is_last:
                passed.append(event)
            elif event.kind is not EventKind.PING:
                self._held += (event,)
        if not (self.is_over and is_at_cap):
            return passed + self._release() if self.is_over else passed
        last_events = [event.raw.removesuffix(answer.framing.separator) for event in self._release()]
        if not answer.has_text:
            self.ready += passed
            raise no_text_within_cap(self.attempt)
        self.reply.outcome = Outcome.PARTIAL
        return [*passed, Event(answer.mark_capped(last_events, self.attempt.output.tokens or 0), is_final=True)]

    def _release(self) -> list[Event]:
        held, self._held = self._held, ()
        return list(held)

    def stop(self, outcome: Outcome) -> None:
        self.ready += self._release()
        super().stop(outcome)

    @property
    def has_said_all(self) -> bool:
        return not self._held and super().has_said_all


class _Cut(Step):
    """Ends an answer with the text that it has, when its time runs out or a more urgent call needs its slot."""

    def __init__(self, call: Call, reply: Reply, source: EventStream) -> None:
        super().__init__(call, reply, source)
        call.branch.offer_cut(self._preempt)

    async def advance(self) -> None:
        try:
            await self.source.advance()
        except TimedOut as failure:
            if not self.attempt.can_cut(self.answer):
                raise
            self.stop(Outcome.TIMEOUT)  # first, so that the ending is not taken for the server's
            self.reply.outcome = Outcome.PARTIAL
            self.call.trace.decide("cut", failure.cause)
            self.ready.append(Event(self.answer.cut(failure.code, self.attempt.output.tokens or 0), is_final=True))
        else:
            self.is_over = self.source.is_over
            self.ready += self.source.take()

    def _preempt(self) -> bool:
        """Cuts the answer now if it is of use. Never with tools: its text may only lead up to a tool call."""
        self.catch_up()
        attempt, answer = self.attempt, self.answer
        is_useful = attempt.can_cut(answer) and answer.pieces >= attempt.spec.fewest_tokens and not answer.garbled
        # Once this try has ended, the slot is that of the next try.
        is_writing = not (self.is_over or self.reply.closed_as or attempt.has_finished(answer))
        if not (is_writing and is_useful) or attempt.generation.has_tools:
            return False
        self.call.trace.decide("preempted", "a call of higher priority needed its slot")
        self.abort(TimedOut("preempted", "A call of higher priority needed its slot.", Fault.GATEWAY))
        return True


class _Encode(Step):
    """Gives the caller the events as bytes. A failure becomes an error event, since the status has been sent."""

    def __init__(self, call: Call, reply: Reply, source: EventStream) -> None:
        super().__init__(call, reply, source)
        reply.body, self.ready = self.peek(), []

    async def read(self) -> bytes:
        source, trace, ending = self.source, self.call.trace, b""
        try:
            while not (source.ready or source.is_over):
                await source.advance()
        except Failure as failure:
            source.stop(failure.outcome)
            self.reply.outcome, trace.error = failure.outcome, failure.code
            ending = self.answer.error_event(failure.status, failure.code, trace.describe(failure, now()))
        if self.answer.error is not None:
            trace.error = "upstream_error"
        events = source.take()
        return (events[0].raw if len(events) == 1 else b"".join([event.raw for event in events])) + ending


mark_capped, cut, encode = _MarkCapped.layer, _Cut.layer, _Encode.layer
