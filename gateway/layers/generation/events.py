"""A generated answer as a stream of events, and the base of the steps that transform it."""

import math
from abc import abstractmethod
from enum import StrEnum, auto
from typing import NamedTuple

from gateway.core import Call, Outcome, Reply, Service, Stream
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.reply import ClosedOnError, Sink
from gateway.layers.generation.attempt import GenerationAttempt
from gateway.layers.site import Site
from gateway.protocols.generation.answer import Answer


class EventKind(StrEnum):
    TOKENS = auto()  # text, reasoning or part of a tool call
    OTHER = auto()  # such as a role, a finish reason, the usage or an error
    PING = auto()


class Event(NamedTuple):
    raw: bytes  # as the server sent it, with its separator
    kind: EventKind = EventKind.OTHER
    is_final: bool = False  # a finish reason has come with it or before it, and no output since
    text_end: float = math.inf  # the length of the answer's text after it; unknown for a token that passed unread


class NotUnderstood(UpstreamFailed):
    """What the gateway would make of an answer might differ from the server's own unstreamed one."""

    def __init__(self, why: str, *, is_habit: bool = True) -> None:
        super().__init__("upstream_invalid", f"The upstream's answer cannot be used: {why}.")
        self.is_habit = is_habit  # the replica's next answer is likely to be the same


class EventStream(Stream):  # no ABC: every call meets `isinstance` on it several times, which that makes slow
    """Events collect in `ready` until they are taken. Failures stay exceptions, up to the `encode` layer."""

    def __init__(self, attempt: GenerationAttempt) -> None:
        self.attempt = attempt  # the first, if another replica has continued it
        self.ready: list[Event] = []
        self.is_over = False

    @property
    @abstractmethod
    def answer(self) -> Answer:
        """What the events have said. It may lack the latest plain tokens until `catch_up`."""

    @abstractmethod
    async def advance(self) -> None:
        """Waits for the upstream once, which may add to `ready` or set `is_over`. Raises Failure."""

    @abstractmethod
    def stop(self, outcome: Outcome) -> None:
        """Ends the upstream's request now, and adds to `ready` whatever was held back."""

    @abstractmethod
    def catch_up(self) -> None: ...

    def take(self) -> list[Event]:
        events, self.ready = self.ready, []
        return events

    def peek(self) -> bytes:
        return b"".join([event.raw for event in self.ready])


class Step(EventStream):
    """Passes every event on. A subclass overrides `transform` to hold back, change or add some."""

    ignores_plain_tokens = False  # then they may bypass it, and go from socket to socket

    def __init__(self, call: Call, reply: Reply, source: EventStream) -> None:
        super().__init__(source.attempt)
        self.call, self.reply, self.source = call, reply, source
        self.is_over = source.is_over
        self.ready = self.transform(source.take())  # the layers below may have waited for the first token

    @property
    def answer(self) -> Answer:
        return self.source.answer

    @classmethod
    def layer(cls, site: Site) -> Service:
        """The layer that adds this step to every stream of events."""
        inner = site.inner()

        async def transformed(call: Call) -> Reply:
            reply = await inner(call)
            if isinstance(reply.stream, EventStream) and cls.is_needed(reply.stream.attempt):
                with ClosedOnError(reply):
                    reply.stream = cls(call, reply, reply.stream)
            return reply

        return transformed if site.protocol.generates else inner

    @staticmethod
    def is_needed(attempt: GenerationAttempt) -> bool:
        """Whether the step could change this answer. If not it is left out, since each step costs every token."""
        return True

    def transform(self, events: list[Event]) -> list[Event]:
        return events

    async def advance(self) -> None:
        await self.source.advance()
        self.is_over = self.source.is_over
        self.ready += self.transform(self.source.take())

    def stop(self, outcome: Outcome) -> None:
        self.source.stop(outcome)
        if held_back := self.source.take():
            self.ready += self.transform(held_back)
        self.is_over = True

    def bypass(self, sink: Sink) -> None:
        if self.ignores_plain_tokens:
            self.source.bypass(sink)

    def catch_up(self) -> None:
        self.source.catch_up()

    def abort(self, failure: Failure) -> None:
        self.source.abort(failure)

    @property
    def has_said_all(self) -> bool:
        return not self.ready and self.source.has_said_all
