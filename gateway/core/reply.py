"""An answer past its point of no return. Whoever holds one returns it or closes it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.core import grpc
from gateway.core.attempt import Output
from gateway.core.bodies.body import dump
from gateway.core.failures import Failure, outcome_of
from gateway.core.http import headers as h
from gateway.core.outcome import Classification, Outcome

EVENT_STREAM = b"text/event-stream"
# A longer reply flows to the caller as it arrives, so one call cannot hold much memory.
MAX_HELD_BYTES = 8 << 20

Sink = Callable[[bytes], bool]  # takes a chunk, or returns False and changes nothing


class Stream:
    """The rest of a reply's body. This base class is one that has ended."""

    __slots__ = ()

    async def read(self) -> bytes:
        """The next bytes, or b"" at the end. Raises Failure."""
        return b""

    def bypass(self, sink: Sink) -> None:
        """Lets chunks go from the socket to `sink` without waking the reader's task, which costs more than all else.

        A chunk is offered only while a `read` is waiting, so the order holds, and `read` gives any that is not taken.
        A wrapper passes on a sink of its own that does its bookkeeping, or nothing if it must see every chunk.
        """

    def abort(self, failure: Failure) -> None:
        """Stops the upstream now. The read in progress, or the next one, meets `failure`."""

    def progress(self) -> None:
        """Its reader calls this on real output, since only the reader can tell a token from a ping."""

    def peek(self) -> bytes:
        """What has been taken in and not yet read."""
        return b""

    @property
    def has_said_all(self) -> bool:
        """Whether its last event has been read, although it may still be open."""
        return False


@dataclass(slots=True, eq=False)
class Reply:
    status: int
    headers: h.Headers
    body: bytes = b""  # what has arrived so far
    stream: Stream | None = None  # gives the rest; None if the body is whole
    outcome: Outcome = Outcome.OK  # a stream may still change it
    trailers: h.Headers = field(default_factory=list)  # complete only at the end of the body
    classification: Classification = field(init=False)
    error_status: int | None = None  # of an error inside its stream, after the 200
    output: Output | None = None
    is_fallback: bool = False  # it comes from a fallback upstream
    is_token_stream: bool = False  # which a layer above will decode
    is_session: bool = False  # the upstream has opened one, and its stream lasts as long
    is_unscored: bool = False  # it says nothing new about the upstream's health, as when a batch shares one answer
    closed_as: Outcome | None = None
    _listeners: list[Callable[[Outcome], None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.classification = Classification.of(self.status)

    def set_status(self, status: int) -> None:
        self.status, self.classification = status, Classification.of(status)

    @property
    def status_name(self) -> str:
        """Its status as the upstream gave it."""
        code = grpc.code_in(self.trailers)
        return code.name if code else str(self.status)

    @property
    def is_error(self) -> bool:
        return self.classification is not Classification.OK

    @property
    def reported_outcome(self) -> Outcome:
        return Outcome.FALLBACK if self.is_fallback and self.outcome in (Outcome.OK, Outcome.PARTIAL) else self.outcome

    def on_close(self, listener: Callable[[Outcome], None]) -> None:
        self._listeners.append(listener) if self.closed_as is None else listener(self.closed_as)

    def detach(self) -> Callable[[Outcome], None]:
        """Takes off the listeners so far, and returns what calls them, so that the layers below can end first."""
        below = Reply(self.status, [], _listeners=self._listeners)
        self._listeners = []
        return below.close

    def close(self, outcome: Outcome) -> None:
        """Drops its stream and its listeners. Synchronous and idempotent, so that cancellation cannot interrupt it."""
        if self.closed_as is None:
            self.closed_as, self.stream = outcome, self.stream and Stream()
            listeners, self._listeners = self._listeners, []
            for listener in listeners:
                listener(outcome)


class ClosedOnError:
    """Closes a reply if the block raises or is cancelled, since its holder can then no longer return it."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._reply.close(outcome_of(error))


def json_reply(value: object, status: int = 200, media_type: bytes = b"application/json") -> Reply:
    return Reply(status, [(h.CONTENT_TYPE, media_type)], dump(value))
