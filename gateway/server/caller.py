"""What a listener gives the proxy for each request, whichever protocol it came by."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from gateway.core.bodies.upload import Upload
from gateway.core.failures import Failure
from gateway.core.http import headers as h


class CallerLeft(Exception):
    pass


Interrupt = Callable[[Failure | CallerLeft], None]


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

    def __init__(self, head: Head, peer: Peer) -> None:
        self.head, self.peer = head, peer
        self.sent_bytes, self.last_sent = 0, b""  # by `write`

    @abstractmethod
    def listen(self, upload: Upload, interrupt: Interrupt) -> None:
        """Adds the body to `upload` as it arrives.

        If the caller has left or the body is past a limit, it raises that. If that happens later, `interrupt` gets it.
        """

    @abstractmethod
    def answer(self, status: int, headers: h.Headers, body: bytes) -> None:
        """Sends a whole answer."""

    @abstractmethod
    def begin(self, status: int, headers: h.Headers) -> None:
        """Sends the head of an answer whose body follows through `write` and `end`."""

    @abstractmethod
    def write(self, chunk: bytes) -> None: ...

    @abstractmethod
    def offer(self, chunk: bytes) -> bool:
        """Writes the chunk if that is quick and there is room, and returns whether it did."""

    @abstractmethod
    def end(self) -> None: ...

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
