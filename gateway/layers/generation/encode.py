"""Turns events back into bytes, as the outermost step of a generation."""

from gateway.core import Call, Reply, now
from gateway.core.failures import Failure
from gateway.layers.generation.events import EventStream, Step


class _Encode(Step):
    """Gives the caller the events as bytes. A failure becomes an error event, since the status has been sent."""

    ignores_plain_tokens = True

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


encode = _Encode.layer
