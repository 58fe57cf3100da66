"""Ends a stream validly at its deadline, or when it is preempted."""

from gateway.core import Call, Outcome, Reply
from gateway.core.failures import Fault, TimedOut
from gateway.layers.generation.events import Event, EventStream, Step


class _Cut(Step):
    """Ends an answer with the text that it has, when its time runs out or a more urgent call needs its slot."""

    ignores_plain_tokens = True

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


cut = _Cut.layer
