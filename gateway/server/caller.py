"""What a listener gives the proxy for each request, whichever protocol it came by."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gateway.core import Reply, WireProtocol
from gateway.core.bodies.buffers import BufferUsage
from gateway.core.bodies.upload import Upload
from gateway.core.failures import Failure
from gateway.core.http import headers as h

WRITE_STALL_S = 60.0  # as nginx's send_timeout


class CallerLeft(Exception):
    pass


Interrupt = Callable[[Failure | CallerLeft], None]


@dataclass(slots=True)
class ConnectionLimit:
    """What the connections of all ports share."""

    count_refusal: Callable[[str], None]
    most: int = 0
    open: int = 0

    @property
    def cause(self) -> str:
        return f"The gateway has {self.most} connections, the plan's limits.max_connections."


class Peer(NamedTuple):
    """Where a connection comes from, and where it came in."""

    address: str
    scheme: str
    stage_port: int | None  # None on the main port


class Head(NamedTuple):
    method: str
    path: str  # exactly as it was sent
    query: str
    version: str
    headers: h.Headers
    declared_size: int | None  # of the body; None if it is known only at its end


class Caller(ABC):
    """One request, and the means to answer it. Once the caller has left, writing does nothing."""

    wire = WireProtocol.HTTP
    leaves_at = math.inf  # by a timeout that it has stated

    def __init__(self, head: Head, peer: Peer) -> None:
        self.head, self.peer = head, peer
        self.sent_bytes, self.last_sent = 0, b""  # by `write`

    def new_upload(self, max_bytes: float, buffer_usage: BufferUsage) -> Upload:
        return Upload(self.head.declared_size, max_bytes, buffer_usage)

    @abstractmethod
    def listen(self, upload: Upload, interrupt: Interrupt) -> None:
        """Adds the body to `upload` as it arrives.

        If the caller has left or the body is past a limit, it raises that. If that happens later, `interrupt` gets it.
        """

    @abstractmethod
    def answer(self, reply: Reply, headers: h.Headers) -> None:
        """Sends a whole answer, with these headers in place of its own."""

    @abstractmethod
    def begin(self, status: int, headers: h.Headers) -> None:
        """Sends the head of an answer whose body follows through `write` and `end`."""

    @abstractmethod
    def write(self, chunk: bytes) -> None: ...

    @abstractmethod
    def offer(self, chunk: bytes) -> bool:
        """Writes the chunk if that is quick and there is room, and returns whether it did."""

    @abstractmethod
    def end(self, trailers: h.Headers) -> None: ...

    def break_off(self, trailers: h.Headers) -> None:  # noqa: B027 (HTTP has no way to)
        """Says why an answer that has begun will have no end."""

    @property
    @abstractmethod
    def has_room(self) -> bool:
        """False while the caller is behind with reading."""

    @abstractmethod
    async def room(self) -> None:
        """Waits until the caller has caught up or left."""

    @abstractmethod
    def close(self) -> None:
        """Ends the call. If its answer has not ended, the caller can tell that it is incomplete."""


Serve = Callable[[Caller], object]  # starts a call
