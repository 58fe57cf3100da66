"""An answer past its point of no return. Whoever holds one returns it or closes it."""

from collections.abc import Callable
from typing import Protocol

from gateway.core.bodies.body import dump
from gateway.core.failures import Failure
from gateway.core.http import headers as h
from gateway.core.outcome import Outcome
from gateway.core.trace import Output, nothing

EVENT_STREAM = b"text/event-stream"
# A longer reply flows to the caller as it arrives, so one call cannot hold much memory.
MAX_HELD_BYTES = 8 << 20


class Stream(Protocol):
    async def read(self) -> bytes:
        """The next bytes, or b"" at the end. Raises Failure."""

    def abort(self, failure: Failure) -> None:
        """Stop the upstream now; the read in progress, or the next one, meets `failure`."""


class Reply:
    """`body` is what has arrived so far. `stream`, if there is one, gives the rest."""

    __slots__ = (
        "_closed_as",
        "_on_close",
        "body",
        "has_events",
        "has_said_all",
        "headers",
        "is_secondhand",
        "outcome",
        "output",
        "progress",
        "stand_in",
        "status",
        "stream",
    )

    def __init__(
        self,
        status: int,
        headers: h.Headers,
        body: bytes = b"",
        stream: Stream | None = None,
        outcome: Outcome = Outcome.OK,
    ) -> None:
        self.status = status
        self.headers = headers
        self.body = body
        self.stream = stream
        self.outcome = outcome  # a stream may still change it
        self.stand_in: Outcome | None = None  # set if it comes from a fallback upstream
        self.has_events = False  # it is a token stream, which a layer above will read
        self.has_said_all = False  # its last event has been given out, though its stream may still be open
        self.is_secondhand = False  # another call shared its request, and gives the verdict on the upstream
        self.output: Output | None = None
        # Its reader calls this on real output. Only the reader can tell a token from a ping.
        self.progress: Callable[[], None] = nothing
        self._on_close: list[Callable[[Outcome], None]] = []
        self._closed_as: Outcome | None = None

    @property
    def reported_outcome(self) -> Outcome:
        is_answer = self.outcome in (Outcome.OK, Outcome.PARTIAL)
        return self.stand_in if is_answer and self.stand_in is not None else self.outcome

    @property
    def is_closed(self) -> bool:
        return self._closed_as is not None

    def on_close(self, callback: Callable[[Outcome], None]) -> None:
        if self._closed_as is None:
            self._on_close.append(callback)
        else:
            callback(self._closed_as)

    def close(self, outcome: Outcome) -> None:
        """Synchronous and idempotent, so that cancellation cannot interrupt it."""
        if self._closed_as is None:
            self._closed_as = outcome
            callbacks, self._on_close = self._on_close, []
            for callback in callbacks:
                callback(outcome)


def json_reply(value: object, status: int = 200, media_type: bytes = b"application/json") -> Reply:
    return Reply(status, [(h.CONTENT_TYPE, media_type)], dump(value))
